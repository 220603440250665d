//! HotSpot's frames, threads and waits, on real JVMs with no flags.

use std::process::Command;
use std::sync::LazyLock;

use farprof_testkit::{Folded, Host, JDK_VERSIONS, SshTarget, jdk_prefix, output};

use crate::runtimes::{attach_for_a_round, in_order, lines_of, path_of, profile};
use crate::{fixture, host};

const WORKER: &str = "http-nio-8080-exec-wörker-α";

/// Debian's 17 comes first.
fn javas() -> impl Iterator<Item = String> {
    let others = JDK_VERSIONS.map(|version| jdk_prefix(version).join("bin/java").display().to_string());
    ["java".to_owned()].into_iter().chain(others)
}

/// The fixtures are compiled once for all the tests.
fn install_classes(target: &SshTarget) {
    static CLASSES: LazyLock<Vec<(String, Vec<u8>)>> = LazyLock::new(|| {
        let (host, mut javac) = (host(), Command::new("javac"));
        javac.args(["-J-XX:TieredStopAtLevel=1", "--release", "8", "-d"]).arg(host.directory());
        output(javac.args(["Shop.java", "Plugins.java"].map(path_of)));
        let files = std::fs::read_dir(host.directory()).unwrap().flatten();
        files
            .map(|file| (file.file_name().display().to_string(), std::fs::read(file.path()).unwrap()))
            .collect()
    });
    for (name, bytes) in &*CLASSES {
        target.write(name, bytes);
    }
}

fn rows(host: &Host, arguments: &[&str]) -> String {
    host.run(&[&["report", "hotspots", "--format", "csv", "--limit", "999"], arguments].concat())
        .success()
        .stdout
}

#[track_caller]
fn assert_serves(host: &Host, samples: &Folded, java: &str) {
    let context = format!("{java}: {samples:?}");
    let under = |frames: &[&str]| {
        in_order(
            samples,
            &[&["start_thread", "call_helper", "java.lang.Thread.run", "Shop.serve"], frames].concat(),
        )
    };
    let (parse, cold) = (under(&["Shop.burn", "Shop.parse"]), under(&["Shop.burn", "Shop.cold"]));
    assert!(cold > 70 && (2 * cold..5 * cold).contains(&parse), "{context}");
    assert!(samples.weight("Shop.parse;Shop.spin") * 10 > parse * 8, "{context}");
    assert!(
        under(&["Shop.squeeze", "Deflater.deflateBytes", "Java_java_util_zip_Deflater"]) > 30,
        "{context}"
    );
    assert_eq!(
        in_order(samples, &["Shop.parse", "Shop.mix"]) + in_order(samples, &["Shop.cold", "Shop.spin"]),
        0
    );
    let in_lambda = samples.weight("Shop.cold;Shop$$Lambda.applyAsInt;Shop.lambda$cold$0;Shop.mix");
    assert!(in_lambda * 10 > cold * 8, "{context}");
    let whole = under(&[]);
    assert!(whole * 100 > (samples.weight("Shop.burn") + samples.weight("[unknown Java]")) * 97, "{context}");
    let lines = lines_of(host);
    assert!(
        lines.lines().any(|row| row.starts_with("Shop.spin,") && row.contains("Shop.java,17,")),
        "{java}: {lines}"
    );
    assert!(rows(host, &["--group-by", "thread", "--function", "parse"]).contains(WORKER), "{java}");
}

#[test]
fn every_version_has_its_methods_lines_and_threads() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    install_classes(&target);
    for java in javas() {
        let (_, samples) = profile(&host, &target, &[&java, "-XX:+UseParallelGC", "Shop", "serve"]);
        assert_serves(&host, &samples, &java);
        let threads = rows(&host, &["--group-by", "thread"]);
        assert!(threads.contains("C1 CompilerThread") && threads.contains("GC "), "{java}: {threads}");
    }
}

#[test]
fn a_running_jvm_is_read_by_its_own_user_and_when_interpreted() {
    let (host, target) = (host(), SshTarget::start());
    install_classes(&target);
    attach_for_a_round(&host, &target, "hotspots", "java Shop serve again");
    assert_serves(&host, &host.folded(&["--metric", "samples"]), "attached");

    let (_, samples) = profile(&host, &target, &["java", "-Xint", "Shop", "serve"]);
    assert_serves(&host, &samples, "interpreted");
    host.run(&["finalize", "--source-dir", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures")]).success();
    let source = host.run(&["report", "source", "--function", "Shop.spin"]).success().stdout;
    assert!(source.contains("value * 31 + left"), "{source}");
}

#[test]
fn monitors_parks_and_sleeps_are_told_apart() {
    let (host, root, user) = (host(), SshTarget::builder().root().start(), SshTarget::start());
    install_classes(&root);
    install_classes(&user);
    for (target, java) in javas().map(|java| (&root, java)).chain([(&user, "java".to_owned())]) {
        host.collect(target, &["threading", "--", &java, "Shop", "wait"]).success();
        for (kind, thread, frames) in [
            ("monitor", "enters-a-monitor", "Shop.enter"),
            ("monitor", "enters-a-synchronized-method", "Shop.enterMethod"),
            ("monitor-wait", "waits-to-be-notified", "Shop.await;java.lang.Object.wait"),
            ("park", "parks-for-a-while", "java.util.concurrent.locks.LockSupport.parkNanos"),
            ("sleep", "sleeps-for-a-while", "java.lang.Thread.sleep"),
            ("join", "main", "Shop.waitInEveryWay;java.lang.Thread.join"),
        ] {
            let (kind, thread) = (format!("wait-kind={kind}"), format!("thread={thread}"));
            let waits = host.folded(&["--metric", "wait-time", "--filter", &kind, "--filter", &thread]);
            assert!(waits.weight(frames) > 200_000_000, "{java}, {kind}, {thread}: {waits:?}");
        }
    }
}

#[test]
fn a_class_that_was_unloaded_does_not_get_its_successors_name() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    install_classes(&target);
    for java in javas() {
        let (_, samples) = profile(&host, &target, &[&java, "-XX:+UseSerialGC", "-Xmx8m", "Plugins"]);
        let (mut right, mut wrong) = (0, 0);
        for (stack, weight) in &samples.0 {
            let Some((callers, plugin)) = stack.split_once("Plugins$Plugin") else { continue };
            let caller = ["Plugins.even;", "Plugins.odd;"][plugin[..4].parse::<usize>().unwrap() % 2];
            let is_right = callers.ends_with(caller) || !plugin[4..].starts_with(".applyAsInt");
            *(if is_right { &mut right } else { &mut wrong }) += weight;
        }
        assert!(right > 30 && wrong * 200 <= right, "{java}: {wrong} of {right} in {samples:?}");
    }
}

#[test]
fn an_unknown_hotspot_is_named_and_not_read() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("runtimes/future_jvm.c").flags("-rdynamic").build_on(&target);
    let (summary, samples) = profile(&host, &target, &[&program]);
    assert!(summary.contains("is HotSpot 99.0.1+7") && samples.share("main;spin") > 0.5, "{summary}");
}
