//! What a result says about the machine that it came from.

use farprof_sys::procfs::{field, online_cpus, read_text};
use farprof_wire::Machine;

/// With the width of its widest vectors, if that is known.
pub fn describe() -> (Machine, Option<u32>) {
    let names = rustix::system::uname();
    let release = read_text("/etc/os-release").unwrap_or_default();
    let cpu_info = read_text("/proc/cpuinfo").unwrap_or_default();
    let arm_model = || {
        let (implementer, part) = (field(&cpu_info, "CPU implementer")?, field(&cpu_info, "CPU part")?);
        Some(format!("Arm implementer {implementer}, part {part}"))
    };
    let machine = Machine {
        hostname: names.nodename().to_string_lossy().into_owned(),
        os: field(&release, "PRETTY_NAME").unwrap_or("Linux").trim_matches('"').to_owned(),
        kernel: names.release().to_string_lossy().into_owned(),
        architecture: names.machine().to_string_lossy().into_owned(),
        cpu_model: field(&cpu_info, "model name").map(str::to_owned).or_else(arm_model).unwrap_or_default(),
        cpus: online_cpus().len() as u32,
    };
    (machine, vector_bits(&cpu_info))
}

fn vector_bits(cpu_info: &str) -> Option<u32> {
    let features = field(cpu_info, "flags").or_else(|| field(cpu_info, "Features"))?;
    let has = |wanted: &str| features.split(' ').any(|feature| feature == wanted);
    if has("sve") {
        return read_text("/proc/sys/abi/sve_default_vector_length")?
            .trim()
            .parse::<u32>()
            .ok()?
            .checked_mul(8);
    }
    let widths = [("avx512f", 512), ("avx", 256), ("sse2", 128), ("asimd", 128)];
    widths.into_iter().find(|(feature, _)| has(feature)).map(|(_, bits)| bits)
}
