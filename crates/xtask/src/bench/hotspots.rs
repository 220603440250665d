//! What a remote hotspots profile costs, beside perf and samply on the target with their stacks sent back.
//!
//! A tool's CPU time is that of the whole ssh session, less the program's own. Link bytes are all
//! that crossed in either direction, ssh's own included.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use farprof_testkit::{Host, Program, SshTarget, output, wait_until};
use serde_json::Value;

use super::long_run::agent_memory;
use super::{Bench, print_table};
use crate::workspace;

const PASSES: usize = 10;
/// The variable that has samply's path. Its release needs a PMU, so it has to be built from its repository.
const SAMPLY: &str = "FARPROF_SAMPLY";
/// The login's noise comes before it.
const MARK: &str = "the profile follows";
/// perf cannot always name or reach the very first frame, so the one that it calls counts too.
const ROOT_FRAMES: [&str; 6] =
    ["_start", "libc_start_main", "start_thread", "clone", "clone3", "_dl_start_user"];

/// The order of the figures of one run.
const SAMPLES: usize = 0;
const WHOLE: usize = 1;
const RECORDING_CPU: usize = 2;
pub const ALL_CPU: usize = 3;
pub const BYTES: usize = 4;
pub const LATENCY: usize = 5;
pub const PROGRAM_CPU: usize = 6;
const MEMORY: usize = 7;
pub type Figures = [f64; 8];

pub struct Stage {
    pub host: Host,
    pub target: SshTarget,
}

pub fn rustc(bench: &Bench) -> Result<()> {
    let stage = Stage::new(bench);
    let compiler = format!("{}/bin/rustc", output(Command::new("rustc").args(["--print", "sysroot"])).trim());
    stage.target.write("generics.rs", include_str!("../../workloads/generics.rs"));
    let pass = format!("{compiler} -O --edition 2021 generics.rs\n");
    let (samply, many) = (std::env::var(SAMPLY).ok(), pass.repeat(PASSES));
    let peer =
        |job: &str| samply.as_ref().map_or_else(|| stage.perf(job), |samply| stage.samply(samply, job));
    let name = if samply.is_some() { "samply" } else { "perf" };
    let first = stage.farprof(&pass);
    let (one_by_peer, one) = in_turns(bench, || peer(&pass), || stage.farprof(&pass));
    let (many_by_peer, many) = (peer(&many), stage.farprof(&many));
    let mut runs = vec![
        (format!("{name}, one pass"), one_by_peer, one_by_peer),
        ("farprof, first run".to_owned(), first, one_by_peer),
        ("farprof, one pass".to_owned(), one, one_by_peer),
        (format!("{name}, ten passes"), many_by_peer, many_by_peer),
        ("farprof, ten passes".to_owned(), many, many_by_peer),
    ];
    runs.extend(samply.is_some().then(|| ("perf, one pass".to_owned(), stage.perf(&pass), one_by_peer)));
    print(&runs);
    Ok(())
}

/// Takes turns, so that a change in the machine's speed reaches both.
fn in_turns(bench: &Bench, one: impl Fn() -> Figures, other: impl Fn() -> Figures) -> (Figures, Figures) {
    let medians: [f64; 16] = bench.medians(|| [one(), other()].concat().try_into().unwrap());
    let halves = medians.as_chunks().0;
    (halves[0], halves[1])
}

