//! JavaScript frames, on real versions of Node.js with no flags.

use farprof_testkit::{Folded, Host, SshTarget, node_programs};

use crate::host;
use crate::runtimes::{attach_for_a_round, in_order, install, lines_of, profile};

const UNKNOWN: &str = "[unknown JavaScript]";

/// Where V8 `inlines`, it gives some of a callee's instructions the position of its caller. In Node.js 24, its own
/// profiler then finds `spin` in only 3% of `parse`.
#[track_caller]
fn assert_serves(host: &Host, samples: &Folded, node: &str, inlines: bool) {
    let context = format!("{node}: {samples:?}");
    let [parse, render] = ["parse", "render"].map(|name| samples.weight(&format!("main;burn;{name}")));
    assert!(render > 50 && (3 * render / 2..6 * render).contains(&parse), "{context}");
    assert!(
        samples.weight("main;burn;parse;spin") * 100 > parse * if inlines { 30 } else { 95 },
        "{context}"
    );
    assert!(in_order(samples, &["_start", "main", "burn", "größe"]) > 10, "{context}");
    assert!(inlines || in_order(samples, &["_start", "main", "burn", "größe", "cell"]) > 5, "{context}");
    assert!(in_order(samples, &["burn", "squeeze", "zlibBufferSync", "node::", "deflate"]) > 20, "{context}");
    assert!(in_order(samples, &["start_thread", "inWorker", "burn", "parse", "spin"]) > 0, "{context}");
    assert!(samples.share(UNKNOWN) < 0.05 && samples.share("[cut stack]") < 0.2, "{context}");
    let lines = lines_of(host);
    assert!(
        lines.lines().any(|row| row.starts_with("spin,shop.mjs,/") && row.contains("/shop.mjs,14,")),
        "{node}: {lines}"
    );
}

#[test]
fn every_version_has_its_functions_and_lines() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let script = install(&target, "shop.mjs");
    for node in node_programs() {
        let (summary, samples) = profile(&host, &target, &[&node, &script]);
        assert_serves(&host, &samples, &node, true);
        assert!(!summary.contains("--perf"), "{summary}");
    }
    let source = host.run(&["report", "source", "--function", "spin"]).success().stdout;
    assert!(source.contains("sum * 31 + n"), "{source}");
}

#[test]
fn a_function_is_the_same_in_every_tier() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let (script, [oldest, .., newest]) = (install(&target, "shop.mjs"), node_programs());
    for (node, flags) in [
        (&oldest, "--max-lazy --no-opt --no-sparkplug --perf-prof --interpreted-frames-native-stack"),
        (&oldest, "--no-opt --always-sparkplug --perf-basic-prof"),
        (&newest, "--jitless"),
        (&newest, "--no-turbo-inlining --no-maglev-inlining"),
    ] {
        let command: Vec<_> = [node.as_str()].into_iter().chain(flags.split(' ')).chain([&*script]).collect();
        assert_serves(&host, &profile(&host, &target, &command).1, flags, false);
    }
}

#[test]
fn a_running_service_is_read_by_its_own_user_with_its_waits() {
    let (host, target) = (host(), SshTarget::start());
    let command = format!("{} {} again", readable_node(&target), install(&target, "shop.mjs"));
    attach_for_a_round(&host, &target, "threading", &command);
    assert_serves(&host, &host.folded(&["--metric", "samples"]), "attached", true);
    let waits = host.folded(&["--metric", "wait-time"]);
    assert!(waits.weight("main;nap") > 200_000_000, "{waits:?}");
}

#[test]
fn the_ptrace_sampler_has_the_same_frames() {
    let target = SshTarget::builder().refusing(&[(libc::SYS_perf_event_open, libc::EACCES)]).start();
    let command = format!("{} {}", readable_node(&target), install(&target, "shop.mjs"));
    let (_, samples) = profile(&host(), &target, &command.split(' ').collect::<Vec<_>>());
    assert!(samples.share("main;burn;parse;spin") > 0.1, "{samples:?}");
}

/// An ordinary user cannot reach the tests' own programs, so they are mounted in its home.
fn readable_node(target: &SshTarget) -> String {
    let [node, ..] = node_programs();
    let (prefix, place) = (node.trim_end_matches("/bin/node"), target.absolute("node"));
    target.run_as_root(&format!("mkdir {place} && mount --bind {prefix} {place}"));
    format!("env OPENSSL_CONF=/dev/null {place}/bin/node")
}

#[test]
fn code_that_is_moved_or_replaced_does_not_get_anothers_name() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let (script, [oldest, .., newest]) = (install(&target, "churn.js"), node_programs());
    for node in [oldest, newest] {
        let (_, samples) = profile(&host, &target, &[&node, "--expose-gc", "--stress-compaction", &script]);
        let (mut right, mut wrong) = (0, 0);
        for (stack, weight) in &samples.0 {
            let number =
                |frame: &str| frame.strip_prefix("outer").or(frame.strip_prefix("inner"))?.parse().ok();
            let numbers: Vec<u32> = stack.split(';').filter_map(number).collect();
            let Some(first) = numbers.first() else { continue };
            let other = [";odd;", ";even;"][*first as usize % 2];
            let is_right = numbers.iter().all(|number| number == first) && !stack.contains(other);
            *(if is_right { &mut right } else { &mut wrong }) += weight;
        }
        assert!(right > 100 && wrong * 200 <= right, "{node}: {wrong} of {right} in {samples:?}");
    }
}
