//! The `threading` analysis: CPU time, and every wait with its stack and its cause.

mod audit;
mod budget;
mod busy;
mod cause;
mod descriptors;
mod kernel_side;
mod look;
mod polled;
mod pool;
mod rows;
mod sighting;
mod states;
mod switches;
mod thinning;
mod variables;

use anyhow::{Result, bail};
use farprof_wire::Method;
use farprof_wire::collector::{Plan, Subject};
use farprof_wire::threading::WAIT_TIME;

use self::polled::Polling;
use self::switches::{Switches, switch_attr};
use super::feed::Abilities;
use super::recording::Recording;
use super::{Sampler, start_cpu_sampler};

/// `cpu` is how CPU time is sampled, and `waits` how waits are found.
fn method(cpu: Method, waits: &str) -> Method {
    let description = format!("{}; waits {waits}", cpu.description);
    Method { description, default_metric: WAIT_TIME.to_owned(), ..cpu }
}

pub fn start(plan: &Plan, subject: &Subject, recording: &mut Recording) -> Result<Box<dyn Sampler>> {
    if !plan.cpus.is_empty() {
        bail!(
            "threading follows each thread across all CPUs, so it cannot keep to some\n\
             Leave out --cpu, and give reports --filter cpu=N."
        );
    }
    if let Ok(abilities) = Abilities::probe()
        && let Some(attr) = switch_attr(&abilities)
    {
        return Ok(Box::new(Switches::start(abilities, attr, plan, subject, recording)?));
    }
    Ok(Box::new(Polling::start(start_cpu_sampler(plan, subject, recording)?, plan.start_paused, recording)?))
}
