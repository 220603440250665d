//! The heap shim in processes that already run.

use std::fs;
use std::process::{Child, Command, Stdio};

use farprof_profile::Profile;
use farprof_testkit::{DEBIAN_PYTHON, Host, Machine, Program, SshTarget, wait_until};
use serde_json::Value;

use crate::host;
use crate::memory::{for_old_glibc, go_on, meet, metric, source};
use crate::running::Running;

const RESULT: &str = "joined.farprof";

/// A fixture that has said "here". It is killed when this is dropped.
pub struct Service(pub Child);

impl Service {
    pub fn start(command: &mut Command) -> Self {
        let mut service = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        meet(&mut service.0);
        service
    }

    pub fn pid(&self) -> String {
        self.0.id().to_string()
    }

    fn work(&mut self) {
        go_on(&mut self.0);
        meet(&mut self.0);
    }

    pub fn maps(&self) -> String {
        fs::read_to_string(format!("/proc/{}/maps", self.pid())).unwrap()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Starts `farprof collect memory-consumption`, and waits until it records.
pub fn start_recording(host: &Host, target: &str, options: &[&str]) -> Running {
    let result = host.directory().join(RESULT);
    let _ = fs::remove_file(&result);
    let collect = Running::start(
        host.command(&[&["collect", "memory-consumption", "-t", target, "-r", RESULT], options].concat()),
    );
    wait_until("recording has begun", || {
        !collect.is_running()
            || Profile::open(&[&result]).is_ok_and(|profile| profile.sources[0].method.is_some())
    });
    collect
}

/// Records for as long as `work` takes, and gives the summary as one line.
fn record(host: &Host, target: &str, options: &[&str], work: impl FnOnce()) -> String {
    let collect = start_recording(host, target, options);
    work();
    collect.signal("INT");
    collect.finish().stderr.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn join_one_round(host: &Host, target: &SshTarget, service: &mut Service, options: &[&str]) -> String {
    let pid = service.pid();
    record(host, &target.exec_target(), &[&["--intrusive", "--pid", &pid], options].concat(), || {
        service.work()
    })
}

fn leaked(host: &Host) -> farprof_testkit::Folded {
    host.folded(&["-r", RESULT, "--metric", "leaked-bytes"])
}

/// One round of joined.c.
#[track_caller]
fn assert_round(host: &Host, summary: &str) {
    assert!(summary.contains("joined to the running process") && !summary.contains("Warning"), "{summary}");
    let leaked = leaked(host);
    let expected = [
        ("main;leak_small", 12_300),
        ("main;regrow", 7000),
        ("main;leak_mapped", 1 << 20),
        ("in_thread", 3000),
        ("main;opened_later", 777),
        ("main;in_child", 555),
        ("main;temporary", 0),
    ];
    assert_eq!(expected.map(|(frames, _)| (frames, leaked.weight(frames))), expected, "{leaked:#?}");
    assert_eq!(host.folded(&["-r", RESULT]).weight("main;temporary"), 1_000_000);
}

/// joined.c and its library, as `build` changes them.
fn joined(target: &SshTarget, build: impl Fn(Program) -> Program) -> Command {
    let library = build(source("later.c")).flags("-shared -fPIC").build_on(target);
    let mut command = target.command(build(source("joined.c")).flags("-ldl").build_on(target));
    command.arg(library);
    command
}

#[test]
fn what_is_allocated_while_joined_is_known_and_a_second_join_takes_no_more_room() {
    let (host, target) = (host(), SshTarget::start());
    let mut service = Service::start(&mut joined(&target, |program| program));
    let mut mappings = Vec::new();
    for options in [&[][..], &["-k", "exact=true"], &[]] {
        let summary = join_one_round(&host, &target, &mut service, options);
        assert_round(&host, &summary);
        assert_eq!(leaked(&host).weight("main;leak_text"), 10);
        wait_until("the shim has left the idle process", || !service.maps().contains("farprof-heap-segment"));
        service.work();
        let maps = service.maps();
        let size = |line: &str| {
            let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
            u64::from_str_radix(end, 16).unwrap() - u64::from_str_radix(start, 16).unwrap()
        };
        mappings.push(maps.lines().filter(|line| !line.ends_with("[heap]")).map(size).sum::<u64>());
    }
    // Two rounds leak two mebibytes. The shim takes one more if the heap happens to cross a boundary of 64.
    assert!([2 << 20, 3 << 20].contains(&(mappings[2] - mappings[1])), "{mappings:?}");
}

#[test]
fn each_c_library_and_allocator_is_joined() {
    let (host, target) = (host(), SshTarget::start());
    let old = for_old_glibc(&target);
    let check = |command: &mut Command| {
        assert_round(&host, &join_one_round(&host, &target, &mut Service::start(command), &[]));
    };
    check(&mut joined(&target, |program| program.compiler("musl-gcc")));
    check(&mut joined(&target, |program| program.flags(&old)));
    for flags in ["-no-pie -fno-plt -Wl,-z,now -l:libjemalloc.so.2", "-l:libtcmalloc_minimal.so.4"] {
        check(&mut joined(&target, |program| program.flags(flags)));
    }
}

#[test]
fn a_process_in_a_container_is_joined_from_outside() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    joined(&target, |program| program);
    let script = "mkdir -p root/usr root/proc && mount --rbind /usr root/usr && mount -t proc proc root/proc && \
                  ln -s usr/lib usr/lib64 root && cp joined later root && \
                  exec chroot --userspec=4242:4242 root /joined /later allow";
    let mut command = target.command("unshare");
    command.args(["--mount", "--ipc", "--pid", "--net", "--fork", "--kill-child", "sh", "-c", script]);
    let mut service = Service::start(&mut command);
    let pid = fs::read_to_string(format!("/proc/{0}/task/{0}/children", service.pid())).unwrap();
    let summary =
        record(&host, &target.exec_target(), &["--intrusive", "--pid", pid.trim()], || service.work());
    assert_round(&host, &summary);
}

#[test]
fn an_unsafe_process_is_left_alone_and_gets_the_next_rung() {
    let (user, root) = (SshTarget::start(), SshTarget::builder().root().start());
    for (target, argument, reason) in [
        (&user, "allow", "seccomp filter, which only CAP_SYS_ADMIN outside any filter may read. Add --sudo"),
        (&root, "forbid", "its seccomp filter forbids memfd_create"),
        (&root, "lock", "it locks its memory"),
    ] {
        let (host, mut service) = (host(), Service::start(joined(target, |program| program).arg(argument)));
        let summary = join_one_round(&host, target, &mut service, &[]);
        assert!(summary.contains(reason) && summary.contains("page faults by stack"), "{summary}");
        assert!(summary.contains("Leaks Not measured") && !service.maps().contains("farprof"), "{summary}");
    }
}

#[test]
fn a_free_that_goes_past_the_shim_is_found_out() {
    let (host, target) = (host(), SshTarget::start());
    let mut service = Service::start(joined(&target, |program| program).arg("copy"));
    let summary = join_one_round(&host, &target, &mut service, &[]);
    assert!(summary.contains("joined frees some blocks past the heap shim"), "{summary}");
    assert!(leaked(&host).weight("freed_by_copy") <= 4321);
}

#[test]
fn a_joined_python_has_its_frames() {
    let (host, target) = (host(), SshTarget::start());
    let script = "import sys\nkept = []\ndef remember(): kept.append(bytes(100000))\n\
                  while print('here', flush=True) or sys.stdin.readline(): remember()";
    let mut service = Service::start(target.command(DEBIAN_PYTHON).args(["-c", script]));
    let summary = join_one_round(&host, &target, &mut service, &[]);
    assert!(leaked(&host).weight("<module>;remember") >= 100_000, "{summary}");
}

#[track_caller]
fn assert_the_leak_comes_first(host: &Host, result: &str) {
    let json = host.run(&["report", "summary", "-r", result, "--format", "json"]).success().stdout;
    let sites = &serde_json::from_str::<Value>(&json).unwrap()["memory"]["growth"];
    let of = |name: &str| sites.as_array().unwrap().iter().find(|site| site["function"] == name).unwrap();
    assert_eq!(
        (&sites[0]["function"], &sites[0]["pattern"]),
        (&"leak".into(), &"steady".into()),
        "{sites:#}"
    );
    let rate = sites[0]["bytes-an-hour"].as_f64().unwrap() / 3.6e9;
    assert!((0.6..1.4).contains(&rate), "{sites:#}");
    assert_eq!(of("replace_entry")["pattern"], "replaced", "{sites:#}");
    assert!(of("replace_entry")["median-age"].as_u64() < sites[0]["median-age"].as_u64(), "{sites:#}");
}

#[test]
fn a_leak_is_ranked_above_larger_caches_and_page_faults_do_not_claim_to_show_it() {
    let (host, target) = (host(), SshTarget::start());
    let app = source("growing.c").build_on(&target);
    let summary = host.collect(&target, &["memory-consumption", "--", &app, "4"]).success().stderr;
    assert!(
        summary.contains("stopped") && summary.contains("--function leak --metric leaked-bytes"),
        "{summary}"
    );
    assert_the_leak_comes_first(&host, "r000mc.farprof");
    assert!(
        metric(&host, "leaked-bytes").weight("fill_cache") > metric(&host, "leaked-bytes").weight("leak")
    );

    let service = Service::start(&mut target.command(&app));
    let attach = ["memory-consumption", "--pid", &service.pid()];
    let summary = host.collect(&target, &[&attach[..], &["-d", "0.3"]].concat()).success().stderr;
    let next = format!(
        "farprof collect memory-consumption -t {} --pid {} --intrusive -d 60",
        SshTarget::HOST,
        service.pid()
    );
    assert!(summary.contains("Not measured") && summary.contains(&next), "{summary}");
    assert!(!service.maps().contains("farprof"));
    host.collect(&target, &[&attach[..], &["-r", RESULT, "--intrusive", "-d", "4"]].concat()).success();
    assert_the_leak_comes_first(&host, RESULT);
}

/// Part of the shim's test on aarch64, which spares it a boot of its own.
pub fn assert_threads_are_diverted_wherever_they_are(machine: &Machine, build: impl Fn(Program) -> Program) {
    let host = host();
    let library = machine.install(&build(source("later.c")).flags("-shared -fPIC"));
    let [joined, busy] = ["joined.c", "busy.c"].map(|file| machine.install(&build(source(file))));
    let start = |command: &str| {
        let pid = machine.run(&format!("rm -f /tmp/said; {command} <>/tmp/orders >/tmp/said 2>&1 & echo $!"));
        wait_until("it has started", || machine.run("cat /tmp/said; true").contains("here"));
        pid.trim().to_owned()
    };
    machine.run("rm -f /tmp/orders; mknod /tmp/orders p");
    let pid = start(&format!("{joined} {library}"));
    let summary = record(&host, &machine.root_target(), &["--intrusive", "--pid", &pid], || {
        machine.run("echo >/tmp/orders");
        wait_until("it has worked", || machine.run("cat /tmp/said") == "here\nhere\n");
    });
    assert_round(&host, &summary);
    for activity in ["compute", "nap"] {
        let pid = start(&format!("{busy} {activity} {library}"));
        let options = [
            "collect",
            "memory-consumption",
            "-t",
            &machine.root_target(),
            "--intrusive",
            "--pid",
            &pid,
            "-d",
            "1",
        ];
        let summary = host.run(&options).success().stderr;
        assert!(summary.contains("joined to the running process"), "{activity}: {summary}");
        machine.run(&format!("kill {pid}"));
        wait_until("it has ended", || machine.run("cat /tmp/said") != "here\n");
        assert_eq!(machine.run("cat /tmp/said"), "here\nunharmed\n", "{activity}");
    }
}
