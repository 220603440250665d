//! Ruby frames, on real interpreters.

use farprof_testkit::{Folded, Host, SshTarget, ruby_prefix};

use crate::host;
use crate::runtimes::{attach_for_a_round, in_order, install, lines_of, profile};

const DEBIAN_RUBY: &str = "/usr/bin/ruby";

#[track_caller]
fn assert_serves(host: &Host, samples: &Folded, ruby: &str) {
    let context = format!("{ruby}: {samples:?}");
    let [parse, render] = ["parse", "render"]
        .map(|name| samples.weight(&format!("<main>;main;burn;block in main;{name};spin")));
    assert!(render > 30 && (3 * render / 2..7 * render).contains(&parse), "{context}");
    assert!(in_order(samples, &["_start", "<main>", "burn", "squeeze", "deflate"]) > 30, "{context}");
    for place in ["in_thread", "in_fiber", "in_child"] {
        assert!(
            samples.weight(&format!("block in main;{place};burn;block in {place};spin")) > 20,
            "{context}"
        );
    }
    let brief =
        ["block in brief;left;negate", "block in brief;right;square"].map(|frames| samples.weight(frames));
    let never =
        ["left;square", "right;negate", "brief;negate", "brief;square"].map(|frames| samples.weight(frames));
    assert!(
        brief.iter().all(|weight| *weight > 0) && never.iter().sum::<u64>() * 500 <= samples.total(),
        "{context}"
    );
    assert!(samples.share("[unknown Ruby]") < 0.25 && samples.share("[cut stack]") < 0.05, "{context}");
    let lines = lines_of(host);
    assert!(
        lines.lines().any(|row| row.starts_with("spin,shop.rb,/") && row.contains("/shop.rb,12,")),
        "{ruby}: {lines}"
    );
}

#[test]
fn methods_and_lines_are_in_order_with_native_code() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let (script, newest) =
        (install(&target, "shop.rb"), ruby_prefix().join("bin/ruby").display().to_string());
    for (ruby, jit) in [(&*newest, "--yjit"), (&newest, "--disable-yjit"), (DEBIAN_RUBY, "--disable-jit")] {
        let (summary, samples) = profile(&host, &target, &[ruby, jit, "--disable-gems", &script]);
        assert_serves(&host, &samples, &format!("{ruby} {jit}"));
        assert!(!summary.contains("perf-PID.map"), "{summary}");
    }
    let source = host.run(&["report", "source", "--function", "spin"]).success().stdout;
    assert!(source.contains("sum * 31 + n"), "{source}");
}

#[test]
fn a_running_service_is_read_by_its_own_user_with_its_waits() {
    let (host, target) = (host(), SshTarget::start());
    let command = format!("{DEBIAN_RUBY} {} again", install(&target, "shop.rb"));
    attach_for_a_round(&host, &target, "threading", &command);
    assert_serves(&host, &host.folded(&["--metric", "samples"]), "attached");
    let waits = host.folded(&["--metric", "wait-time"]);
    assert!(waits.weight("<main>;main;nap") > 200_000_000, "{waits:?}");
}

#[test]
fn the_ptrace_sampler_has_the_same_frames() {
    let target = SshTarget::builder().refusing(&[(libc::SYS_perf_event_open, libc::EACCES)]).start();
    let (_, samples) = profile(&host(), &target, &[DEBIAN_RUBY, &install(&target, "shop.rb")]);
    assert!(samples.share("<main>;main;burn;block in main;parse;spin") > 0.1, "{samples:?}");
}
