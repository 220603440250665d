//! Turns an event's name, as the user typed it, into what to open on this target.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farprof_sys::perf::{Attr, Event, Watch, abi};
use farprof_sys::tracefs;

use super::generic;
use super::pmu::{PMU_SHIFT, Pmu, Pmus, number};
use super::{PerfCapabilities, PerfEvent, counting_attr};

pub const NO_PMU: &str = "the target has no hardware counters (no PMU), as in most virtual machines";
pub const BASIC_HARDWARE: [&str; 6] =
    ["cycles", "instructions", "cache-references", "cache-misses", "branches", "branch-misses"];

/// An event, with its modifiers applied.
pub struct Chosen {
    /// One for each kind of core that has it.
    pub parts: Vec<PerfEvent>,
    pub period: Option<u64>,
}

pub struct Catalog {
    pub pmus: Pmus,
    pub capabilities: PerfCapabilities,
    /// Asked only when needed, since it may have to mount tracefs.
    pub(super) tracepoints: fn() -> Option<&'static Path>,
}

impl Catalog {
    pub fn of_this_machine(capabilities: PerfCapabilities) -> Self {
        Self { pmus: Pmus::of_this_machine(), capabilities, tracepoints: tracefs::events_directory }
    }

    /// Reads `NAME[:MODIFIERS]`, `NAME/TERMS/[MODIFIERS]` or `PMU/TERMS/[MODIFIERS]`.
    pub fn choose(&self, typed: &str) -> Result<Chosen> {
        let is_modifiers = |text: &str| text.chars().all(|letter| "ukp".contains(letter));
        let (name, terms, modifiers) = match typed.split('/').collect::<Vec<_>>()[..] {
            [name, terms, modifiers] => (name, terms, modifiers.trim_start_matches(':')),
            [_] => match typed.rsplit_once(':').filter(|(_, modifiers)| is_modifiers(modifiers)) {
                Some((name, modifiers)) => (name, "", modifiers),
                None => (typed, "", ""),
            },
            _ => bail!("its terms must stand between two slashes\nWrite it as cpu/event=0x3c,umask=0/."),
        };
        ensure!(
            is_modifiers(modifiers),
            "`{modifiers}` are not modifiers\nUse u (user), k (kernel) or p (precise)."
        );
        let terms = terms.split(',').map(str::trim).filter(|term| !term.is_empty());
        let (periods, terms): (Vec<_>, Vec<_>) = terms.partition(|term| term.starts_with("period="));
        let explain = |error| anyhow!("{error}\nWrite it as PMU/TERM=VALUE,.../ or NAME/period=N/.");
        let period =
            periods.last().map(|term| number(&term["period=".len()..])).transpose().map_err(explain)?;
        ensure!(
            period.is_none_or(|period| (1..1 << 62).contains(&period)),
            "that is no period\nGive one from 1 up."
        );

        let mut parts = match self.pmus.named(name) {
            Some(pmu) if !terms.is_empty() => vec![part_of(pmu, &terms)?],
            _ if terms.is_empty() => self.find(name)?,
            _ => {
                let names: Vec<_> = self.pmus.all().iter().map(|pmu| pmu.name.as_str()).collect();
                bail!("the target has no PMU `{name}`\nIt has: {}.", names.join(", "))
            }
        };
        let (user, kernel) = (modifiers.contains('u'), modifiers.contains('k'));
        ensure!(!kernel || self.capabilities.kernel, "this user may not sample the kernel\nAdd --sudo.");
        for part in &mut parts {
            part.attr.set_exclude_kernel((user && !kernel).into());
            part.attr.set_exclude_user((kernel && !user).into());
            part.attr.set_precise_ip(modifiers.matches('p').count().min(3) as u64);
        }
        Ok(Chosen { parts, period })
    }

