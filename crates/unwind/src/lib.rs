//! Turns registers, stack bytes and unwind tables into frames.
