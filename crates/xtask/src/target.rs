//! Keeps a test target up for a person to use.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use farprof_testkit::{Machine, SshTarget};

#[derive(clap::Args)]
pub struct Options {
    /// Files to copy to the target
    files: Vec<PathBuf>,
    /// Log in as root, not as an ordinary user
    #[arg(long)]
    root: bool,
    /// The login shell
    #[arg(long, default_value = "/bin/bash")]
    shell: String,
    /// The link's rate
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    mbit_per_second: u32,
    /// The link's round trip
    #[arg(long, default_value_t = 0)]
    round_trip_ms: u64,
    /// Boot the emulated aarch64 machine instead of an ssh server
    #[arg(long, conflicts_with_all = ["shell", "mbit_per_second", "round_trip_ms"])]
    aarch64: bool,
}

pub fn serve(options: Options) -> Result<()> {
    crate::become_root()?;
    let mut files = Vec::new();
    for path in &options.files {
        let contents = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        files.push((path.file_name().unwrap_or_default().to_string_lossy(), contents));
    }
    if options.aarch64 {
        let machine = Machine::boot();
        files.iter().for_each(|(name, contents)| machine.write(&format!("/opt/{name}"), contents));
        let target = if options.root { machine.root_target() } else { machine.user_target() };
        println!("farprof collect -t \"{}\" -- /opt/PROGRAM", target.replace('$', r"\$"));
        return wait_for_enter();
    }
    let builder = SshTarget::builder().shell(&options.shell);
    let target = if options.root { builder.root() } else { builder }.start();
    target
        .link()
        .shape(u64::from(options.mbit_per_second) * 1_000_000, Duration::from_millis(options.round_trip_ms));
    for (name, contents) in &files {
        target.write(name, contents);
    }
    println!("export FARPROF_SSH='{}'", target.ssh_command());
    println!("farprof collect -t {} -- ./PROGRAM", SshTarget::HOST);
    wait_for_enter()
}

fn wait_for_enter() -> Result<()> {
    eprintln!("Use those lines in another shell, as root. Press Enter here to end the target.");
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}
