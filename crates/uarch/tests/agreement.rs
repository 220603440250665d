//! Figures against toplev's, and encodings against libpfm4's. `oracle.py` asks them.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use farprof_testkit::{DEBIAN_PYTHON, PMU_TOOLS, output, pypi_package};
use farprof_uarch::{Counts, Evidence, Model, Request, Tables, Times, formula, plan};
use farprof_wire::uarch::{Core, Reading, Scale, Tree};
use serde_json::Value;

const TOP_DOWN_ALIASES: &str = "slots topdown-retiring topdown-bad-spec topdown-fe-bound topdown-be-bound \
                                topdown-heavy-ops topdown-br-mispredict topdown-fetch-lat topdown-mem-bound";

fn core(cpuinfo: String, smt: bool) -> Core {
    let aliases = TOP_DOWN_ALIASES.split(' ').map(str::to_owned).collect();
    Core { pmu: "cpu".into(), aliases, cpuinfo, cpus: 1, smt, free_counters: Some(4) }
}

fn x86(vendor: &str, family: u32, model: u32, smt: bool) -> Core {
    core(
        format!(
            "vendor_id : {vendor}\ncpu family : {family}\nmodel : {model}\nstepping : 4\nbogomips : 4000.00"
        ),
        smt,
    )
}

fn intel(model: u32, smt: bool) -> Core {
    x86("GenuineIntel", 6, model, smt)
}

fn arm(part: u32, revision: u32) -> Core {
    core(
        format!("CPU implementer : 0x41\nCPU variant : 0x0\nCPU part : {part:#x}\nCPU revision : {revision}"),
        false,
    )
}

fn ask<'a>(words: impl IntoIterator<Item = &'a str>) -> Value {
    let mut python = Command::new(DEBIAN_PYTHON);
    python
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/oracle.py"))
        .env("PYTHONPATH", pypi_package(PMU_TOOLS));
    serde_json::from_str(&output(python.args(words))).unwrap()
}

fn tree(model: &Model, core: &Core) -> Tree {
    plan(model, core, Request::default()).unwrap().0
}

/// Each node's figure, if every counter ran throughout.
fn figures(tree: &Tree, counts: Vec<u64>, is_sampled: bool) -> Vec<Result<f64, &str>> {
    let (mut times, mut sums) = (Times::default(), Counts::default());
    times.add(tree, 0, &Reading { time: 0, passed_ns: 1, ran_ns: vec![1; counts.len()], counts }, &mut sums);
    tree.nodes
        .iter()
        .map(|node| Evidence { tree, times: &times, counts: &sums, is_sampled }.value(node))
        .collect()
}

/// The nodes that the oracle has too, and those of them that differ by over 0.1 point for some counts.
fn compare(tree: &Tree, smt: bool, oracle: [&str; 2]) -> (usize, BTreeSet<String>) {
    let (mut shared, mut differing) = (0, BTreeSet::new());
    for seed in ["1", "2", "3"] {
        let events = tree.counters.iter().map(|counter| &*counter.event);
        let answer = ask(oracle.into_iter().chain([if smt { "true" } else { "false" }, seed]).chain(events));
        let counts = answer["counts"].as_array().unwrap().iter().map(|count| count.as_f64().unwrap() as u64);
        shared = 0;
        for (node, ours) in tree.nodes.iter().zip(figures(tree, counts.collect(), false)) {
            let Some(theirs) = answer["nodes"][&node.name].as_f64() else { continue };
            let most = if matches!(node.scale, Scale::Measure(_)) { f64::MAX } else { 100.0 };
            shared += 1;
            differing.extend(
                ours.map_or(true, |ours| (ours - theirs.clamp(0.0, most)).abs() > 0.1)
                    .then(|| node.name.clone()),
            );
        }
    }
    (shared, differing)
}

/// How many of the model's events libpfm4 knows, and those that it encodes otherwise.
fn compare_codes(model: &Model, pmu: &str) -> (usize, Vec<String>) {
    let theirs = ask(["libpfm", pmu].into_iter().chain(model.events.keys().map(String::as_str)));
    // Its event 0 stands for a fixed counter, where Intel's tables give a code for any counter.
    let mut theirs = theirs.as_object().unwrap().clone();
    theirs.retain(|_, codes| codes[0].as_u64().unwrap() as u8 != 0);
    let differs = |(name, codes): (&String, &Value)| {
        let (ours, codes) = (model.events[name].config, [0, 1].map(|word| codes[word].as_u64().unwrap()));
        (ours != codes).then(|| format!("{name}: {ours:x?} against {codes:x?}"))
    };
    (theirs.len(), theirs.iter().filter_map(differs).collect())
}

