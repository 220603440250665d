//! What `collect` does when its one target has an architecture with no agent.

use std::process::ExitCode;
use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Result, bail};
use farprof_remote::Target;
use farprof_wire::Run;
use farprof_wire::collector::Plan;
use farprof_wire::session::Control;

use super::Options;
use super::session::Event;
use crate::control::Reply;
use crate::import::remote_perf;

/// `refusal` says that there is no agent.
pub fn run(
    options: &Options,
    plan: &Plan,
    source: (&Target, Run),
    refusal: &str,
    inbox: Receiver<Event>,
    stoppers: &mut Vec<Sender<Reply>>,
) -> Result<ExitCode> {
    if let Some(what) = remote_perf::needs_agent(options) {
        bail!("{refusal}\nThe target's own perf can stand in for plain hotspots, but not for {what}.");
    }
    let wants_stop = move |wait| match inbox.recv_timeout(wait) {
        Ok(Event::Interrupt) => true,
        #[cfg(unix)]
        Ok(Event::Terminate) => true,
        Ok(Event::Control(Control::Stop, reply)) => {
            stoppers.push(reply);
            true
        }
        Ok(Event::Control(_, reply)) => {
            let _ = reply.send(Err("a target with no agent takes no control but `stop`".to_owned()));
            false
        }
        Ok(Event::Member(..)) | Err(_) => false,
    };
    let sends_stacks = plan.knobs.stack_memory;
    let Some((path, end)) = remote_perf::collect(options, source, sends_stacks, wants_stop)? else {
        bail!("{refusal}\nWith perf installed there, farprof would drive that instead.");
    };
    super::complete(&path, options);
    super::present(&path, options, None);
    let status = super::status_of(Some(end?));
    Ok(if options.launch.return_app_exitcode { status.into() } else { ExitCode::SUCCESS })
}
