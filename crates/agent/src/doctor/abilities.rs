//! Tries each thing that an analysis may need, and says what stands in its way.

use std::io;
use std::path::Path;

use farprof_sys::perf::{Attr, Event, Watch, abi};
use farprof_sys::procfs::{entries, parse_cpu_list, read_text};
use farprof_sys::tracefs;
use farprof_wire::doctor::{Ability, Cause, Obstacle, Rights};

use farprof_collector::PerfCapabilities;
use farprof_collector::obstacles::{self, by_setting, holds, obstacle};

const PMUS: &str = "/sys/bus/event_source/devices";
const HARDWARE_EVENTS: [&str; 6] =
    ["cycles", "instructions", "cache-references", "cache-misses", "branches", "branch-misses"];

/// A detail, if it works.
type Attempt = Result<Option<String>, Obstacle>;

pub fn try_all(rights: &Rights, hypervisor: Option<&str>) -> Vec<Ability> {
    let attempts: [(&str, Attempt); 10] = [
        ("perf events", PerfCapabilities::probe().map(|_| None).map_err(|refused| refused.0)),
        ("kernel stacks", timer(true, 1)),
        ("kernel names", kernel_names(rights)),
        ("whole system", whole_system(rights)),
        ("hardware counters", counters(hypervisor)),
        ("energy", energy(hypervisor)),
        ("tracepoints", tracepoints(rights)),
        ("uprobes", uprobes(rights)),
        ("ptrace of launched programs", obstacles::to_ptrace(true).map_or(Ok(None), Err)),
        ("ptrace of running processes", obstacles::to_ptrace(false).map_or(Ok(None), Err)),
    ];
    let ability = |(name, attempt): (&str, Attempt)| Ability {
        name: name.to_owned(),
        available: attempt.is_ok(),
        detail: attempt.clone().ok().flatten(),
        obstacle: attempt.err(),
    };
    attempts.into_iter().map(ability).collect()
}

/// The event stays off, so it sees nothing.
fn open(kind: u32, config: u64, kernel: bool, watch: Watch, cpu: Option<u32>) -> io::Result<()> {
    let mut attr = Attr { type_: kind, config, ..Attr::default() };
    attr.set_disabled(1);
    attr.set_exclude_kernel((!kernel).into());
    attr.set_exclude_hv((!kernel).into());
    Event::open(&attr, watch, cpu).map(drop)
}

fn timer(kernel: bool, paranoid: i32) -> Attempt {
    let opened =
        open(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CPU_CLOCK.into(), kernel, Watch::ThisThread, None);
    opened.map(|()| None).map_err(|error| obstacles::to_perf(&error, paranoid))
}

/// Judged by the rights, so that a check-up opens nothing that covers other users' programs.
pub fn whole_system(rights: &Rights) -> Attempt {
    timer(false, 0)?;
    obstacles::by_paranoid_level(rights, 0).map_or(Ok(None), Err)
}

fn lacks_capability(rights: &Rights, capability: &str, text: &str) -> Obstacle {
    let remedy = match rights.uid {
        0 => format!("Give the container {capability} (`docker run --cap-add`)."),
        _ => "Add --sudo.".to_owned(),
    };
    obstacle(Cause::Capability, text, remedy)
}

fn kernel_names(rights: &Rights) -> Attempt {
    let Ok(file) = std::fs::File::open("/proc/kallsyms") else {
        return Err(obstacle(
            Cause::Kernel,
            "/proc/kallsyms cannot be read",
            "Use a kernel with CONFIG_KALLSYMS.",
        ));
    };
    let mut lines = io::BufRead::lines(io::BufReader::new(file)).map_while(Result::ok);
    let first_function = lines.find(|line| line.contains(" T ")).unwrap_or_default();
    match (rights.kptr_restrict.unwrap_or(0), rights.perf_event_paranoid.unwrap_or(2)) {
        _ if !first_function.starts_with("00000000") => Ok(None),
        (2.., _) => Err(obstacle(
            Cause::Sysctl,
            "kernel.kptr_restrict is 2, which hides addresses even from root",
            "Run `sudo sysctl kernel.kptr_restrict=1` on the target, and add --sudo.",
        )),
        (1, _) => Err(by_setting(rights, "kptr_restrict", 1, 0, "CAP_SYSLOG")),
        (_, paranoid) => Err(by_setting(rights, "perf_event_paranoid", paranoid, 1, "CAP_SYSLOG")),
    }
}

