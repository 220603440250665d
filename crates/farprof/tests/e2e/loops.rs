//! Loops, blocks and the compiler's profile, on `loops.c`.

use std::process::Command;

use farprof_testkit::{Host, Outcome, SshTarget};
use serde_json::Value;

use crate::{fixture, host};

const SOURCE: &str = include_str!("../fixtures/loops.c");

/// The line that ends with this comment.
fn line_of(comment: &str) -> u64 {
    SOURCE.lines().position(|line| line.ends_with(&format!("// {comment}"))).unwrap() as u64 + 1
}

fn text(host: &Host, line: &str) -> String {
    host.run(&Vec::from_iter(line.split(' '))).success().stdout
}

fn json(host: &Host, line: &str) -> Value {
    serde_json::from_str(&text(host, &format!("{line} --format json"))).unwrap()
}

fn rows(host: &Host, line: &str) -> Vec<Value> {
    serde_json::from_value(json(host, line)["rows"].take()).unwrap()
}

fn time(row: &Value, part: &str) -> u64 {
    row["cpu-time"][part].as_u64().unwrap()
}

fn collected(compiler: &str, flags: &str) -> Host {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("loops.c").compiler(compiler).flags(flags).build_on(&target);
    host.collect(&target, &["--", &program]).success();
    host
}

#[test]
fn loops_have_their_lines_widths_and_limits_in_every_reader() {
    let host = collected("gcc", "-O2 -g -ftree-vectorize");
    let loops = rows(&host, "report loops");
    let at = |comment: &str| {
        let found = loops.iter().find(|row| row["source-line"] == line_of(comment));
        found.unwrap_or_else(|| panic!("no loop at {comment} in {loops:#?}"))
    };
    for (name, depth, bits) in
        [("in_order", 1, 0), ("divides", 1, 0), ("vectors", 2, 128), ("long_one", 1, 0)]
    {
        let row = at(name);
        assert_eq!(
            (&row["function"], &row["depth"], &row["vector-bits"]),
            (&name.into(), &depth.into(), &bits.into())
        );
        assert!((150_000_000..350_000_000).contains(&time(row, "self")), "{row}");
        assert!(row["target-vector-bits"].as_u64().unwrap() >= 128);
    }
    assert_eq!(time(at("rounds"), "total"), time(at("rounds"), "self") + time(at("vectors"), "total"));
    assert!(time(at("kernels"), "total") > 850_000_000, "a loop's total has its calls");

    let summary = json(&host, "report summary");
    let limit = |name: &str| {
        let hot = summary["loops"].as_array().unwrap().iter().find(|hot| hot["function"] == name);
        hot.map(|hot| hot["limits"][0].as_str().unwrap())
    };
    assert_eq!(
        ["in_order", "divides", "long_one"].map(limit),
        [Some("sum-in-order"), Some("division"), None]
    );
    assert!(text(&host, "report").contains("scalar reduction"));

    let name = at("rounds")["loop"].as_str().unwrap();
    let filtered =
        host.run(&["report", "hotspots", "--format=json", "--filter", &format!("loop={name}")]).success();
    let filtered: Value = serde_json::from_str(&filtered.stdout).unwrap();
    assert_eq!(filtered["metrics"][0]["total"], time(at("rounds"), "total"));
    let inner = at("vectors")["loop"].as_str().unwrap();
    assert!(text(&host, "export --format folded --group-by loop").contains(&format!("{name};{inner} ")));
    let by_loops = text(&host, "-report top-down -loop-mode loop-only");
    assert!(
        by_loops.contains(&format!("[Loop in {inner}]")) && !by_loops.contains("__libc_start"),
        "{by_loops}"
    );
    assert!(
        text(&host, "-report hotspots -group-by basic-block")
            .contains(at("in_order")["address"].as_str().unwrap())
    );

    let listing = rows(&host, "report assembly --function twice_plus");
    assert!(
        listing.iter().all(|row| row["loop"] == inner && row["block"] == at("vectors")["address"]),
        "{listing:#?}"
    );
    assert_eq!(listing.len() as u64, at("vectors")["mix"]["instructions"]);
    let listing = rows(&host, "report assembly --function long_one");
    assert!(listing.len() > 2000 && listing.iter().all(|row| row["line"].is_u64()));
    for name in ["<length>", "<x+0x", "<printf@plt>", "<.L"] {
        assert!(listing.iter().any(|row| row["text"].as_str().unwrap().contains(name)), "no {name}");
    }
    let folded = text(&host, "report assembly --function long_one");
    assert!(
        folded.lines().count() < 160
            && ["lock ", "cold blocks", "┌", "└"].iter().all(|part| folded.contains(part)),
        "{folded}"
    );
    assert!(text(&host, "report assembly --function long_one --limit 0").lines().count() > listing.len());
}

#[test]
fn clang_builds_with_the_exported_profile() {
    let flags = "-O2 -gline-tables-only -fdebug-info-for-profiling";
    let host = collected("clang-14", flags);
    text(&host, "export --format llvm-sample -o loops.prof");
    let mut clang = Command::new("clang-14");
    clang.args(flags.split(' ')).args(["-fprofile-sample-use=loops.prof", "-Rpass-analysis=sample-profile"]);
    clang
        .args(["-c", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/loops.c")])
        .current_dir(host.directory());
    let remarks = Outcome::of(&mut clang).success().stderr;
    for name in ["in_order", "divides", "vectors"] {
        let is_applied = |line: &str| line.contains("Applied") && !line.contains("Applied 0 ");
        let place = format!("loops.c:{}:", line_of(name) + 1);
        assert!(remarks.lines().any(|line| line.contains(&place) && is_applied(line)), "{name}: {remarks}");
    }
}
