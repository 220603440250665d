//! Real targets and fixture programs for tests and benchmarks.
