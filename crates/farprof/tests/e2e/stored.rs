//! Results of each released format version still open, whole.
//!
//! Each file in fixtures/format-N was collected once, and must never be made again. The text
//! beside it is its folded stacks, by metric, as that release printed them.

use std::fs;

use farprof_wire::Analysis;
use serde_json::Value;

use crate::host;

#[test]
fn results_of_format_1_give_the_same_stacks() {
    assert_same_stacks(1, &Analysis::ALL[..5]);
}

#[test]
fn results_of_format_2_give_the_same_stacks() {
    assert_same_stacks(2, &[Analysis::HpcPerformance, Analysis::Io, Analysis::Latency, Analysis::GpuOffload]);
}

fn assert_same_stacks(format: u32, analyses: &[Analysis]) {
    let host = host();
    for analysis in analyses.iter().map(|analysis| analysis.name()) {
        let stem = format!("{}/tests/fixtures/format-{format}/{analysis}", env!("CARGO_MANIFEST_DIR"));
        let result = format!("{stem}.farprof");
        let summary = host.run(&["report", "summary", "-r", &result, "--format", "json"]).success();
        assert_eq!(summary.stderr, "");
        let facts: Value = serde_json::from_str(&summary.stdout).unwrap();
        assert!(facts["sources"][0]["end"].as_u64() > Some(0), "{facts}");

        for section in fs::read_to_string(format!("{stem}.txt")).unwrap().split("# ").skip(1) {
            let (metric, stacks) = section.split_once('\n').unwrap();
            let folded =
                host.run(&["export", "--format", "folded", "-r", &result, "--metric", metric]).success();
            let mut lines: Vec<_> = folded.stdout.lines().collect();
            lines.sort_unstable();
            assert_eq!(lines, stacks.lines().collect::<Vec<_>>(), "{analysis}, {metric}");
        }
    }
}

/// The metrics of format 1 did not say how they add up.
#[test]
fn a_rotation_of_format_1_reads_as_one_recording() {
    let name = format!("{}/tests/fixtures/format-1/rotated/still", env!("CARGO_MANIFEST_DIR"));
    crate::adding_up::assert_series_of_still(&host(), &name);
}

/// It is of `counters blocks`, and its labels name data by its stacks.
#[test]
fn a_result_of_memory_access_keeps_the_names_of_its_data() {
    let result = format!("{}/tests/fixtures/format-2/memory-access.farprof", env!("CARGO_MANIFEST_DIR"));
    let data = host().run(&["report", "data", "-r", &result]).success().stdout;
    for expected in ["False sharing of line 1", "tally.misses of heap:make_tally@counters.c:41", "step+0x0"] {
        assert!(data.contains(expected), "{expected}: {data}");
    }
}
