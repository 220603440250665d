//! Tables, exports and imports.
