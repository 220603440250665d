//! Tables, trees, callers and details.

use farprof_profile::{CallTree, Profile, Row, TreeOptions};
use farprof_testkit::{Recording, Taken};
use farprof_wire::StackEnd;

use crate::{assert_rows, open, query};

fn recursive() -> Profile {
    open(
        Recording::on("h")
            .samples("main walk walk walk leaf", 10)
            .samples("main walk", 5)
            .samples("main other leaf", 85),
    )
}

fn lines(tree: &CallTree) -> Vec<String> {
    let line = |node: &farprof_profile::TreeNode| {
        let weight = node.row.weights[0];
        format!("{}{} {}/{}", " ".repeat(node.depth), tree.label(node), weight.own, weight.total)
    };
    tree.nodes.iter().map(line).collect()
}

fn tree(profile: &Profile, text: &str, options: TreeOptions) -> Vec<String> {
    lines(&profile.tree(&query(&format!("metric=samples {text}")), &options).unwrap())
}

#[test]
fn recursion_counts_once_in_totals() {
    let table = recursive().table(&query("metric=samples")).unwrap();
    assert_rows(&table, &[("leaf", 95, 95), ("walk", 5, 15), ("main", 0, 100), ("other", 0, 85)]);
}

#[test]
fn callers_and_callees_count_each_sample_once() {
    let callers = recursive().callers(&query("metric=samples function=walk")).unwrap();
    assert_rows(&callers.function, &[("walk", 5, 15)]);
    assert_rows(&callers.callers, &[("main", 5, 15), ("walk", 0, 10)]);
    assert_rows(&callers.callees, &[("walk", 0, 10), ("leaf", 10, 10)]);
}

#[test]
fn a_search_counts_each_stack_once_and_what_is_pruned_too() {
    let profile = recursive();
    let found = |text: &str| {
        let options = TreeOptions { min_share: 0.5, ..TreeOptions::default() };
        profile.tree(&query(&format!("metric=samples {text}")), &options).unwrap().found
    };
    assert_eq!(found("find=WALK"), Some([15, 100]));
    assert_eq!(found("find=nothing"), Some([0, 100]));
    assert_eq!(found(""), None);
    assert_rows(&profile.table(&query("metric=samples find=Oth limit=1")).unwrap(), &[("other", 0, 85)]);
}

#[test]
fn a_filter_that_narrows_needs_both_functions() {
    let total =
        |filters: &str| recursive().table(&query(&format!("metric=samples {filters}"))).unwrap().totals[0];
    assert_eq!(total("filter=function=walk filter=function=leaf"), 100);
    assert_eq!(total("filter=function=walk filter=function&=leaf"), 10);
    assert_eq!(total("filter=function&=walk filter=function&=other"), 0);
}

#[test]
fn trees_are_pruned_limited_zoomed_and_inverted() {
    let (profile, all) = (recursive(), TreeOptions::default);
    let heavy = ["main 0/100", " other 0/85", "  leaf 85/85", " walk 5/15"];
    assert_eq!(tree(&profile, "", TreeOptions { min_share: 0.12, ..all() }), heavy);
    assert_eq!(tree(&profile, "limit=4", all()), heavy);
    assert_eq!(tree(&profile, "", TreeOptions { open_share: 2.0, ..all() }), heavy[..1]);
    assert_eq!(tree(&profile, "", TreeOptions { levels: Some(2), ..all() }), [heavy[0], heavy[1], heavy[3]]);
    let step = |name: &str| Row { keys: vec![name.into(), "app".into()], weights: Vec::new() }.step();
    let zoom = format!("zoom={:x}.{:x}", step("main"), step("walk"));
    assert_eq!(
        tree(&profile, &zoom, TreeOptions { min_share: 0.5, ..all() }),
        ["main 0/100", " walk 5/15", "  walk 0/10", "   walk 0/10", "    leaf 10/10"]
    );
    let inverted = || TreeOptions { inverted: true, min_share: 0.12, ..all() };
    assert_eq!(tree(&profile, "", inverted()), ["leaf 95/95", " other 0/85", "  main 0/85"]);
    assert_eq!(tree(&profile, "function=walk", inverted()), ["walk 5/15", " main 0/15"]);
    assert_eq!(tree(&profile, "function=leaf", all()), ["leaf 95/95"]);
}