    fn find(&self, name: &str) -> Result<Vec<PerfEvent>> {
        let raw = name.strip_prefix('r').map(|code| code.trim_start_matches("0x"));
        let raw = raw.and_then(|code| u64::from_str_radix(code, 16).ok());
        if let Some((kind, config)) = generic::find(name).or(raw.map(|code| (abi::PERF_TYPE_RAW, code))) {
            return Ok(self.pmus.on_each_kind_of_core(kind, config));
        }
        if name.contains(':') {
            let events = (self.tracepoints)().context("this user may not read tracepoints\nAdd --sudo.")?;
            ensure!(self.capabilities.kernel, "this user may not sample tracepoints\nAdd --sudo.");
            let id = tracefs::event_id(events, name).ok_or_else(|| self.unknown(name))?;
            return Ok(vec![PerfEvent::new(counting_attr(abi::PERF_TYPE_TRACEPOINT, id))]);
        }
        let owners = self.pmus.all().iter().filter(|pmu| pmu.has(name));
        let parts: Vec<_> = owners.map(|pmu| part_of(pmu, &[name])).collect::<Result<_>>()?;
        if parts.is_empty() { Err(self.unknown(name)) } else { Ok(parts) }
    }

    /// Whether the kernel takes the event.
    pub fn try_open(&self, part: &PerfEvent) -> io::Result<()> {
        let mut attr = part.attr;
        self.capabilities.limit(&mut attr);
        attr.set_disabled(1);
        Event::open(&attr, Watch::ThisThread, part.cpus.as_ref().and_then(|cpus| cpus.first().copied()))
            .map(drop)
    }

    /// As [`Self::try_open`], and changes the event to an older form if the kernel takes only that.
    /// It must then be opened on each of its CPUs.
    pub fn fit(&self, part: &mut PerfEvent) -> io::Result<()> {
        self.try_open(part).or_else(|error| {
            part.attr = without_pmu(part.attr).ok_or(error)?;
            self.try_open(part)
        })
    }

    /// Why the kernel refused an event.
    pub fn cause(&self, error: &io::Error) -> String {
        match error.raw_os_error() {
            Some(libc::EACCES | libc::EPERM) => "this user may not open it: add --sudo".to_owned(),
            Some(libc::ENOENT) if self.pmus.cores().is_empty() => NO_PMU.to_owned(),
            Some(libc::ENOENT) => "the target's processor has no such counter".to_owned(),
            Some(libc::EINVAL | libc::EOPNOTSUPP) => "the target does not offer it in this form".to_owned(),
            _ => format!("the target's kernel refuses it: {error}"),
        }
    }

    /// The generic events that open here, and those in sysfs that belong to cores.
    pub fn names(&self) -> Vec<String> {
        let opens = |kind, config| {
            self.pmus.on_each_kind_of_core(kind, config).iter_mut().any(|part| self.fit(part).is_ok())
        };
        let generic = generic::all().filter(|(_, kind, config)| opens(*kind, *config)).map(|known| known.0);
        generic.chain(self.pmus.cores().into_iter().flat_map(Pmu::aliases)).collect()
    }

    fn unknown(&self, name: &str) -> anyhow::Error {
        let mut known = self.names();
        let examples = known.iter().take(14).cloned().collect::<Vec<_>>().join(", ");
        known.extend((self.tracepoints)().into_iter().flat_map(tracefs::event_names));
        let hint = farprof_demangle::did_you_mean(name, known.iter().map(String::as_str));
        anyhow!(
            "the target has no such event\n{}",
            hint.unwrap_or(format!("Among its events are {examples}."))
        )
    }
}

fn part_of(pmu: &Pmu, terms: &[&str]) -> Result<PerfEvent> {
    ensure!(
        pmu.packages.is_none(),
        "{} counts whole packages, so its events have no stacks\n\
         Choose an event of the cores. `farprof collect performance-snapshot` gives energy.",
        pmu.name
    );
    let attr = (pmu.encode(terms))
        .map_err(|error| anyhow!("{error}\nSee /sys/bus/event_source/devices/{} on the target.", pmu.name))?;
    Ok(PerfEvent { cpus: pmu.cpus.clone(), ..PerfEvent::new(attr) })
}

