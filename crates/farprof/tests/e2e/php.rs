//! PHP's frames, on real interpreters with no flags.

use farprof_testkit::{Folded, Host, SshTarget, php_prefix};

use crate::host;
use crate::runtimes::{attach_for_a_round, in_order, install, lines_of, profile};

#[track_caller]
fn assert_serves(host: &Host, samples: &Folded, php: &str) {
    let weight = |frames: &str| samples.weight(&frames.replace('~', "Shop\\"));
    let [parse, render] =
        ["parse", "render"].map(|method| weight(&format!("{{main}};~burn;~request;~Cart::{method};~spin")));
    assert!(
        render > 40 && (2 * render..5 * render).contains(&parse),
        "{php}: {parse} and {render} in {samples:?}"
    );
    for frames in [
        "{main};~burn;~brief;~left;~negate",
        "{main};~burn;~mapped;array_map;{closure};~spin",
        "{main};~burn;~consume;~produce;~spin",
        "{main};~burn;~deep;~descend;~descend",
        "{closure};~spin",
    ] {
        assert!(weight(frames) > 3, "{php}: {frames} in {samples:?}");
    }
    assert!(in_order(samples, &["{main}", "squeeze", "gzcompress", "deflate"]) > 50, "{php}: {samples:?}");
    assert_eq!(
        weight("~left;~double") + weight("~right;~negate") + in_order(samples, &["spin", "deflate"]),
        0
    );
    assert!(
        samples.share("[unknown PHP]") < 0.1 && samples.share("[cut stack]") < 0.05,
        "{php}: {samples:?}"
    );
    let lines = lines_of(host);
    assert!(
        lines.lines().any(|row| row.starts_with("Shop\\spin,") && row.contains("shop.php,6,")),
        "{php}: {lines}"
    );
}

#[test]
fn both_versions_have_their_functions_and_lines_among_native_frames() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let script = install(&target, "shop.php");
    for php in ["php8.2", php_prefix().join("bin/php").to_str().unwrap()] {
        let (_, samples) = profile(&host, &target, &[php, "-n", &script]);
        assert_serves(&host, &samples, php);
        let source = host.run(&["report", "source", "--function", "spin"]).success().stdout;
        assert!(source.contains("$sum * 31"), "{source}");
    }
}

#[test]
fn a_running_php_is_read_by_its_own_user_with_its_waits() {
    let (host, target) = (host(), SshTarget::start());
    let command = format!("php8.2 -n {} again", install(&target, "shop.php"));
    attach_for_a_round(&host, &target, "threading", &command);
    let waits = host.folded(&["--metric", "wait-time"]);
    assert!(waits.weight("{main};Shop\\nap;usleep") > 200_000_000, "{waits:?}");
    let time = host.folded(&["--metric", "cpu-time"]);
    assert!(time.share("Shop\\request;Shop\\Cart::parse;Shop\\spin") > 0.1, "{time:?}");
}