#[test]
fn intels_first_two_levels_agree_with_toplev() {
    for (model, smt, ratios, nodes) in [
        (0x4f, false, "bdx_server_ratios", 10),
        (0x55, false, "skx_server_ratios", 12),
        (0x55, true, "skx_server_ratios", 12),
        (0x6a, true, "icx_server_ratios", 12),
        (0x8f, true, "spr_server_ratios", 12),
        (0xad, true, "gnr_server_ratios", 12),
        (0xbd, false, "lnl_lnc_ratios", 12),
        (0xaf, false, "srf_ratios", 7),
    ] {
        let core = intel(model, smt);
        let found = compare(&tree(&Model::builtin(&core), &core), smt, ["toplev", ratios]);
        assert_eq!(found, (nodes, BTreeSet::new()), "{ratios}");
    }
}

#[test]
fn built_in_events_have_the_codes_of_libpfm4() {
    for (model, pmu, at_least) in [(0x55, "skx", 14), (0x6a, "icx", 16), (0x8f, "spr", 8)] {
        let (known, differing) = compare_codes(&Model::builtin(&intel(model, true)), pmu);
        assert!(known >= at_least && differing.is_empty(), "{pmu}: {known} {differing:#?}");
    }
    // libpfm4 has names of its own for AMD's events.
    let names = "CYCLES_NOT_IN_HALT DISPATCH_STALLS_1:FE_NO_OPS DISPATCH_STALLS_1:BE_STALLS \
        DISPATCH_STALLS_1:SMT_CONTENTION OPS_SOURCE_DISPATCHED_FROM_DECODER:DECODER:OPCACHE:LOOP_BUFFER \
        RETIRED_OPS RETIRED_UCODE_OPS RETIRED_BRANCH_INSTRUCTIONS_MISPREDICTED RESYNCS \
        CYCLES_NO_RETIRE:NOT_COMPLETE_LOAD_AND_ALU CYCLES_NO_RETIRE:NOT_COMPLETE_MISSING_LOAD";
    let theirs = ask(["libpfm", "amd64_fam19h_zen4"].into_iter().chain(names.split(' ')));
    let ours = Model::builtin(&x86("AuthenticAMD", 0x19, 0x11, true)).events;
    assert_eq!(
        BTreeSet::from_iter(ours.values().map(|event| event.config[0])),
        theirs.as_object().unwrap().values().map(|codes| codes[0].as_u64().unwrap()).collect()
    );
}

#[test]
fn amd_and_arm_give_the_shares_of_their_published_formulas() {
    let level_one = |core: Core, counts: &[(&str, u64)]| {
        let tree = tree(&Model::builtin(&core), &core);
        let count = |event: &str| counts.iter().find(|own| event.ends_with(own.0)).map_or(0, |own| own.1);
        let figures =
            figures(&tree, tree.counters.iter().map(|counter| count(&counter.event)).collect(), true);
        Vec::from_iter(figures.into_iter().map(|figure| figure.unwrap().round() as u32))
    };
    let zen = [
        ("CYC", 1000),
        ("FRONTEND", 1200),
        ("FRONTEND:C6", 150),
        ("DISP.ALL", 2400),
        ("RET_OPS", 1800),
        ("MISP", 9),
        ("REDIRECTS", 1),
        ("BACKEND_STALLS", 2100),
        ("LOAD_NOT_COMPLETE", 400),
        ("NOT_COMPLETE", 700),
        ("UCODE_OPS", 120),
        ("CONTENTION", 300),
    ];
    assert_eq!(
        level_one(x86("AuthenticAMD", 25, 0x11, true), &zen),
        [20, 15, 5, 10, 9, 1, 35, 20, 15, 30, 28, 2, 5]
    );
    let neoverse = [
        ("CYCLES", 1000),
        ("SLOT_FRONTEND", 1600),
        ("SLOT_BACKEND", 2400),
        ("STALL_SLOT", 4000),
        ("OP_SPEC", 4000),
        ("OP_RETIRED", 3200),
        ("MIS_PRED", 10),
    ];
    assert_eq!(level_one(arm(0xd4f, 0), &neoverse), [19, 27, 40, 14]);
    assert_eq!(level_one(arm(0xd40, 0), &neoverse), [16, 30, 40, 14]);
}

