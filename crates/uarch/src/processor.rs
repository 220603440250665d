//! Tells processors apart, by what /proc/cpuinfo says.

use farprof_wire::uarch::Core;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Processor {
    Intel {
        family: u32,
        model: u32,
        stepping: u32,
    },
    Amd {
        family: u32,
        model: u32,
    },
    /// The revision is the N and M of `rNpM`.
    Arm {
        implementer: u32,
        part: u32,
        revision: (u32, u32),
    },
    Other,
}

pub(crate) fn field<'a>(core: &'a Core, key: &str) -> Option<&'a str> {
    let mut pairs = core.cpuinfo.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(own, _)| own.trim().eq_ignore_ascii_case(key)).map(|(_, value)| value.trim())
}

/// In decimal, or in hexadecimal after `0x`.
pub(crate) fn integer(text: &str) -> Option<u64> {
    let text = text.trim();
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// The same for machines that are to count alike. Their /proc/cpuinfo differs in the cores' present speed.
pub fn kind_of(cores: &[Core]) -> String {
    let lasting = |core: &Core| {
        let megahertz = field(core, "bogomips").and_then(|text| text.split('.').next());
        format!(
            "{:?} {megahertz:?} {:?}",
            Processor::of(core),
            Core { cpuinfo: String::new(), ..core.clone() }
        )
    };
    cores.iter().map(lasting).collect()
}

impl Processor {
    pub fn of(core: &Core) -> Self {
        let number = |key| u32::try_from(integer(field(core, key)?)?).ok();
        let known = || {
            Some(match field(core, "vendor_id") {
                Some("GenuineIntel") => Self::Intel {
                    family: number("cpu family")?,
                    model: number("model")?,
                    stepping: number("stepping").unwrap_or(0),
                },
                Some("AuthenticAMD") => Self::Amd { family: number("cpu family")?, model: number("model")? },
                _ => Self::Arm {
                    implementer: number("CPU implementer")?,
                    part: number("CPU part")?,
                    revision: (number("CPU variant").unwrap_or(0), number("CPU revision").unwrap_or(0)),
                },
            })
        };
        known().unwrap_or(Self::Other)
    }
}

impl std::fmt::Display for Processor {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Intel { family, model, .. } => write!(out, "Intel's family {family}, model {model:#x}"),
            Self::Amd { family, model } => write!(out, "AMD's family {family}, model {model:#x}"),
            Self::Arm { implementer, part, .. } => {
                write!(out, "Arm implementer {implementer:#x}, part {part:#x}")
            }
            Self::Other => write!(out, "this processor"),
        }
    }
}
