//! The program that farprof runs on the target. Its first argument picks which of the agent's
//! processes it is.

mod doctor;
mod install;
mod orphans;
mod supervisor;
mod symbolizer;

use std::fs::File;
use std::os::fd::AsFd;
use std::process::ExitCode;

fn run(role: Option<&str>) -> anyhow::Result<()> {
    match role {
        Some("verify" | "install") => install::run(&std::env::args().skip(1).collect::<Vec<_>>())?,
        Some("--version") => println!("farprof-agent {}", env!("CARGO_PKG_VERSION")),
        Some("supervise") => supervisor::supervise()?,
        Some("launch") => supervisor::launch()?,
        Some("freeze") => supervisor::freeze()?,
        Some("collect") => {
            supervisor::announce_collector();
            // Unbuffered, so that `poll` sees every message.
            let control = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
            let replies = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
            farprof_collector::serve(control, replies, orphans::end_group)?;
        }
        Some("exercise") => doctor::exercise(std::env::args().nth(2).unwrap_or_default().parse()?),
        Some("name") => symbolizer::run()?,
        _ => anyhow::bail!("farprof starts this program itself\nRun `farprof collect` on the host."),
    }
    Ok(())
}

fn main() -> ExitCode {
    // glibc reserves 64 MB for each thread's arena, which would soon use up a `ulimit -v`.
    #[cfg(target_env = "gnu")]
    if rustix::process::getrlimit(rustix::process::Resource::As).current.is_some() {
        // SAFETY: no other thread has started.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
    let role = std::env::args_os().nth(1);
    match run(role.as_ref().and_then(|role| role.to_str())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("farprof-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}