#[test]
fn the_metrics_register_is_never_sampled_and_is_done_without_where_it_is_hidden() {
    let mut core = intel(0x8f, true);
    let on_metal = tree(&Model::builtin(&core), &core);
    let register = on_metal
        .counters
        .chunk_by(|a, b| a.group == b.group)
        .find(|group| group[0].config[0] == 0x400)
        .unwrap();
    assert!(
        register.len() == 9 && register.iter().all(|counter| counter.is_pinned && counter.period.is_none())
    );
    for node in &on_metal.nodes {
        let mut counters = formula::events(node.sampled.as_ref().unwrap());
        assert!(
            counters.all(|counter| on_metal.counters[usize::from(*counter)].period.is_some()),
            "{}",
            node.name
        );
    }
    core.aliases.clear();
    let in_guest = tree(&Model::builtin(&core), &core);
    assert!(in_guest.counters.iter().all(|counter| counter.config[0] & 0xff != 0));
    assert!(in_guest.nodes.len() == 12 && in_guest.nodes.iter().all(|node| node.counted.is_ok()));
}

fn published(core: &Core) -> (Model, PathBuf) {
    let directory = PathBuf::from(std::env::var_os("FARPROF_EVENT_TABLES").expect("FARPROF_EVENT_TABLES"));
    let (model, found) = Tables { directory: directory.clone(), is_named: true }.model(core).unwrap();
    assert!(found, "no tables for {}", core.cpuinfo);
    (model, directory)
}

#[test]
#[ignore = "needs FARPROF_EVENT_TABLES, a directory with clones of perfmon and telemetry-solution"]
fn intels_whole_trees_agree_with_their_tables_and_with_toplev() {
    for (number, smt, file, ratios, pmu) in [
        (0x55, false, "SKX/metrics/skylakex", "skx_server_ratios", "skx"),
        (0x55, true, "SKX/metrics/skylakex", "skx_server_ratios", "skx"),
        (0x6a, true, "ICX/metrics/icelakex", "icx_server_ratios", "icx"),
        (0x8f, true, "SPR/metrics/sapphirerapids", "spr_server_ratios", "spr"),
    ] {
        let core = Core { free_counters: Some(if number == 0x55 { 4 } else { 8 }), ..intel(number, smt) };
        let (model, directory) = published(&core);
        let (tree, file) = (tree(&model, &core), directory.join(format!("perfmon/{file}_metrics.json")));
        assert_eq!(
            compare(&tree, smt, ["table", file.to_str().unwrap()]),
            (tree.nodes.len(), BTreeSet::new())
        );
        // toplev's formulas are those of one release of the tables, and libpfm4's codes too.
        let groups = tree.counters.last().unwrap().group + 1;
        println!("{pmu}: {} nodes, {} counters, {groups} groups", tree.nodes.len(), tree.counters.len());
        println!(
            "toplev: {:?}\nlibpfm4: {:#?}",
            compare(&tree, smt, ["toplev", ratios]),
            compare_codes(&model, pmu)
        );
    }
    for number in [0x3f, 0x4f, 0x8c, 0x97, 0xaa, 0xad, 0xaf, 0xbd, 0xcf] {
        let core = intel(number, true);
        let tree = tree(&published(&core).0, &core);
        let absent = Vec::from_iter(
            tree.nodes.iter().filter_map(|node| Some((&node.name, node.counted.as_ref().err()?))),
        );
        println!("{}: {} nodes, without {absent:?}", tree.processor, tree.nodes.len());
        assert!(tree.nodes.iter().all(|node| node.level > 2 || node.counted.is_ok()));
    }
}

#[test]
#[ignore = "needs FARPROF_EVENT_TABLES, a directory with clones of perfmon and telemetry-solution"]
fn arms_trees_agree_with_their_tables() {
    for (part, revision, name) in [
        (0xd0c, 0, "n1"),
        (0xd40, 0, "v1"),
        (0xd49, 0, "n2"),
        (0xd49, 3, "n2-r0p3"),
        (0xd4f, 0, "v2"),
        (0xd8e, 0, "n3"),
        (0xd84, 0, "v3"),
    ] {
        let core = arm(part, revision);
        let (model, directory) = published(&core);
        let file = directory.join(format!("telemetry-solution/data/pmu/cpu/neoverse/neoverse-{name}.json"));
        for own in [Model::builtin(&core), model.clone()] {
            let tree = tree(&own, &core);
            assert_eq!(
                compare(&tree, false, ["table", file.to_str().unwrap()]),
                (tree.nodes.len(), BTreeSet::new()),
                "{name}"
            );
            assert!(
                tree.counters.iter().all(|counter| model.events[&counter.event].config == counter.config),
                "{name}"
            );
            println!("{name}: {} nodes", tree.nodes.len());
        }
    }
}
