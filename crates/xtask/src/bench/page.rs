//! How quick the web page is, in Chromium, on a large result.

use anyhow::Result;
use farprof_testkit::{LargeResult, browse};

use super::{Bench, print_table};

/// In the order that `benchmark.js` prints them.
const FIGURES: [(&str, &str); 15] = [
    ("From starting `view` to the summary", "ms"),
    ("From starting `view` to the flame graph", "ms"),
    ("Zoom, until it is drawn", "ms"),
    ("Zoom, until its finer frames are drawn", "ms"),
    ("Time filter", "ms"),
    ("Thread filter", "ms"),
    ("The timeline of 1,000 threads", "ms"),
    ("Opening Functions", "ms"),
    ("Opening Bottom-up", "ms"),
    ("Opening Top-down", "ms"),
    ("Opening Callers", "ms"),
    ("Opening Source", "ms"),
    ("Opening Modules", "ms"),
    ("Opening Summary", "ms"),
    ("The browser's heap, after every view", "MB"),
];

pub fn run(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let path = host.directory().join("deep.farprof");
    LargeResult { samples: 10_000_000, threads: 1000, stacks: 50_000, max_depth: 1000 }.write(&path);
    let medians: [f64; FIGURES.len()] = bench.medians(|| {
        let printed = browse("benchmark.js", &[&bench.farprof.to_string_lossy(), &path.to_string_lossy()]);
        let mut figures = printed.split_whitespace().map(|figure| figure.parse().expect("a number"));
        std::array::from_fn(|_| figures.next().expect("every figure"))
    });
    let rows = FIGURES
        .iter()
        .zip(medians)
        .map(|((name, unit), value)| [name.to_string(), format!("{value:.0} {unit}")]);
    print_table(["10 million samples, 1,000 threads, 1,000 frames deep", ""], &Vec::from_iter(rows));
    Ok(())
}
