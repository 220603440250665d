//! A profiler for programs on another Linux machine.

fn main() {}
