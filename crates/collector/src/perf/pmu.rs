//! The kernel's event sources, as `Documentation/ABI/testing/sysfs-bus-event_source-devices*`
//! lays them out.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use farprof_sys::perf::{Attr, abi};
use farprof_sys::procfs::{parse_cpu_list, read_text};

use super::{PerfEvent, counting_attr};

const DEVICES: &str = "/sys/bus/event_source/devices";
/// Where a generic event's `config` takes the `type` of one kind of core.
pub const PMU_SHIFT: u32 = 32;

pub struct Pmu {
    pub name: String,
    /// The `type` of its events.
    pub kind: u32,
    /// The cores that have it, where it says so.
    pub cpus: Option<Vec<u32>>,
    /// For one that counts whole packages, a CPU in each.
    pub packages: Option<Vec<u32>>,
    directory: PathBuf,
}

pub struct Pmus(Vec<Pmu>);

impl Pmus {
    pub fn of_this_machine() -> Self {
        Self::read(Path::new(DEVICES))
    }

    pub fn read(devices: &Path) -> Self {
        let pmu = |name: String| {
            let directory = devices.join(&name);
            let cpus = |file| read_text(directory.join(file)).map(|list| parse_cpu_list(&list));
            let kind = read_text(directory.join("type"))?.parse().ok()?;
            Some(Pmu { name, kind, cpus: cpus("cpus"), packages: cpus("cpumask"), directory })
        };
        Self(file_names(devices).into_iter().filter_map(pmu).collect())
    }

    pub fn all(&self) -> &[Pmu] {
        &self.0
    }

    pub fn named(&self, name: &str) -> Option<&Pmu> {
        self.0.iter().find(|pmu| pmu.name == name)
    }

    /// One for each kind of core that is online.
    pub fn cores(&self) -> Vec<&Pmu> {
        let is_core = |pmu: &&Pmu| pmu.cpus.as_ref().map_or(pmu.name == "cpu", |cpus| !cpus.is_empty());
        self.0.iter().filter(is_core).collect()
    }

    /// With two kinds of core, a plain hardware event would count on only one of them.
    pub fn on_each_kind_of_core(&self, kind: u32, config: u64) -> Vec<PerfEvent> {
        let cores = self.cores();
        if kind == abi::PERF_TYPE_SOFTWARE || cores.len() < 2 {
            return vec![PerfEvent::new(counting_attr(kind, config))];
        }
        let on = |pmu: &Pmu| {
            let attr = match kind {
                abi::PERF_TYPE_RAW => counting_attr(pmu.kind, config),
                _ => counting_attr(kind, config | u64::from(pmu.kind) << PMU_SHIFT),
            };
            PerfEvent { cpus: pmu.cpus.clone(), ..PerfEvent::new(attr) }
        };
        cores.into_iter().map(on).collect()
    }
}

impl Pmu {
    /// The names of its events. Files such as `NAME.scale` only describe one.
    pub fn aliases(&self) -> Vec<String> {
        let mut names = file_names(&self.directory.join("events"));
        names.retain(|name| !name.contains('.'));
        names
    }

    pub fn has(&self, alias: &str) -> bool {
        self.event_file(alias, "").is_some()
    }

    /// Whether an event's definition has a term, such as `any=1`.
    pub fn has_term(&self, alias: &str, term: &str) -> bool {
        self.event_file(alias, "").is_some_and(|terms| terms.split(',').any(|own| own == term))
    }

    fn event_file(&self, alias: &str, suffix: &str) -> Option<String> {
        let name = self.aliases().into_iter().find(|name| name.eq_ignore_ascii_case(alias))?;
        read_text(self.directory.join("events").join(name + suffix))
    }

    /// What to multiply an event's count by.
    pub fn scale(&self, alias: &str) -> f64 {
        self.event_file(alias, ".scale").and_then(|scale| scale.parse().ok()).unwrap_or(1.0)
    }

    /// The event that terms such as `event=0x3c` and `edge` describe. A term may also name an event.
    pub fn encode(&self, terms: &[&str]) -> Result<Attr> {
        let (aliases, typed): (Vec<&str>, Vec<&str>) = terms.iter().partition(|term| self.has(term));
        let defaults: Vec<String> = aliases.iter().filter_map(|alias| self.event_file(alias, "")).collect();
        let mut words = [0; 4];
        for term in defaults.iter().flat_map(|terms| terms.split(',')).chain(typed.iter().copied()) {
            match term.split_once('=').unwrap_or((term, "1")) {
                (field, "?") => ensure!(
                    typed.iter().any(|term| term.split('=').next() == Some(field)),
                    "it needs a value for `{field}`"
                ),
                (field, value) => self.set(&mut words, field, number(value)?)?,
            }
        }
        let mut attr = counting_attr(self.kind, words[0]);
        [attr.config1, attr.config2, attr.config3] = [words[1], words[2], words[3]];
        Ok(attr)
    }

    /// A format such as `config:0-7,32-35` gives the bits that take the value, lowest first.
    fn set(&self, words: &mut [u64; 4], field: &str, value: u64) -> Result<()> {
        const WORDS: [&str; 4] = ["config", "config1", "config2", "config3"];
        let formats = self.directory.join("format");
        let whole_word = || WORDS.contains(&field).then(|| format!("{field}:0-63"));
        let format = read_text(formats.join(field)).or_else(whole_word).with_context(|| {
            format!(
                "{} has no event or term `{field}` (its terms: {})",
                self.name,
                file_names(&formats).join(", ")
            )
        })?;
        let (word, bits) = (format.split_once(':'))
            .and_then(|(word, bits)| {
                Some((WORDS.iter().position(|known| *known == word)?, parse_cpu_list(bits)))
            })
            .filter(|(_, bits)| bits.iter().all(|bit| *bit < u64::BITS))
            .with_context(|| format!("the format of `{field}` is not understood: {format}"))?;
        let mut rest = value;
        for bit in &bits {
            words[word] = words[word] & !(1 << bit) | (rest & 1) << bit;
            rest >>= 1;
        }
        ensure!(rest == 0, "{value:#x} does not fit in the {} bits of `{field}`", bits.len());
        Ok(())
    }
}

pub fn number(text: &str) -> Result<u64> {
    let parsed = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    parsed.ok().with_context(|| format!("`{text}` is not a number"))
}

fn file_names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}
