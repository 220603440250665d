//! What a result says about the machine that it came from.

use farprof_sys::procfs::{field, online_cpus, read_text};
use farprof_wire::Machine;

pub fn describe() -> Machine {
    let names = rustix::system::uname();
    let release = read_text("/etc/os-release").unwrap_or_default();
    let cpu_info = read_text("/proc/cpuinfo").unwrap_or_default();
    let arm_model = || {
        let (implementer, part) = (field(&cpu_info, "CPU implementer")?, field(&cpu_info, "CPU part")?);
        Some(format!("Arm implementer {implementer}, part {part}"))
    };
    Machine {
        hostname: names.nodename().to_string_lossy().into_owned(),
        os: field(&release, "PRETTY_NAME").unwrap_or("Linux").trim_matches('"').to_owned(),
        kernel: names.release().to_string_lossy().into_owned(),
        architecture: names.machine().to_string_lossy().into_owned(),
        cpu_model: field(&cpu_info, "model name").map(str::to_owned).or_else(arm_model).unwrap_or_default(),
        cpus: online_cpus().len() as u32,
    }
}
