//! The columnar profile and the one Query over it.
