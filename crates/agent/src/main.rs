//! The program that farprof runs on the target.

fn main() {}
