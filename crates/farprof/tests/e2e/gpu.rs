//! `gpu-offload`: OpenCL for real on PoCL, and CUDA against a stand-in that is built on NVIDIA's headers.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;

use farprof_testkit::{
    CUDA_RELEASES, DEBIAN_PYTHON, Host, Outcome, SshTarget, cuda_headers, measured, output,
};
use serde_json::Value;

use crate::{fixture, host};

fn json(host: &Host, line: &str) -> Value {
    let words: Vec<_> = line.split(' ').chain(["--format", "json"]).collect();
    serde_json::from_str(&host.run(&words).success().stdout).unwrap()
}

/// A metric's own weight for each value of a key.
fn by(host: &Host, key: &str, metric: &str) -> HashMap<String, u64> {
    let table = json(host, &format!("report hotspots --metric {metric} --group-by {key}"));
    let rows = table["rows"].as_array().unwrap().iter().filter(|row| row[key].is_string());
    rows.map(|row| (row[key].as_str().unwrap().to_owned(), row[metric]["self"].as_u64().unwrap())).collect()
}

fn collect(host: &Host, arguments: &[&str]) -> Outcome {
    host.run(&[&["collect", "gpu-offload"], arguments].concat()).success()
}

#[test]
fn opencl_totals_equal_the_programs_own_and_gaps_have_their_cause() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("gpu/opencl.c").flags("-lOpenCL").build_on(&target);
    let outcome = host.collect(&target, &["gpu-offload", "--", &program]).success();
    assert!(!outcome.stderr.contains("Warning"), "{}", outcome.stderr);
    let (own, stacks) = (measured(&outcome.stdout), host.folded(&[]));
    for (function, leaf) in
        [("solve", "heavy"), ("upload", "[copy host to device]"), ("download", "[copy device to host]")]
    {
        let lines = stacks
            .0
            .iter()
            .filter(|(stack, _)| stack.contains(&format!(";main;{function};")) && stack.ends_with(leaf));
        assert_eq!(
            lines.map(|line| line.1).sum::<u64>(),
            own[function] as u64,
            "{function} in {:#?}",
            stacks.0
        );
    }
    assert_eq!(stacks.total(), own.values().sum::<f64>() as u64);
    let bytes = by(&host, "gpu-task", "gpu-bytes");
    assert_eq!([bytes["[copy host to device]"], bytes["[copy device to host]"]], [10 << 22, 10 << 14]);
    assert_eq!(by(&host, "gpu-task", "gpu-count")["heavy"], 11);

    let gpu = &json(&host, "report summary")["gpu"];
    let busy = gpu["devices"][0]["busy-time"].as_u64().unwrap();
    assert!(busy <= stacks.total() && busy > stacks.total() / 10 * 9, "{gpu:#}");
    let cause = &gpu["idle-causes"][0];
    assert!(cause["function"] == "load_batch" && cause["state"] == "sleep", "{gpu:#}");
    assert!(cause["time"].as_u64().unwrap() > 450_000_000, "the device's clock is the threads': {gpu:#}");

    let lanes = json(&host, "report timeline");
    assert!(lanes["rows"][0]["gpu-queue"].as_str().unwrap().ends_with("queue 1"), "{lanes}");
    let trace: Value =
        serde_json::from_str(&host.run(&["export", "--format", "trace"]).success().stdout).unwrap();
    let count = |phase: &str, name: &str| {
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["ph"] == phase && event["name"] == name)
            .count()
    };
    assert_eq!([count("X", "heavy"), count("s", "launch"), count("f", "launch")], [11, 31, 31]);
    assert!(count("X", "load_batch") >= 10);

    host.collect(&target, &["gpu-offload", "--", &program, "20000"]).success();
    assert_eq!(host.folded(&["--metric", "gpu-count", "--function", "flood"]).total(), 20_000);
    assert_eq!(host.folded(&["--metric", "gpu-sync-count", "--function", "flood"]).total(), 200);
}

#[test]
fn a_program_without_a_gpu_runs_as_usual() {
    let host = host();
    let outcome = collect(&host, &["--", "sh", "-c", "echo $((6 * 7)); ls / >/dev/null"]);
    assert!(outcome.stdout == "42\n" && outcome.stderr.contains("used no GPU"), "{}", outcome.stderr);
    let pid = std::process::id().to_string();
    host.run(&["collect", "gpu-offload", "--pid", &pid, "-d", "1"]).failure(1, &["cannot attach"]);
}

