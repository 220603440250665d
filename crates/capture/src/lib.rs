//! Turns perf records into ordered, unwound and interned samples.