#[test]
fn a_cut_stack_is_never_shown_as_whole() {
    let mut recording = Recording::on("h");
    recording.samples("main f", 2).add(&Taken { end: StackEnd::CopyExhausted, ..Taken::of("main f") });
    let expected = ["main 0/2", " f 2/2", "[cut stack] 0/1", " main 0/1", "  f 1/1"];
    assert_eq!(tree(&open(&mut recording), "", TreeOptions::default()), expected);
}

#[test]
fn groups_are_the_first_level_of_a_tree() {
    let mut recording = Recording::on("h");
    recording.samples("f", 2).add(&Taken { thread: "io", ..Taken::of("f") });
    let expected = ["app 100 0/2", " f 2/2", "io 101 0/1", " f 1/1"];
    assert_eq!(tree(&open(&mut recording), "group-by=thread", TreeOptions::default()), expected);
}

#[test]
fn the_deepest_stack_needs_no_recursion() {
    let profile = open(Recording::on("h").samples(&"f ".repeat(farprof_wire::MAX_STACK_FRAMES), 1));
    for inverted in [false, true] {
        let tree = profile.tree(&query(""), &TreeOptions { inverted, ..TreeOptions::default() }).unwrap();
        assert_eq!(tree.nodes.len(), farprof_wire::MAX_STACK_FRAMES);
    }
}

#[test]
fn inlined_functions_are_frames_unless_turned_off() {
    let profile = open(
        Recording::on("h").samples("main@3 f@10|g@20", 4).samples("main@3 f@11", 2).samples("main@4 g@21", 1),
    );
    let table = |text| profile.table(&query(text)).unwrap();
    assert_rows(&table("metric=samples"), &[("g", 5, 5), ("f", 2, 6), ("main", 0, 7)]);
    assert_rows(&table("metric=samples no-inline="), &[("f", 6, 6), ("g", 1, 1), ("main", 0, 7)]);

    let detail = profile.function_lines(&query("metric=samples function=f")).unwrap();
    let lines: Vec<_> =
        detail.rows.iter().map(|(at, weights)| (at.line, weights[0].own, weights[0].total)).collect();
    assert_eq!(lines, [(10, 0, 4), (11, 2, 2)]);
    let detail = profile.function_addresses(&query("metric=samples function=g")).unwrap();
    let addresses: Vec<_> = detail.rows.iter().map(|(at, weights)| (at.inlined, weights[0].own)).collect();
    assert_eq!(addresses, [(true, 4), (false, 1)]);
}

#[test]
fn clones_are_one_function_and_unnamed_code_is_grouped_by_its_bounds() {
    let mut recording = Recording::on("h");
    recording.samples("lib.so!?@1", 1).samples("lib.so!?@2", 1);
    recording.samples("f.constprop.0", 1).samples("f", 1).samples("_ZL1fi", 1);
    let table = open(&mut recording).table(&query("metric=samples")).unwrap();
    assert_rows(&table, &[("f", 3, 3), ("lib.so+0x1000", 2, 2)]);
}

#[test]
fn rows_are_sorted_and_limited_as_asked() {
    let profile = recursive();
    let names = |text| {
        let table = profile.table(&query(text)).unwrap();
        (table.rows.iter().map(|row| row.keys[0].to_string()).collect::<Vec<_>>().join(" "), table.omitted)
    };
    assert_eq!(names("limit=1"), ("leaf".into(), 3));
    assert_eq!(names("limit=2"), ("leaf walk".into(), 2));
    assert_eq!(names("sort=samples:total").0, "main leaf other walk");
    assert_eq!(names("sort=total:asc").0, "walk other leaf main");
    assert_eq!(names("sort=function:desc").0, "walk other main leaf");
}
