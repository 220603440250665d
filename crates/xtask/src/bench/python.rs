//! Python sampling beside py-spy: the CPU that each takes, and its shares against the script's own clock.

use std::fs;
use std::process::Command;

use anyhow::Result;
use farprof_testkit::{Folded, Program, output, pypi_package};

use super::{Bench, print_table};
use crate::workspace;

pub const PY_SPY: &str = "py-spy==0.4.4";
const STEPS: [&str; 3] = ["parse", "compare", "compress"];

/// Both run locally, and each figure counts all of the tool's processes.
pub fn run(bench: &Bench) -> Result<()> {
    let (host, peer) = (bench.host(), pypi_package(PY_SPY));
    let workloads = workspace().join("crates/xtask/workloads");
    let account = Program::new(workloads.join("account.c")).build_in(host.directory());
    let numbers = |file: &str| -> Vec<f64> {
        let text = fs::read_to_string(host.directory().join(file)).expect("the run's figures");
        text.split_whitespace().map(|number| number.parse().expect("a number")).collect()
    };
    let measure = |tool: &Command, stacks: &dyn Fn() -> Folded| {
        let mut run = Command::new(&account);
        run.arg("all").arg(tool.get_program()).args(tool.get_args()).current_dir(host.directory());
        output(run.args(["--", "/usr/bin/python3"]).arg(workloads.join("library.py")));
        let (stacks, truth) = (stacks(), numbers("truth"));
        let found = STEPS.map(|step| stacks.weight(&format!("<module>;{step}")) as f64);
        let error = found.iter().zip(&truth[1..]).map(|(own, seconds)| {
            (own / found.iter().sum::<f64>() - seconds / truth[1..].iter().sum::<f64>()).abs()
        });
        let samples = stacks.total() as f64;
        [
            samples,
            (numbers("all")[0] - truth[0]) / samples,
            error.fold(0.0, f64::max),
            stacks.share("[unknown Python]"),
        ]
    };
    let mut py_spy = Command::new(peer.join("bin/py-spy"));
    py_spy.args("record --native --rate 999 --format raw --output stacks".split(' '));
    let peer_stacks = || {
        let mut stacks =
            Folded::parse(&fs::read_to_string(host.directory().join("stacks")).expect("py-spy's stacks"));
        for (stack, _) in &mut stacks.0 {
            // Each frame is `name (file:line)`.
            *stack =
                stack.split(';').filter_map(|frame| frame.split(' ').next()).collect::<Vec<_>>().join(";");
        }
        stacks
    };
    let own =
        bench.medians(|| measure(&host.command(&["collect"]), &|| host.folded(&["--metric", "samples"])));
    let theirs = bench.medians(|| measure(&py_spy, &peer_stacks));
    let row = |(name, [samples, cpu, error, unknown]): (&str, [f64; 4])| {
        let percent = |share: f64| format!("{:.1}%", share * 100.0);
        [
            name.to_owned(),
            format!("{samples}"),
            format!("{:.0} µs", cpu * 1e6),
            percent(error),
            percent(unknown),
        ]
    };
    print_table(
        ["", "Samples", "CPU a sample", "Largest error in a share", "Stacks with an unknown frame"],
        &[("farprof", own), ("py-spy --native", theirs)].map(row),
    );
    Ok(())
}
