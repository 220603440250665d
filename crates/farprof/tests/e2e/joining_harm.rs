//! Joins busy programs again and again, and ends each recording at a seeded moment, mostly by a kill.
//! The programs check their own registers, blocks and system calls.
//!
//! `FARPROF_JOINS=0..1000 cargo xtask test joining_harm` takes those seeds, in place of the usual few.

use std::fs;
use std::io::Read;
use std::process::Command;
use std::time::{Duration, Instant};

use farprof_testkit::{Host, SshTarget, output, wait_until};

use crate::host;
use crate::joining::{Service, start_recording};
use crate::memory::source;
use crate::running::{Running, is_running};

/// Those of busy.c. With `all`, a thread that sleeps is the one to be diverted.
const ACTIVITIES: [&str; 10] =
    ["all", "allocate", "compute", "load", "fork", "all", "spawn", "nap", "send", "epoll"];
/// One process takes this many seeds in a row. Only the first of them has to map the shim.
const SEEDS_A_PROCESS: u64 = 5;
const USUAL_SEEDS: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Ending {
    Interrupt,
    KillCollector,
    KillSupervisor,
    KillFarprof,
    CutLink,
}

fn is_traced(pid: &str) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.any(|thread| {
        fs::read_to_string(thread.path().join("status"))
            .is_ok_and(|status| !status.contains("TracerPid:\t0\n"))
    })
}

fn play(seed: u64, activity: &str, host: &Host, target: &SshTarget, pid: &str) {
    let mut random = fastrand::Rng::with_seed(seed);
    let endings = [Ending::Interrupt, Ending::KillSupervisor, Ending::KillFarprof, Ending::CutLink];
    // A collector that dies between a stop and its next step cannot restart `epoll_wait` or finish a write.
    let is_fatal = random.bool() && !["epoll", "send"].contains(&activity);
    let ending = if is_fatal { Ending::KillCollector } else { endings[random.usize(..endings.len())] };
    let exact = format!("exact={}", random.u8(..8) == 0);
    let result = format!("{seed}.farprof");
    let options = ["memory-consumption", "--intrusive", "--pid", pid, "-k", &exact, "-r", &result];
    let farprof = Running::start(match ending {
        Ending::CutLink => host.collect_command(target, &options),
        _ => host.command(&[&["collect", "-t", &target.exec_target()], &options[..]].concat()),
    });
    let agents = |role: &str| {
        Vec::from_iter(
            target.processes().into_iter().filter(|agent| agent.words.get(1).is_some_and(|own| own == role)),
        )
    };
    let mut collectors = Vec::new();
    while collectors.is_empty() {
        assert!(farprof.is_running(), "{:?}", farprof.finish());
        collectors = agents("collect");
    }
    // Half of the kills come within a millisecond of a stop, and the others up to 50 ms later.
    let give_up = Instant::now() + Duration::from_millis(100);
    while !is_traced(pid) && Instant::now() < give_up {}
    std::thread::sleep(Duration::from_micros(
        random.u64(..if seed.is_multiple_of(2) { 1000 } else { 50_000 }),
    ));
    match ending {
        Ending::Interrupt => farprof.signal("INT"),
        Ending::KillCollector => collectors.iter().for_each(|collector| collector.kill()),
        Ending::KillSupervisor => agents("supervise").iter().for_each(|supervisor| supervisor.kill()),
        Ending::KillFarprof => farprof.signal("KILL"),
        Ending::CutLink => target.link().cut(),
    }
    wait_until("the collector has gone", || {
        collectors.iter().all(|collector| !is_running(&collector.id().to_string()))
    });
    assert!(is_running(pid), "seed {seed} harmed `{activity}`, with {ending:?}");
    drop(farprof);
    let _ = fs::remove_file(host.directory().join(result));
}

#[test]
fn no_join_or_kill_harms_a_busy_program() {
    let (seeds, taken) = match std::env::var("FARPROF_JOINS") {
        Ok(seeds) => {
            let (first, end) = seeds.split_once("..").expect("a range of seeds, such as 0..1000");
            (first.parse().unwrap()..end.parse().unwrap(), usize::MAX)
        }
        Err(_) => (0..SEEDS_A_PROCESS * ACTIVITIES.len() as u64, USUAL_SEEDS),
    };
    let (host, target) = (host(), SshTarget::start());
    let library = source("later.c").flags("-shared -fPIC").build_on(&target);
    let app = source("busy.c").flags("-march=native").build_on(&target);
    for seeds in Vec::from_iter(seeds).chunk_by(|one, next| one / SEEDS_A_PROCESS == next / SEEDS_A_PROCESS) {
        let activity = ACTIVITIES[(seeds[0] / SEEDS_A_PROCESS) as usize % ACTIVITIES.len()];
        let mut service = Service::start(target.command(&app).args([activity, &library]));
        let pid = service.pid();
        seeds.iter().take(taken).for_each(|seed| play(*seed, activity, &host, &target, &pid));

        // Whatever has happened, it can be joined again, and the shim then leaves.
        let farprof = start_recording(&host, &target.exec_target(), &["--intrusive", "--pid", &pid]);
        let has_segment = || service.maps().contains("farprof-heap-segment");
        wait_until(&format!("`{activity}` is joined after seeds {seeds:?}"), has_segment);
        farprof.signal("INT");
        let summary = farprof.finish().stderr;
        assert!(summary.contains("joined to the"), "`{activity}` after seeds {seeds:?}: {summary}");
        wait_until(&format!("the shim has left `{activity}` after seeds {seeds:?}"), || !has_segment());
        assert_eq!(
            service
                .maps()
                .lines()
                .filter(|line| line.contains("libfarprof-heap") && line.contains("r-x"))
                .count(),
            1
        );

        output(Command::new("kill").arg(&pid));
        let (status, mut said) = (service.0.wait().unwrap(), [0; 8]);
        let is_unharmed =
            service.0.stdout.take().unwrap().read_exact(&mut said).is_ok() && said == *b"unharmed";
        assert!(status.success() && is_unharmed, "`{activity}` ended with {status} after seeds {seeds:?}");
    }
}
