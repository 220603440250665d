//! Finds a core's tables in a directory, and answers a target that has described its cores.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use farprof_wire::collector::Plan;
use farprof_wire::uarch::{Core, Encodings};
use farprof_wire::{Analysis, Doubt, Note};

use crate::arm::Specification;
use crate::{Model, Processor, Request, Result, intel, plan};

/// The largest published table has 2 MB, and their repositories have 3,000 entries.
const MAX_FILE_BYTES: u64 = 32 << 20;
const MAX_ENTRIES: usize = 20_000;
const MAPFILE: &str = "mapfile.csv";

/// A directory that may hold the vendors' tables, at any depth.
#[derive(Debug, Clone)]
pub struct Tables {
    pub directory: PathBuf,
    /// Whether the user named it. Otherwise it is the cache.
    pub is_named: bool,
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let length = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if length.map_err(|error| error.to_string())? as u64 > MAX_FILE_BYTES {
        return Err(format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn parse<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    read(path).and_then(|text| parse(&text)).map_err(|cause| {
        format!("cannot read the event table {}: {cause}\nGet it again from its vendor.", path.display())
    })
}

impl Tables {
    /// The nearest first. Below a mapfile there are only the files that it names.
    fn files(&self) -> Vec<PathBuf> {
        let (mut files, mut waiting, mut seen) = (Vec::new(), VecDeque::from([self.directory.clone()]), 0);
        while let Some(directory) = waiting.pop_front() {
            let entries = fs::read_dir(&directory).into_iter().flatten().flatten().take(MAX_ENTRIES - seen);
            let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
            seen += paths.len();
            paths.retain(|path| {
                path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
            });
            paths.sort();
            let is_intels = directory.join(MAPFILE).is_file();
            waiting.extend(paths.iter().filter(|path| !is_intels && path.is_dir()).cloned());
            files.extend(paths.into_iter().filter(|path| path.is_file()));
        }
        files
    }

    /// Also says whether any table was for this core.
    pub fn model(&self, core: &Core) -> Result<(Model, bool)> {
        let mut model = Model::builtin(core);
        let found = match Processor::of(core) {
            Processor::Intel { .. } => self.add_intel(&mut model, core)?,
            processor @ Processor::Arm { .. } => self.add_arm(&mut model, processor)?,
            Processor::Amd { .. } | Processor::Other => false,
        };
        Ok((model, found))
    }

    fn add_intel(&self, model: &mut Model, core: &Core) -> Result<bool> {
        for mapfile in self.files().into_iter().filter(|path| path.ends_with(MAPFILE)) {
            let files = parse(&mapfile, |text| intel::files(text, core))?;
            let beside = |file: Option<String>| {
                let is_below = |file: &String| {
                    Path::new(file).components().all(|part| matches!(part, Component::Normal(_)))
                };
                file.filter(is_below).map(|file| mapfile.with_file_name(file)).filter(|path| path.is_file())
            };
            let Some(events) = beside(files.events) else { continue };
            parse(&events, |json| intel::add_events(model, json))?;
            let latencies = beside(files.latencies).map(|path| parse(&path, intel::latencies)).transpose()?;
            if let Some(metrics) = beside(files.metrics) {
                parse(&metrics, |json| intel::add_tree(model, json, core, &latencies.unwrap_or_default()))?;
            }
            return Ok(true);
        }
        Ok(false)
    }

    fn add_arm(&self, model: &mut Model, processor: Processor) -> Result<bool> {
        let (mut fitting, mut broken) = (Vec::new(), None);
        for path in self.files().into_iter().filter(|path| path.extension().is_some_and(|own| own == "json"))
        {
            // The repository also has schemas, and the tables of other devices.
            if read(&path)
                .is_ok_and(|json| json.contains("\"num_slots\"") && !json.contains("\"properties\""))
            {
                match parse(&path, Specification::parse) {
                    Ok(own) => fitting.extend(own.distance(processor).map(|distance| (distance, path, own))),
                    Err(error) => broken = broken.or(Some(error)),
                }
            }
        }
        let Some((_, path, specification)) = fitting.into_iter().min_by_key(|own| own.0) else {
            return broken.map_or(Ok(false), Err);
        };
        parse(&path, |_| specification.add_to(model)).map(|()| true)
    }

    /// How to get a core's tables, if its vendor has any.
    fn step(&self, core: &Core) -> Option<String> {
        let (address, name) = match Processor::of(core) {
            Processor::Intel { .. } => ("https://github.com/intel/perfmon", "perfmon"),
            Processor::Arm { .. } => {
                ("https://gitlab.arm.com/telemetry-solution/telemetry-solution.git", "telemetry-solution")
            }
            Processor::Amd { .. } | Processor::Other => return None,
        };
        let (place, processor) = (self.directory.join(name), Processor::of(core));
        let quoted = |path: &Path| shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned();
        let command = match place.exists() {
            true => format!("git -C {} pull", quoted(&place)),
            false => format!("git clone --depth 1 {address} {}", quoted(&place)),
        };
        Some(match self.is_named || place.exists() {
            true => format!(
                "{} has no tables for {processor}. The vendor's newest come with `{command}`",
                self.directory.display()
            ),
            false => format!("Get the vendor's tables on this machine with `{command}`"),
        })
    }
}

/// What a target with these cores is to count.
pub fn answer(cores: &[Core], plan: &Plan, tables: &Tables) -> Result<Encodings> {
    const MAX_KINDS: usize = 8;
    let cores = &cores[..cores.len().min(MAX_KINDS)];
    let models = cores.iter().map(|core| tables.model(core)).collect::<Result<Vec<_>>>()?;
    let events = plan.knobs.events.iter().map(|typed| (typed.clone(), encode(typed, cores, &models, tables)));
    let mut encodings = Encodings { events: events.collect(), ..Encodings::default() };
    if plan.analysis == Analysis::UarchExploration {
        add_tree(&mut encodings, cores, &models, plan, tables)?;
    }
    Ok(encodings)
}

fn add_tree(
    encodings: &mut Encodings,
    cores: &[Core],
    models: &[(Model, bool)],
    asked: &Plan,
    tables: &Tables,
) -> Result<()> {
    let usable =
        cores.iter().zip(models).filter(|(core, (model, _))| core.cpus > 0 && !model.nodes.is_empty());
    let Some((core, (model, has_tables))) =
        usable.max_by_key(|(_, (model, _))| model.slots.as_ref().map(|slots| slots.1))
    else {
        let first = cores.first().cloned().unwrap_or_default();
        let step = tables.step(&first).map_or(String::new(), |step| format!("{step}. "));
        return Err(format!(
            "farprof has no top-down tree for {}\n{step}`farprof collect hw-events` samples its cycles, cache misses and branch misses.",
            Processor::of(&first)
        ));
    };
    let request = Request {
        depth: asked.knobs.depth,
        function_depth: asked.knobs.function_depth,
        frequency: asked.frequency,
    };
    let (tree, limit) = plan(model, core, request)
        .map_err(|cause| format!("{cause}\nGet the tables again from their vendor."))?;
    let mut note = |doubt, text| encodings.notes.push(Note { doubt, text });
    if cores.iter().any(|other| other.pmu != core.pmu && other.cpus > 0) {
        let cpus = format!("/sys/bus/event_source/devices/{}/cpus", core.pmu);
        note(
            Doubt::Totals,
            format!(
                "Only the time on one kind of core is counted. Keep the program on the CPUs of {cpus}, with taskset."
            ),
        );
    }
    if let Some(step) =
        tables.step(core).filter(|_| !has_tables && request.depth.is_none_or(|depth| depth > 2))
    {
        note(Doubt::Nothing, format!("This is the top of the tree, and there is more in tables. {step}."));
    }
    if let Some(level) = limit {
        note(
            Doubt::Nothing,
            format!(
                "Below level {level} the tree is only for the whole run: sampling all its events on {} CPUs would slow each new thread. \
             Give fewer with --cpu, or --knob function-depth=6.",
                core.cpus
            ),
        );
    }
    encodings.tree = Some(tree);
    Ok(())
}

/// `NAME`, with Intel's modifiers, then perf's `:MODIFIERS` or `/TERMS/MODIFIERS`, in the kernel's own terms.
fn encode(typed: &str, cores: &[Core], models: &[(Model, bool)], tables: &Tables) -> Result<Vec<String>> {
    let is_perfs = |(_, modifiers): &(&str, &str)| modifiers.chars().all(|letter| "ukp".contains(letter));
    let (name, rest) = match (typed.split_once('/'), typed.rsplit_once(':').filter(is_perfs)) {
        (Some((name, rest)), _) => (name, format!(",{rest}")),
        (None, Some((name, modifiers))) => (name, format!("/{modifiers}")),
        (None, None) => (typed, "/".to_owned()),
    };
    let spell = |(core, (model, _)): (&Core, &(Model, bool))| {
        let [config, config1] = model.event(name).ok()?.config;
        Some(format!("{}/config={config:#x},config1={config1:#x}{rest}", core.pmu))
    };
    let spellings: Vec<_> = cores.iter().zip(models).filter_map(spell).collect();
    if !spellings.is_empty() {
        return Ok(spellings);
    }
    let base = name.split(':').next().unwrap_or_default().to_uppercase();
    if let Some((model, _)) = models.iter().find(|(model, _)| model.events.contains_key(&base)) {
        return Err(format!(
            "{}. Intel's are :cN, :e1, :i1, :eq1, :uN and :ocr_msr_val=N.",
            model.event(name).err().unwrap_or_default()
        ));
    }
    let known = models.iter().flat_map(|(model, _)| model.events.keys().map(String::as_str));
    let without_tables = cores.iter().zip(models).find(|(_, (_, has_tables))| !has_tables);
    let step = without_tables
        .and_then(|(core, _)| tables.step(core))
        .map(|step| format!("A vendor's name needs its tables. {step}."));
    Err(step.or_else(|| farprof_demangle::did_you_mean(&base, known)).unwrap_or_default())
}
