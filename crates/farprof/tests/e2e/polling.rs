//! The polls of an unmodified DPDK program, whose mix of bursts is known from its source.

use std::process::Command;

use farprof_testkit::{SshTarget, output};

use crate::threading::{assert_within, report};
use crate::{fixture, host};

const DPDK_OPTIONS: &str = "--no-huge --no-pci --no-shconf --no-telemetry -m 32 --vdev net_ring0 --lcores";

#[test]
fn empty_polls_and_the_sizes_of_bursts_are_counted_only_with_consent() {
    let (host, target) = (host(), SshTarget::start());
    let flags = output(Command::new("pkg-config").args(["--cflags", "--libs", "libdpdk"]));
    let program = fixture("latency/poller.c").flags(&flags).build_on(&target);
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let cpus = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim();
    let collect = |options: &str| {
        let words = format!("{options} --return-app-exitcode -- {program} {DPDK_OPTIONS} 0@({cpus})");
        host.collect(&target, &words.split(' ').collect::<Vec<_>>()).success().stderr
    };

    let summary = collect("hotspots --intrusive");
    assert!(summary.contains("Sizes of bursts"), "{summary}");
    let queue = &report(&host, "summary")["polling"][0];
    let number = |value: &serde_json::Value| value.as_f64().unwrap();
    assert_within(0.02, "the share of empty polls", number(&queue["empty-share"]), 0.8);
    assert_within(0.02, "packets a poll", number(&queue["packets"]) / number(&queue["polls"]), 3.7);
    let mut sizes: Vec<_> =
        queue["bursts"].as_array().unwrap().iter().map(|size| size["burst-size"].as_str()).collect();
    sizes.sort_unstable();
    assert_eq!((&queue["rx-queue"], sizes), (&"0:0".into(), vec![Some("32"), Some("5")]));

    let summary = collect("performance-snapshot");
    assert!(summary.contains("hotspots --intrusive") && !summary.contains("bound by the CPU"), "{summary}");
    assert!(report(&host, "summary")["polling"].is_null());
}
