//! `collect io`, by each method, against a program whose I/O is known and against fio and strace.

use std::collections::BTreeMap;

use farprof_testkit::{Host, Machine, SshTarget, measured};
use serde_json::Value;

use crate::{fixture, host};

/// The rows of the latest result by these keys, which are joined with spaces.
pub fn sums(host: &Host, metric: &str, keys: &str, filters: &[&str]) -> BTreeMap<String, u64> {
    let mut words = vec![
        "report",
        "hotspots",
        "--format",
        "json",
        "--limit",
        "0",
        "--metric",
        metric,
        "--group-by",
        keys,
    ];
    words.extend(filters.iter().flat_map(|filter| ["--filter", filter]));
    let table: Value = serde_json::from_str(&host.run(&words).success().stdout).unwrap();
    let mut sums = BTreeMap::new();
    for row in table["rows"].as_array().unwrap() {
        let key = |key| row[key].as_str().map_or_else(|| row[key].to_string(), str::to_owned);
        *sums.entry(keys.split(',').map(key).collect::<Vec<_>>().join(" ")).or_default() +=
            row[metric]["self"].as_u64().unwrap();
    }
    sums
}

/// `printed` is what known.c printed, after it ran in `directory`.
#[track_caller]
fn assert_known(host: &Host, printed: &str, directory: &str, flood: u64) {
    let said = measured(printed);
    let [bytes, calls] = ["io-bytes", "io-count"].map(|metric| sums(host, metric, "io-object,io-op", &[]));
    let of = |object: &str, op: &str| {
        let is_wanted = |key: &str| {
            key.strip_suffix(op).is_some_and(|name| {
                object.strip_suffix('*').map_or(name.trim_end() == object, |start| name.starts_with(start))
            })
        };
        [&bytes, &calls].map(|sums| sums.iter().filter(|row| is_wanted(row.0)).map(|row| row.1).sum::<u64>())
    };
    let file = |name: &str| format!("{directory}/{name}");
    let expected = [
        (file("log"), "write", [100_030, 1001]),
        (file("log"), "sync", [0, 2]),
        (file("log"), "read", [50 * 512 + 70_000, 51]),
        (file("copy"), "write", [70_000, 1]),
        (file("brief-137"), "write", [137, 1]),
        (file("brief-*"), "write", [20_100, 200]),
        ("/dev/null".to_owned(), "write", [4 * flood, 2 * flood]),
        (format!("tcp:127.0.0.1:{}", said["port"]), "write", [6000, 20]),
        ("tcp:127.0.0.1:*".to_owned(), "read", [6000, 20]),
        ("pipe:[*".to_owned(), "read", [77, 1]),
    ];
    for (object, op, sums) in expected {
        assert_eq!(of(&object, op), sums, "{op} of {object}: {bytes:#?}");
    }
    assert!(bytes.iter().any(|(key, bytes)| key.starts_with("unix:[") && *bytes == 33), "{bytes:#?}");
    if bytes.keys().any(|key| key.ends_with(" fault")) {
        assert_eq!(of(&file("mapped"), "fault")[1], 16);
    }

    // The kernel's account leaves out sockets and the last few calls, and includes farprof's launcher.
    for (op, account, of_sockets) in [("read", "rchar", 6000), ("write", "wchar", 6033)] {
        let total = (of("*", op)[0] - of_sockets) as f64;
        assert!((total - said[account]).abs() < 12_000.0, "{op}: {total} against {printed}");
    }
    let slow = sums(host, "io-time", "io-latency", &["io-object=pipe:*", "io-op=read"]);
    assert!(slow.iter().all(|(class, time)| *time > 50_000_000 && !class.contains("us")), "{slow:?}");

    let folded = host.folded(&["--filter", "io-op=write"]);
    assert_eq!(folded.weight("main;write_log"), 170_030, "{folded:#?}");
    assert_eq!(folded.weight("main;write_late"), 77, "{folded:#?}");
    assert_eq!(
        [folded.weight("flood;put_small;put"), folded.weight("flood;put_large;put")],
        [flood, 3 * flood]
    );
}

