//! Finds debug files, and turns addresses into names and lines.