/// Each run has its name, its figures, and those of its yardstick.
pub fn print(runs: &[(String, Figures, Figures)]) {
    let row = |(name, run, yardstick): &(String, Figures, Figures)| {
        let against = |figure: usize, base: usize| format!("({:.2}x)", run[figure] / yardstick[base]);
        [
            name.to_string(),
            format!("{:.0}", run[SAMPLES]),
            format!("{:.1}%", run[WHOLE] * 100.0),
            match run[RECORDING_CPU] {
                0.0 => {
                    let base = if yardstick[RECORDING_CPU] > 0.0 { RECORDING_CPU } else { ALL_CPU };
                    format!("{:.1} µs {}", run[ALL_CPU] * 1e6, against(ALL_CPU, base))
                }
                recording => {
                    format!("{:.1} µs recording, {:.0} µs in all", recording * 1e6, run[ALL_CPU] * 1e6)
                }
            },
            format!("{:.1} {}", run[BYTES], against(BYTES, BYTES)),
            format!("{:.2} s {}", run[LATENCY], against(LATENCY, LATENCY)),
            format!("{:.2} s", run[PROGRAM_CPU]),
            if run[MEMORY] > 0.0 { format!("{:.1} MB", run[MEMORY] / 1e6) } else { String::new() },
        ]
    };
    print_table(
        [
            "",
            "Samples",
            "Whole stacks",
            "CPU a sample",
            "Link bytes a sample",
            "End to answer",
            "Program's CPU",
            "Collector's memory",
        ],
        &runs.iter().map(row).collect::<Vec<_>>(),
    );
}

impl Stage {
    pub fn new(bench: &Bench) -> Self {
        let config = r#"ForceCommand ./account session.account sh -c "$SSH_ORIGINAL_COMMAND""#;
        let target = bench.target(SshTarget::builder().root().sshd_config(config));
        Program::new(workspace().join("crates/xtask/workloads/account.c")).build_on(&target);
        let stage = Self { host: bench.host(), target };
        stage.host.collect(&stage.target, &["--", "true"]).success();
        stage.account("session");
        stage
    }

    /// The figures of perf, and of farprof.
    pub fn both(&self, bench: &Bench, job: &str) -> (Figures, Figures) {
        in_turns(bench, || self.perf(job), || self.farprof(job))
    }

    /// The CPU seconds and end time that `account` wrote.
    fn account(&self, name: &str) -> (f64, f64) {
        let (path, mut text) = (self.target.path(&format!("{name}.account")), String::new());
        wait_until("the session has ended", || {
            text = fs::read_to_string(&path).unwrap_or_default();
            text.ends_with('\n')
        });
        fs::remove_file(path).unwrap();
        let (cpu, end) = text.trim().split_once(' ').unwrap();
        (cpu.parse().unwrap(), end.parse().unwrap())
    }

    /// Runs a command that profiles `job`, and gives its totals. Its output goes to the file `stdout`.
    fn measure(&self, job: &str, mut tool: Command) -> Figures {
        self.target.write("job", format!("set -e\n{job}"));
        let crossed = || self.target.link().downloaded() + self.target.link().uploaded();
        let before = crossed();
        let stdout = fs::File::create(self.host.directory().join("stdout")).unwrap();
        let mut child = tool.stdin(Stdio::null()).stdout(stdout).stderr(Stdio::null()).spawn().unwrap();
        let mut figures = Figures::default();
        let done =
            std::thread::spawn(move || (child.wait().unwrap(), SystemTime::UNIX_EPOCH.elapsed().unwrap()));
        while !done.is_finished() {
            figures[MEMORY] = figures[MEMORY].max(agent_memory(&self.target, "collect").unwrap_or(0.0));
            std::thread::sleep(Duration::from_millis(250));
        }
        let (status, answered) = done.join().unwrap();
        assert!(status.success(), "{tool:?} ended with {status}");
        let ((program_cpu, ended), (session_cpu, _)) = (self.account("program"), self.account("session"));
        figures[ALL_CPU] = session_cpu - program_cpu;
        figures[BYTES] = (crossed() - before) as f64;
        figures[LATENCY] = answered.as_secs_f64() - ended;
        figures[PROGRAM_CPU] = program_cpu;
        figures
    }

    /// The totals of one analysis of `job`.
    pub fn collect(&self, analysis: &str, job: &str) -> Figures {
        let arguments = [analysis, "--", "./account", "program.account", "sh", "job"];
        self.measure(job, self.host.collect_command(&self.target, &arguments))
    }

    fn farprof(&self, job: &str) -> Figures {
        let figures = self.collect("hotspots", job);
        let samples = self.host.folded(&["--metric", "samples"]);
        per_sample(figures, samples.total() as usize, 1.0 - samples.share("[cut stack]"))
    }