#[test]
fn every_call_is_counted_with_its_file_and_its_stack() {
    let without_perf = SshTarget::builder().refusing(&[(libc::SYS_perf_event_open, libc::EPERM)]);
    for (target, method, flood) in [
        (SshTarget::builder().root(), "BPF counts", 100_000),
        (SshTarget::builder(), "ptrace sees every call with its stack\n", 1000),
        (without_perf, "without faults", 100),
    ] {
        let (host, target) = (host(), target.start());
        let app = fixture("io/known.c").build_on(&target);
        let outcome = host.collect(&target, &["io", "--", &app, &flood.to_string()]).success();
        assert!(outcome.stderr.contains(method) && outcome.stderr.contains("put "), "{}", outcome.stderr);
        assert_known(&host, &outcome.stdout, &target.home(), flood);
        assert_eq!(sums(&host, "io-count", "io-op", &[]).contains_key("fault"), flood > 100);
    }
}

/// Both callers have the same stack pointer and the same nearby return addresses, as an interpreter's do.
#[test]
fn rare_large_calls_do_not_get_the_stack_of_small_ones() {
    let (host, target) = (host(), SshTarget::builder().root().start());
    let app = fixture("io/sizes.c").build_on(&target);
    host.collect(&target, &["io", "--", &app]).success();
    for (function, bytes) in [("small", 100_000 * 10), ("rare", 20 * 60_000)] {
        let filter = format!("function={function}");
        assert_eq!(sums(&host, "io-bytes", "io-op", &[&filter, "io-op=write"])["write"], bytes, "{function}");
    }
}

#[test]
fn fio_counts_the_same_with_each_engine() {
    for target in [SshTarget::builder().root(), SshTarget::builder()] {
        let (host, target) = (host(), target.start());
        target.write("data", vec![1; 4 << 20]);
        let run = |engine: &str| {
            let job = format!(
                "io -- fio --name=j --thread --filename=data --ioengine={engine} --rw=randrw --bs=16k --iodepth=4 \
                 --output-format=json"
            );
            host.collect(&target, &job.split(' ').collect::<Vec<_>>()).success()
        };
        for engine in ["pvsync2", "io_uring", "io_uring --registerfiles --fixedbufs"] {
            let printed = run(engine).stdout;
            let report: Value = serde_json::from_str(&printed[printed.find('{').unwrap()..]).unwrap();
            for (metric, figure) in [("io-bytes", "io_bytes"), ("io-count", "total_ios")] {
                let ours = sums(&host, metric, "io-op", &["io-object=*/data"]);
                let theirs = ["read", "write"].map(|op| report["jobs"][0][op][figure].as_u64());
                assert_eq!(["read", "write"].map(|op| ours.get(op).copied()), theirs, "{engine}");
            }
        }
        let summary = run("libaio").stderr;
        assert!(summary.contains("Linux AIO") && summary.contains('≥'), "{summary}");
    }
}

#[test]
fn the_cache_and_the_device_each_serve_their_part() {
    let host = host();
    // The host's own directory may be in memory.
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(&file, vec![1; 4 << 20]).unwrap();
    file.as_file().sync_all().unwrap();
    let path = file.path().display();
    let script =
        format!("for way in direct fullblock; do dd if={path} of=/dev/null bs=1M count=4 iflag=$way; done");
    host.run(&["collect", "io", "--", "sh", "-c", &script]).success();
    let only = format!("io-object={path}");
    let read = |metric| sums(&host, metric, "io-op", &[&only])["read"];
    assert_eq!([read("io-bytes"), read("storage-bytes")], [8 << 20, 4 << 20]);
    // A device that lies on another passes its requests on.
    assert!(read("device-bytes") >= 4 << 20 && read("device-time") > 0);
}

