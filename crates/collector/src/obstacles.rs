//! Finds the real cause of a refusal, and its remedy. The same error number can come from a
//! sysctl, a missing capability, a seccomp filter or a security module.

use std::fs::File;
use std::io;

use anyhow::{Result, bail};
use farprof_sys::procfs::{self, field, read_text};
use farprof_sys::{perf, ptrace};
use farprof_wire::doctor::{Cause, Obstacle, Rights};
use rustix::process::{Resource, getrlimit};

const CAPABILITIES: [(u32, &str); 6] = [
    (2, "CAP_DAC_READ_SEARCH"),
    (14, "CAP_IPC_LOCK"),
    (19, "CAP_SYS_PTRACE"),
    (21, "CAP_SYS_ADMIN"),
    (34, "CAP_SYSLOG"),
    (38, "CAP_PERFMON"),
];

pub fn obstacle(cause: Cause, text: impl Into<String>, remedy: impl Into<String>) -> Obstacle {
    Obstacle { cause, text: text.into(), remedy: remedy.into() }
}

pub fn rights() -> Rights {
    let status = read_text("/proc/self/status").unwrap_or_default();
    let held = field(&status, "CapEff").and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0);
    let setting = |name| read_text(format!("/proc/sys/kernel/{name}"))?.parse().ok();
    let context = read_text("/proc/self/attr/current").map(|text| text.trim_matches(['\0', '\n']).to_owned());
    Rights {
        uid: rustix::process::geteuid().as_raw(),
        capabilities: CAPABILITIES
            .iter()
            .filter(|(bit, _)| held >> bit & 1 == 1)
            .map(|(_, name)| (*name).into())
            .collect(),
        perf_event_paranoid: setting("perf_event_paranoid"),
        ptrace_scope: setting("yama/ptrace_scope"),
        kptr_restrict: setting("kptr_restrict"),
        seccomp_filter: field(&status, "Seccomp") == Some("2"),
        security_context: context
            .filter(|text| !text.is_empty() && text != "kernel" && !text.contains("unconfined")),
        locked_memory_bytes: getrlimit(Resource::Memlock).current,
        open_files: getrlimit(Resource::Nofile).maximum,
    }
}

pub fn holds(rights: &Rights, capability: &str) -> bool {
    rights.capabilities.iter().any(|held| held == capability)
}

/// perf_event_open ignores capabilities that hold only inside a container's user namespace.
fn holds_globally(rights: &Rights, capability: &str) -> bool {
    holds(rights, capability)
        && read_text("/proc/self/uid_map").is_none_or(|map| map.ends_with(" 4294967295"))
}

/// Root in a container gains nothing from sudo.
fn raise_or(rights: &Rights, capability: &str, otherwise: &str) -> String {
    match rights.uid {
        0 => format!("Give the container {capability} (`docker run --cap-add`), or {otherwise} on its host."),
        _ => format!("Add --sudo, or {otherwise} on the target."),
    }
}

pub fn by_setting(rights: &Rights, setting: &str, value: i32, needed: i32, capability: &str) -> Obstacle {
    let remedy = raise_or(rights, capability, &format!("run `sudo sysctl kernel.{setting}={needed}`"));
    obstacle(Cause::Sysctl, format!("kernel.{setting} is {value}"), remedy)
}

fn by_security_module(rights: &Rights, what: &str) -> Obstacle {
    let context = rights.security_context.as_ref().map_or(String::new(), |context| format!(" ({context})"));
    obstacle(
        Cause::SecurityModule,
        format!("a security module{context} denies {what}"),
        format!("Find the denial in `dmesg` or the audit log, and have its policy allow {what}."),
    )
}

