//! What it costs to get a program started: the first run's upload, and round trips after that.
//!
//! Round trips are counted by lengthening each one and seeing how much later the program's first
//! output comes. Plain ssh gives the login's share: it needs two more, to open a channel and to run
//! a command.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::Result;
use farprof_testkit::SshTarget;

use super::{BITS_PER_SECOND, Bench, ROUND_TRIP, print_table, seconds};

const STRETCH: u32 = 3;
const SSH_ROUND_TRIPS: f64 = 2.0;

pub fn run(bench: &Bench) -> Result<()> {
    let (host, target) = (bench.host(), bench.target(SshTarget::builder()));
    let farprof = || host.collect_command(&target, &["--", "echo", "started"]);
    let ssh = || {
        let mut ssh = Command::new("sh");
        ssh.args(["-c", &format!("exec {} {} echo started", target.ssh_command(), SshTarget::HOST)]);
        ssh
    };
    let upload_and_start = |command: Command| {
        let before = target.link().uploaded();
        let start = seconds_to_start(command);
        [(target.link().uploaded() - before) as f64, start]
    };

    let first = bench.medians(|| {
        target.run("rm -rf .cache");
        upload_and_start(farprof())
    });
    let cached = bench.medians(|| upload_and_start(farprof()));
    let plain = bench.medians(|| upload_and_start(ssh()));
    target.link().shape(BITS_PER_SECOND, ROUND_TRIP * STRETCH);
    let [slow_cached, slow_plain] = bench.medians(|| [farprof(), ssh()].map(seconds_to_start));
    let extra =
        ((slow_cached - cached[1]) - (slow_plain - plain[1])) / (ROUND_TRIP * (STRETCH - 1)).as_secs_f64();

    let row = |name: &str, [uploaded, start]: [f64; 2], round_trips: String| {
        [name.into(), format!("{:.0} kB", uploaded / 1e3), format!("{start:.2} s"), round_trips]
    };
    print_table(
        ["", "Uploaded", "Until the program's first output", "Round trips after login"],
        &[
            row("farprof, first run", first, String::new()),
            row("farprof, agent cached", cached, format!("{:.1}", SSH_ROUND_TRIPS + extra)),
            row("ssh alone", plain, format!("{SSH_ROUND_TRIPS:.1}")),
        ],
    );
    Ok(())
}

fn seconds_to_start(mut command: Command) -> f64 {
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).split(b'\n').map_while(Result::ok);
    let start = seconds(|| lines.find(|line| line.ends_with(b"started")).expect("the program's output"));
    lines.for_each(drop);
    assert!(child.wait().unwrap().success(), "{command:?} failed");
    start
}