#[test]
fn strace_counts_the_same_calls_in_a_pipeline() {
    let (host, target) = (host(), SshTarget::start());
    target.run("seq 30000 >numbers");
    let script = "sort -r numbers >sorted; gzip <sorted >packed; cat sorted packed >/dev/null";
    let traced = target.run(&format!("strace -fyqq -e read,write -o calls sh -c '{script}'; cat calls"));
    host.collect(&target, &["io", "--", "sh", "-c", script]).success();
    let ours = sums(&host, "io-count", "io-object,io-op", &[]);
    for (name, op) in [("numbers", "read"), ("sorted", "write"), ("sorted", "read"), ("packed", "write")] {
        let theirs = traced
            .lines()
            .filter(|line| line.contains(&format!(" {op}(")) && line.contains(&format!("/{name}>")));
        assert_eq!(ours[&format!("{}/{name} {op}", target.home())], theirs.count() as u64, "{ours:#?}");
    }
}

#[test]
fn a_traced_program_keeps_its_signals_its_tracing_and_its_rights() {
    let (host, target) = (host(), SshTarget::start());
    let (app, id) = (fixture("io/delicate.c").build_on(&target), target.absolute("id"));
    target.run_as_root(&format!("cp /usr/bin/id {id}; chmod u+s {id}"));
    let alone = target.run(&format!("{app} {id} -u"));
    assert!(alone.starts_with("wait 0\nhandled 100\nstayed 1\ntraceable 1\nseized 1\n"), "{alone}");
    let outcome = host.collect(&target, &["io", "--", &app, &id, "-u"]).success();
    assert_eq!(outcome.stdout, alone);
    assert!(
        outcome.stderr.contains("raises its rights") && outcome.stderr.contains("traced by"),
        "{outcome:?}"
    );
}

#[test]
fn a_running_process_needs_rights_or_leave_to_stop_it() {
    for (target, options) in
        [(SshTarget::builder().root(), &[][..]), (SshTarget::builder(), &["--intrusive"])]
    {
        let (host, target) = (host(), target.start());
        let pid =
            target.run("sh -c 'while echo 1234 >>ticks; do sleep 0.02; done' >/dev/null 2>&1 & echo $!");
        let attach = ["io", "--pid", pid.trim(), "-d", "1"];
        if !options.is_empty() {
            host.collect(&target, &attach).failure(1, &["--intrusive", "--sudo"]);
        }
        host.collect(&target, &[&attach, options].concat()).success();
        let [bytes, calls] =
            ["io-bytes", "io-count"].map(|metric| sums(&host, metric, "io-op", &["io-object=*/ticks"]));
        assert!(calls["write"] > 0 && bytes["write"] == 5 * calls["write"], "{bytes:?} {calls:?}");
        let size = || target.path("ticks").metadata().unwrap().len();
        let before = size();
        farprof_testkit::wait_until("it runs on", || size() > before);
        target.run(&format!("kill {}", pid.trim()));
    }
}

/// It shares a boot with the overview's test.
pub fn assert_each_method_counts_on(machine: &Machine) {
    let app = machine.install(&fixture("io/known.c"));
    machine.run("ip link set lo up");
    let (root, user) = (host(), host());
    let outcome = root.run(&["collect", "io", "-t", &machine.root_target(), "--", &app, "300"]).success();
    assert!(outcome.stderr.contains("Method   BPF"), "{}", outcome.stderr);
    assert_known(&root, &outcome.stdout, "/root", 300);
    // Each stop takes milliseconds here when the host is busy, so this program makes few calls.
    user.run(&["collect", "io", "-t", &machine.user_target(), "--", "sh", "-c", "echo 1234 >few"]).success();
    assert_eq!(sums(&user, "io-bytes", "io-object,io-op", &[])["/home/tester/few write"], 5);

    let (host, pid) = (
        host(),
        machine.run("sh -c 'while echo 1234 >>/tmp/ticks; do sleep 1; done' >/dev/null 2>&1 & echo $!"),
    );
    host.run(&["collect", "io", "-t", &machine.root_target(), "--system", "-d", "3"]).success();
    machine.run(&format!("kill {}", pid.trim()));
    let bytes = sums(&host, "io-bytes", "process,io-op", &["io-object=/tmp/ticks"]);
    assert!(bytes.get("sh write").is_some_and(|bytes| bytes % 5 == 0), "{bytes:?}");
}
