//! The vendors' tables and their formulas, through to a tree's figures. A NUL parts the files.
#![no_main]

use farprof_fuzz::{fixture, sow};
use farprof_uarch::{Counts, Evidence, Model, Request, Times, arm, formula, intel, plan};
use farprof_wire::uarch::{Core, Reading};

const ARM: &str = r#"{"product_configuration": {"num_slots": 8}, "events": {"CPU_CYCLES": {"code": "0x11"}, "B": {"code": "3"}},
"metrics": {"a": {"formula": "100 * B / CPU_CYCLES"}, "b": {"formula": "max(B, 1) if B > = 2 else -B"}},
"groups": {"metrics": {"g": {"metrics": ["b"]}}},
"methodologies": {"topdown_methodology": {"decision_tree": {"root_nodes": ["a"], "metrics": [{"name": "a", "next_items": ["b", "g"]}]}}}}"#;

fn seeds() -> [String; 3] {
    let read = |file| std::fs::read_to_string(fixture(&format!("events/tables/{file}"))).unwrap();
    let intel = ["events.json", "metrics.json", "mapfile.csv"].map(read).join("\0");
    [intel, ARM.to_owned(), "min(a, 2.5) * (b - -c) / d if a < = b else A.B:c1".to_owned()]
}

fn run(text: &str) {
    let cpuinfo = "vendor_id : GenuineIntel\ncpu family : 6\nmodel : 85".to_owned();
    let core = Core { pmu: "cpu".to_owned(), cpuinfo, cpus: 2, ..Core::default() };
    let mut model = Model::builtin(&core);
    for file in text.split('\0').take(4) {
        let _ = formula::parse(file, &|name| Ok(formula::event(name)))
            .map(|terms| formula::evaluate(&terms, |_| 1.0));
        let _ = (intel::files(file, &core), intel::latencies(file), intel::add_events(&mut model, file));
        let _ = intel::add_tree(&mut model, file, &core, &Default::default());
        let _ = arm::Specification::parse(file).and_then(|specification| specification.add_to(&mut model));
    }
    let Ok((tree, _)) = plan(&model, &core, Request::default()) else { return };
    let (mut times, mut counts) = (Times::default(), Counts::default());
    for slice in 0..5 {
        let values = Vec::from_iter((0..tree.counters.len()).map(|counter| ((counter + slice) % 4) as u64));
        times.add(
            &tree,
            slice,
            &Reading { time: 0, passed_ns: 3, ran_ns: values.clone(), counts: values },
            &mut counts,
        );
    }
    for node in &tree.nodes {
        for is_sampled in [false, true] {
            let figure = Evidence { tree: &tree, times: &times, counts: &counts, is_sampled }.figure(node);
            assert!(
                figure.iter().all(|figure| figure.value >= 0.0 && figure.error.is_none_or(f64::is_finite))
            );
        }
    }
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |text: &str| run(text));