    /// The CPU time of `job` by itself.
    pub fn plain(&self, job: &str) -> f64 {
        self.measure(job, self.ssh("./account program.account sh job"))[PROGRAM_CPU]
    }

    fn ssh(&self, script: &str) -> Command {
        let mut ssh = Command::new("sh");
        ssh.args(["-c", &format!("exec {} {} '{script}'", self.target.ssh_command(), SshTarget::HOST)]);
        ssh
    }

    fn perf(&self, job: &str) -> Figures {
        let record = "perf record -N --no-bpf-event -F 999 --call-graph dwarf -o perf.data -- ./account program.account sh job";
        let script = format!(
            "./account record.account {record} && echo {MARK} && perf script -i perf.data --no-inline | gzip"
        );
        let _ = fs::remove_file(self.target.path("perf.data"));
        let mut figures = self.measure(job, self.ssh(&script));
        figures[RECORDING_CPU] = self.account("record").0 - figures[PROGRAM_CPU];

        let text = self.sent_profile();
        let is_root = |line: &str| is_root(line.split_whitespace().nth(1).unwrap_or_default());
        let samples = text.split("\n\n").filter(|sample| !sample.trim().is_empty());
        let whole = samples.clone().filter(|sample| sample.lines().rev().take(3).any(is_root)).count();
        let count = samples.count();
        per_sample(figures, count, whole as f64 / count as f64)
    }

    fn samply(&self, samply: &str, job: &str) -> Figures {
        let record = "record --rate 999 --save-only --presymbolicate -o samply.json.gz -- ./account program.account sh job";
        let figures =
            self.measure(job, self.ssh(&format!("{samply} {record} && echo {MARK} && cat samply.json.gz")));
        let profile: Value = serde_json::from_str(&self.sent_profile()).unwrap();
        let index = |value: &Value| value.as_u64().unwrap() as usize;
        let cell = |table: &str, column: &str, row: usize| index(&profile["shared"][table][column][row]);
        let name = |stack: usize| {
            let function = cell("frameTable", "func", cell("stackTable", "frame", stack));
            profile["shared"]["stringArray"][cell("funcTable", "name", function)].as_str().unwrap()
        };
        let caller = |stack: &usize| {
            Some(stack - cell("stackTable", "prefixOffset", *stack)).filter(|caller| caller != stack)
        };
        let is_whole = |stack: &&Value| {
            let stacks =
                Vec::from_iter(std::iter::successors(stack.as_u64().map(|stack| stack as usize), caller));
            stacks.into_iter().rev().take(3).any(|stack| is_root(name(stack)))
        };
        // It also makes up samples for the time that a thread is off its CPU.
        let on_cpu = profile["threads"].as_array().unwrap().iter().flat_map(|thread| {
            let [stacks, cpu] =
                ["stack", "threadCPUDelta"].map(|column| thread["samples"][column].as_array().unwrap());
            stacks.iter().zip(cpu).filter(|(_, cpu)| cpu.as_f64() > Some(0.0)).map(|(stack, _)| stack)
        });
        let count = on_cpu.clone().count();
        per_sample(figures, count, on_cpu.filter(is_whole).count() as f64 / count as f64)
    }

    fn sent_profile(&self) -> String {
        let unpack = format!("sed '0,/{MARK}$/d' stdout | gzip -d");
        output(Command::new("sh").args(["-c", &unpack]).env("LC_ALL", "C").current_dir(self.host.directory()))
    }
}

fn is_root(symbol: &str) -> bool {
    let symbol = symbol.split(['+', '@']).next().unwrap_or_default();
    let symbol = symbol.trim_start_matches("__GI_").trim_start_matches("___").trim_start_matches("__");
    ROOT_FRAMES.contains(&symbol.trim_end_matches("_impl"))
}

fn per_sample(mut figures: Figures, samples: usize, whole: f64) -> Figures {
    for total in [RECORDING_CPU, ALL_CPU, BYTES] {
        figures[total] /= samples as f64;
    }
    (figures[SAMPLES], figures[WHOLE]) = (samples as f64, whole);
    figures
}