/// Why a perf event did not open. `level` is the highest `perf_event_paranoid` that allows it.
pub fn to_perf(error: &io::Error, level: i32) -> Obstacle {
    let rights = rights();
    let reaches_kernel = perf::reaches_kernel();
    match rights.perf_event_paranoid {
        Some(_) if !reaches_kernel && rights.seccomp_filter => obstacle(
            Cause::Seccomp,
            "a seccomp filter blocks perf_event_open",
            "Allow that call in the seccomp profile of the container or service: Docker does with `--cap-add PERFMON`.",
        ),
        _ if !reaches_kernel => obstacle(
            Cause::Kernel,
            "the kernel has no perf_event_open",
            "Use a kernel that is built with CONFIG_PERF_EVENTS; gVisor and WSL 1 have none.",
        ),
        _ if error.kind() != io::ErrorKind::PermissionDenied => obstacle(
            Cause::Kernel,
            format!("the kernel rejects the perf event: {error}"),
            "Use Linux 3.10 or later, built with CONFIG_PERF_EVENTS.",
        ),
        _ => by_paranoid_level(&rights, level)
            .unwrap_or_else(|| by_security_module(&rights, "perf_event_open")),
    }
}

/// `None` if `perf_event_paranoid` is at most `level`, or a capability overrides it.
pub fn by_paranoid_level(rights: &Rights, level: i32) -> Option<Obstacle> {
    let value = rights.perf_event_paranoid.filter(|value| *value > level)?;
    // Debian's and Ubuntu's levels above 2 do not accept CAP_PERFMON.
    let capability = if value > 2 { "CAP_SYS_ADMIN" } else { "CAP_PERFMON" };
    let overridden = holds_globally(rights, capability) || holds_globally(rights, "CAP_SYS_ADMIN");
    (!overridden).then(|| by_setting(rights, "perf_event_paranoid", value, level, capability))
}

/// What keeps this user from tracing a program that farprof has `launched`, or one that it has not.
pub fn to_ptrace(launched: bool) -> Option<Obstacle> {
    let rights = rights();
    let needed = i32::from(launched);
    match (ptrace::probe(), rights.ptrace_scope) {
        (Err(_), _) if rights.seccomp_filter => Some(obstacle(
            Cause::Seccomp,
            "a seccomp filter blocks ptrace",
            "Allow that call in the seccomp profile of the container or service: Docker does with `--cap-add SYS_PTRACE`.",
        )),
        (Err(error), _) => {
            Some(obstacle(Cause::Kernel, format!("ptrace fails: {error}"), "Use a kernel that has ptrace."))
        }
        (_, Some(3..)) => Some(obstacle(
            Cause::Sysctl,
            "kernel.yama.ptrace_scope is 3, which forbids ptrace",
            "Set it to 1 in /etc/sysctl.d and reboot: it cannot be lowered while the machine runs.",
        )),
        (_, Some(scope)) if scope > needed && !holds(&rights, "CAP_SYS_PTRACE") => {
            Some(by_setting(&rights, "yama.ptrace_scope", scope, needed, "CAP_SYS_PTRACE"))
        }
        _ => None,
    }
}

/// Checks that a process could be traced, without touching it: its memory needs the same rights.
pub fn check_traceable(pid: u32) -> Result<()> {
    let directory = procfs::live_directory(pid);
    let status = read_text(format!("{directory}/status")).unwrap_or_default();
    if let Some(tracer) = field(&status, "TracerPid").and_then(|tracer| tracer.parse().ok())
        && ![0, std::process::id(), rustix::thread::gettid().as_raw_pid() as u32].contains(&tracer)
    {
        let name = procfs::thread_name(tracer, tracer).unwrap_or_default();
        bail!("cannot trace process {pid}: {name} (pid {tracer}) traces it already\nDetach that first.");
    }
    let is_denied = |file| {
        File::open(format!("{directory}/{file}"))
            .is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    };
    if is_denied("environ") {
        bail!(
            "may not trace process {pid}: it is another user's, or has raised its rights\nAdd --sudo, or log in as its user."
        );
    }
    if is_denied("mem") {
        let Obstacle { text, remedy, .. } =
            to_ptrace(false).unwrap_or_else(|| by_security_module(&rights(), "ptrace"));
        bail!("may not trace process {pid}: {text}\n{remedy}");
    }
    Ok(())
}