/// A PMU of the cores is called `cpu`, or lists the `cpus` that have it.
fn has_core_pmu() -> bool {
    entries(PMUS).iter().any(|pmu| pmu.ends_with("cpu") || pmu.join("cpus").exists())
}

fn counters(hypervisor: Option<&str>) -> Attempt {
    let opens = |config| open(abi::PERF_TYPE_HARDWARE, config, false, Watch::ThisThread, None).is_ok();
    let working: Vec<_> =
        (0..).zip(HARDWARE_EVENTS).filter(|(config, _)| opens(*config)).map(|(_, name)| name).collect();
    if !working.is_empty() {
        return Ok(Some(working.join(", ")));
    }
    // More rights would not help a machine that has no counters.
    if has_core_pmu() || entries(PMUS).is_empty() {
        timer(false, 2)?;
    }
    Err(match hypervisor {
        Some(name) => obstacle(
            Cause::NoPmu,
            format!("the hypervisor ({name}) gives this machine no PMU"),
            "Turn on its virtual PMU (QEMU: `-cpu host,pmu=on`), or use a bare-metal machine.",
        ),
        None => obstacle(
            Cause::NoPmu,
            "the kernel has found no PMU",
            "See `dmesg | grep -i pmu`: the kernel may be older than the CPU, or the firmware may hide it.",
        ),
    })
}

fn energy(hypervisor: Option<&str>) -> Attempt {
    let power = Path::new(PMUS).join("power");
    let by_event = || {
        let event = entries(power.join("events")).into_iter().find(|event| event.extension().is_none())?;
        let config = u64::from_str_radix(read_text(event)?.strip_prefix("event=0x")?, 16).ok()?;
        let cpu = parse_cpu_list(&read_text(power.join("cpumask"))?).first().copied();
        let opened = open(read_text(power.join("type"))?.parse().ok()?, config, true, Watch::Everything, cpu);
        Some(opened.map(|()| Some("RAPL".to_owned())).map_err(|error| obstacles::to_perf(&error, 0)))
    };
    by_event().unwrap_or_else(|| {
        Err(match hypervisor {
            Some(name) => obstacle(
                Cause::NoPmu,
                format!("the hypervisor ({name}) shows no energy meter"),
                "Use a bare-metal machine.",
            ),
            None => obstacle(
                Cause::NoPmu,
                "the kernel has found no RAPL energy meter",
                "On an Intel or AMD processor, run `sudo modprobe rapl` on the target.",
            ),
        })
    })
}

fn tracepoints(rights: &Rights) -> Attempt {
    let events = tracefs::events_directory();
    let Some(id) = events.and_then(|events| tracefs::event_id(events, "sched:sched_switch")) else {
        let file_systems = read_text("/proc/filesystems").unwrap_or_default();
        return Err(if !file_systems.contains("tracefs") && !file_systems.contains("debugfs") {
            obstacle(Cause::Kernel, "the kernel has no tracefs", "Use a kernel with CONFIG_EVENT_TRACING.")
        } else if holds(rights, "CAP_SYS_ADMIN") {
            let remedy = "Run `sudo mount -t tracefs nodev /sys/kernel/tracing` on the target.";
            obstacle(Cause::Setup, "tracefs is not mounted", remedy)
        } else {
            lacks_capability(rights, "CAP_SYS_ADMIN", "only root may read tracefs")
        });
    };
    let opened = open(abi::PERF_TYPE_TRACEPOINT, id, true, Watch::ThisThread, None);
    opened.map(|()| None).map_err(|error| obstacles::to_perf(&error, 1))
}

fn uprobes(rights: &Rights) -> Attempt {
    let Some(kind) = read_text(format!("{PMUS}/uprobe/type")).and_then(|kind| kind.parse().ok()) else {
        let remedy = "Use Linux 4.17 or later, built with CONFIG_UPROBE_EVENTS.";
        return Err(obstacle(Cause::Kernel, "the kernel has no uprobe PMU", remedy));
    };
    if holds(rights, "CAP_SYS_ADMIN") {
        timer(false, 2)?;
    }
    // The kernel checks the rights first, and then finds that the probe names no file.
    match open(kind, 0, false, Watch::ThisThread, None) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            Err(lacks_capability(rights, "CAP_SYS_ADMIN", "they need CAP_SYS_ADMIN"))
        }
        _ => timer(false, 2),
    }
}