/// The same generic event with no kind of core named. Arm kernels before 6.6 know only this form,
/// and pick the PMU by the event's CPU.
fn without_pmu(attr: Attr) -> Option<Attr> {
    let is_generic = matches!(attr.type_, abi::PERF_TYPE_HARDWARE | abi::PERF_TYPE_HW_CACHE);
    (is_generic && attr.config >> PMU_SHIFT != 0)
        .then_some(Attr { config: attr.config as u32 as u64, ..attr })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::perf::trees::{self, catalog};

    /// The `type`, `config` and CPUs of each part.
    fn parts(catalog: &Catalog, typed: &str) -> Vec<(u32, u64, Option<Vec<u32>>)> {
        let parts = catalog.choose(typed).unwrap().parts.into_iter();
        parts.map(|part| (part.attr.type_, part.attr.config, part.cpus)).collect()
    }

    fn refusal(catalog: &Catalog, typed: &str) -> String {
        catalog.choose(typed).err().expect("it is refused").to_string()
    }

    #[test]
    fn generic_raw_and_sysfs_names_give_their_codes() {
        let tree = trees::skylake();
        let catalog = catalog(&tree);
        for (typed, kind, config) in [
            ("Instructions", 0, 1),
            ("major-faults", 1, 6),
            ("dTLB-store-misses", 3, 0x1_0103),
            ("r01c4", 4, 0x1c4),
            ("TOPDOWN-SLOTS-RETIRED", 4, 0x2c2),
            ("cpu/event=0xa3,umask=0x14,cmask=20,inv/", 4, 0x1480_14a3),
            ("cpu/umask=3,topdown-slots-retired/", 4, 0x3c2),
        ] {
            assert_eq!(parts(&catalog, typed), [(kind, config, None)], "{typed}");
        }
        let chosen = catalog.choose("cpu/mem-loads,ldlat=30,period=97/upp").unwrap();
        let attr = chosen.parts[0].attr;
        assert_eq!(
            (attr.config, attr.config1, attr.exclude_kernel(), attr.exclude_user()),
            (0x1cd, 30, 1, 0)
        );
        assert_eq!((chosen.period, attr.precise_ip()), (Some(97), 2));
        assert_eq!(catalog.choose("cycles").unwrap().parts[0].attr.precise_ip(), 0);
    }

    #[test]
    fn a_field_may_lie_in_two_ranges() {
        let tree = trees::tree(&[("cpu/type", "4"), ("cpu/format/event", "config:0-7,32-35")]);
        assert_eq!(parts(&catalog(&tree), "cpu/event=0x18e/"), [(4, 0x1_0000_008e, None)]);
    }

    #[test]
    fn hybrid_machines_get_an_event_for_each_kind_of_core() {
        let tree = trees::alder_lake();
        let (catalog, small, big) = (catalog(&tree), Some(vec![4, 5]), Some(vec![0, 1, 2, 3]));
        assert_eq!(
            parts(&catalog, "instructions"),
            [(0, 10 << 32 | 1, small.clone()), (0, 4 << 32 | 1, big.clone())]
        );
        assert_eq!(parts(&catalog, "rc0"), [(10, 0xc0, small.clone()), (4, 0xc0, big.clone())]);
        assert_eq!(parts(&catalog, "topdown-retiring"), [(10, 0xc2, small), (4, 0x8000, big.clone())]);
        assert_eq!(parts(&catalog, "slots"), [(4, 0x400, big)]);
        assert_eq!(parts(&catalog, "page-faults"), [(1, 2, None)]);
    }

    #[test]
    fn each_refusal_names_its_cause() {
        let tree = trees::skylake();
        let catalog = catalog(&tree);
        for (typed, cause) in [
            ("topdown-slot-retired", "Did you mean `topdown-slots-retired`"),
            ("cpu/event=0x100/", "does not fit in the 8 bits"),
            ("cpu/evnt=1/", "its terms: any, cmask"),
            ("cpu/needs-mask/", "needs a value for `umask`"),
            ("cpu/event=1", "between two slashes"),
            ("gpu/event=1/", "It has: cpu, power"),
            ("cycles/period=0/", "no period"),
            ("energy-pkg", "whole packages"),
            ("sched:sched_switch", "--sudo"),
        ] {
            assert!(refusal(&catalog, typed).contains(cause), "{typed}: {}", refusal(&catalog, typed));
        }
    }

    #[test]
    fn any_terms_give_an_event_or_a_next_step() {
        let tree = trees::skylake();
        let catalog = catalog(&tree);
        let config =
            ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() };
        proptest!(config, |(typed in "(cpu|cycles|é)?/((event|period|config1|inv|\\.\\.)(=(0x)?[0-9f?]{0,18})?,?){0,3}/?[:ukpx]{0,5}")| {
            match catalog.choose(&typed) {
                Ok(chosen) => prop_assert_eq!(chosen.parts.len(), 1),
                Err(error) => prop_assert!(error.to_string().contains('\n'), "{}", error),
            }
        });
    }
}