/// Builds the stand-in as `libcupti.so.RELEASE`, and the program that is linked to it.
fn build_cuda(host: &Host, release: u32) -> [String; 2] {
    let sources = PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/gpu"));
    let name = format!("libcupti.so.{release}");
    let [library, program] = [&*name, "cuda"].map(|file| host.directory().join(file).display().to_string());
    let gcc = |source: &str, flags: &[&str]| {
        let includes =
            cuda_headers(release).into_iter().map(|directory| format!("-I{}", directory.display()));
        output(Command::new("gcc").args(["-O1", "-g"]).args(includes).arg(sources.join(source)).args(flags));
    };
    // NVIDIA's library binds its own calls to itself, and gives its symbols a version.
    gcc(
        "cupti.c",
        &["-shared", "-fPIC", &format!("-Wl,-soname,{name},-Bsymbolic,--default-symver"), "-o", &library],
    );
    gcc("cuda.c", &[&library, "-Wl,-rpath,$ORIGIN", "-o", &program]);
    [library, program]
}

#[test]
fn cuda_work_is_under_its_launch_with_the_headers_of_each_release() {
    for release in CUDA_RELEASES {
        let host = host();
        let [library, program] = build_cuda(&host, release);
        let outcome = collect(&host, &["--env", "CUDA_VISIBLE_DEVICES=4,6", "--", &program]);
        assert!(!outcome.stderr.contains("Warning"), "{}", outcome.stderr);
        let stacks = host.folded(&[]);
        let expected = [
            ("main;forward;gemm<float>", 30_000),
            ("main;replay;first_node", 1000),
            ("main;replay;second_node", 2000),
            ("main;replay;[fill]", 500),
            ("main;transfer;[copy host to device]", 100),
            ("main;transfer;[copy device to host]", 200),
            ("main;transfer;[copy device to device]", 300),
            ("main;transfer;[copy peer to peer]", 400),
        ];
        assert_eq!(
            expected.map(|(frames, _)| stacks.weight(frames)),
            expected.map(|(_, each)| 100 * each),
            "{:#?}",
            stacks.0
        );
        assert_eq!(by(&host, "gpu-queue", "gpu-bytes"), [("GPU 6 stream 7".to_owned(), 100 * 10_064)].into());
        let tasks = [("forward pass", 3_000_000), ("step", 350_000), ("übertragen", 100_000)];
        assert_eq!(by(&host, "task", "gpu-time"), tasks.map(|(task, time)| (task.to_owned(), time)).into());
        assert_eq!(host.folded(&["--metric", "gpu-sync-count"]).total(), 100);

        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/gpu/train.py");
        collect(&host, &["--", DEBIAN_PYTHON, script, &library]);
        let sites = json(&host, "report summary")["gpu"]["launch-sites"].take();
        let site = |rank: usize| {
            (
                sites[rank]["function"].as_str().unwrap(),
                sites[rank]["source-line"].as_u64().unwrap(),
                sites[rank]["time"].as_u64().unwrap(),
            )
        };
        assert_eq!([site(0), site(1)], [("attention", 11, 1_500_000), ("train", 17, 500_000)]);
    }
}

#[test]
fn a_cuda_program_that_cannot_be_traced_runs_unharmed_and_the_summary_says_why() {
    let host = host();
    let [library, program] = build_cuda(&host, 13);
    let says = |arguments: &[&str], phrase: &str| {
        let summary = collect(&host, arguments).stderr.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(summary.contains(phrase), "{summary}");
    };
    says(&["--", &program, "profiler"], "a CUPTI subscriber of its own");
    assert_eq!(by(&host, "gpu-task", "gpu-count")["gemm<float>"], 100);
    says(&["--", &program, "drop"], "dropped 17 records");
    assert_eq!(json(&host, "report hotspots")["metrics"][0]["lower-bound"], true);
    says(&["--env", "STAND_IN_VERSION=140000", "--", &program], "version 140000");

    // The driver alone: the same code, under a name that is not CUPTI's.
    let (driver, mut bytes) = (host.directory().join("libdriver.so"), std::fs::read(&library).unwrap());
    for start in Vec::from_iter((0..bytes.len()).filter(|start| bytes[*start..].starts_with(b"libcupti.so")))
    {
        bytes[start] = b'L';
    }
    std::fs::write(&driver, bytes).unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/gpu/train.py");
    says(
        &["--env", "CUDA_HOME=/nowhere", "--", DEBIAN_PYTHON, script, driver.to_str().unwrap()],
        "no CUPTI was found",
    );
}
