//! Reads VTune's command line: one dash or two, names cut to prefixes, and option files.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;

use anyhow::Result;

use super::options::{Action, Meaning, OFF, ON, SPECS, Spec};
use super::refuse;

/// Option files may name each other, so this ends a loop.
const MAX_OPTION_FILES: usize = 32;

#[derive(Debug)]
pub struct CommandLine {
    pub action: Action,
    /// The action's value, such as the analysis.
    pub subject: String,
    /// A switch has the value `ON` or `OFF`.
    options: Vec<(&'static Spec, String)>,
    pub program: Vec<OsString>,
    /// The options that the action has asked for.
    read: RefCell<BTreeSet<&'static str>>,
}

/// The names that `typed` may stand for: itself, or else those whose words it abbreviates.
pub fn expansions<'a>(typed: &str, names: impl Iterator<Item = &'a str> + Clone) -> Vec<&'a str> {
    let abbreviates = |name: &&str| {
        let mut words = name.split('-');
        typed
            .split('-')
            .all(|part| !part.is_empty() && words.next().is_some_and(|word| word.starts_with(part)))
    };
    let matching = names.filter(abbreviates);
    let as_long = |name: &&str| name.split('-').count() == typed.split('-').count();
    let tiers: [Vec<_>; 3] = [
        matching.clone().filter(|name| *name == typed).collect(),
        matching.clone().filter(as_long).collect(),
        matching.collect(),
    ];
    tiers.into_iter().find(|tier| !tier.is_empty()).unwrap_or_default()
}

/// The one name that `typed` stands for. `unknown` is the error's first line when there is none.
pub fn expand<'a>(
    typed: &str,
    names: impl Iterator<Item = &'a str> + Clone,
    unknown: &str,
) -> Result<&'a str> {
    match expansions(typed, names.clone())[..] {
        [name] => Ok(name),
        [] => {
            let hint = farprof_demangle::did_you_mean(typed, names);
            refuse(format!("{unknown}\n{}", hint.as_deref().unwrap_or("`farprof -help` lists the choices.")))
        }
        ref several => refuse(format!("`{typed}` is ambiguous\nWrite one of: {}.", several.join(", "))),
    }
}

/// Also says whether it is a switch with `no-` before it.
fn find_spec(typed: &str) -> Result<(&'static Spec, bool)> {
    if let Some(spec) = SPECS.iter().find(|spec| !typed.is_empty() && spec.short == typed) {
        return Ok((spec, false));
    }
    let (name, negated) = typed.strip_prefix("no-").map_or((typed, false), |name| (name, true));
    let specs = SPECS
        .iter()
        .filter(move |spec| !negated || spec.is_switch && !matches!(spec.meaning, Meaning::Starts(_)));
    let unknown = format!(
        "there is no option -{typed} in VTune's spelling, and farprof's own starts with a command such as `collect`"
    );
    let name = expand(name, specs.clone().map(|spec| spec.name), &unknown)?;
    specs
        .into_iter()
        .find(|spec| spec.name == name)
        .map_or_else(|| refuse(unknown), |spec| Ok((spec, negated)))
}

/// Words as a shell splits them, with `#` comments. A line may leave out its option's dash.
fn option_file(path: &str) -> Result<Vec<OsString>> {
    let text = crate::text_file::read(path).or_else(|error| {
        refuse(format!("cannot read the option file {path}: {error}\nCheck -option-file."))
    })?;
    let mut words = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let line = match line.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
            Some((name, value)) if SPECS.iter().any(|spec| spec.name == name) => format!("-{name}={value}"),
            _ => line.to_owned(),
        };
        let Some(split) = shlex::split(&line) else {
            return refuse(format!(
                "{path}, line {number}: a quote is not closed\nClose it on the same line."
            ));
        };
        words.extend(split.into_iter().map(OsString::from));
    }
    Ok(words)
}

impl CommandLine {
    pub fn parse(arguments: &[OsString]) -> Result<Self> {
        let mut words: VecDeque<OsString> = arguments.iter().cloned().collect();
        let (mut action, mut options, mut files) = (None::<(&Spec, Action, String)>, Vec::new(), 0);
        while let Some(word) = words.pop_front_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
            let word = text(word)?;
            if word == "--" {
                break;
            }
            let bare = word.strip_prefix("--").unwrap_or(&word[1..]);
            let (name, attached) =
                bare.split_once('=').map_or((bare, None), |(name, value)| (name, Some(value)));
            let (spec, negated) = find_spec(name)?;
            let value = match attached {
                Some(value) if spec.is_switch && ![ON, OFF].contains(&value) => {
                    return refuse(format!("-{0} takes no value\nWrite -{0} or -no-{0}.", spec.name));
                }
                _ if spec.is_switch => if negated == (attached == Some(OFF)) { ON } else { OFF }.to_owned(),
                Some(value) => value.to_owned(),
                None => match words.pop_front() {
                    Some(value) => text(value)?,
                    None => return refuse(format!("-{0} needs a value\nWrite -{0}=VALUE.", spec.name)),
                },
            };
            match (spec.meaning, &action) {
                // Its topic is the action before it, or else what follows.
                (Meaning::Starts(Action::Help), action) => {
                    let topic = match action {
                        Some((first, _, subject)) => format!("{} {subject}", first.name),
                        None => Vec::from_iter(words.iter().map(|word| word.to_string_lossy())).join(" "),
                    };
                    return Self::checked(Action::Help, topic, Vec::new(), Vec::new());
                }
                (Meaning::Starts(_), Some((first, ..))) => {
                    return refuse(format!(
                        "-{} and -{} are both actions\nRun one command for each.",
                        first.name, spec.name
                    ));
                }
                (Meaning::Starts(new), None) => action = Some((spec, new, value)),
                _ if spec.name == "option-file" => {
                    files += 1;
                    if files > MAX_OPTION_FILES {
                        return refuse(format!(
                            "over {MAX_OPTION_FILES} option files are named\nCheck that {value} does not name itself."
                        ));
                    }
                    option_file(&value)?.into_iter().rev().for_each(|word| words.push_front(word));
                }
                _ => options.push((spec, value)),
            }
        }
        let Some((spec, action, subject)) = action else {
            return refuse(
                "no action was given\nAdd one such as -collect hotspots or -report summary, or run `farprof --help`.",
            );
        };
        if let Some((foreign, _)) =
            options.iter().find(|(option, _)| !option.actions.is_empty() && !option.actions.contains(&action))
        {
            return refuse(format!("-{} is not an option of -{}\nLeave it out.", foreign.name, spec.name));
        }
        Self::checked(action, subject, options, words.into())
    }

    fn checked(
        action: Action,
        subject: String,
        options: Vec<(&'static Spec, String)>,
        program: Vec<OsString>,
    ) -> Result<Self> {
        if let Some(stray) =
            program.first().filter(|_| !matches!(action, Action::Collect | Action::CollectWith))
        {
            return refuse(format!(
                "`{}` is not an option, and only -collect runs a program\nName a result with -r.",
                stray.display()
            ));
        }
        let line = Self { action, subject, options, program, read: RefCell::default() };
        for (spec, value) in &line.options {
            match spec.meaning {
                Meaning::Moot(reason) => line.notice(&format!("-{} changes nothing: {reason}", spec.name)),
                Meaning::Only(values, instead) if !values.contains(&value.as_str()) => {
                    return refuse(format!("farprof cannot honour -{}={value}\n{instead}", spec.name));
                }
                _ => {}
            }
        }
        Ok(line)
    }

    pub fn values(&self, name: &'static str) -> impl Iterator<Item = &str> {
        debug_assert!(SPECS.iter().any(|spec| spec.name == name));
        self.read.borrow_mut().insert(name);
        self.options.iter().filter(move |(spec, _)| spec.name == name).map(|(_, value)| value.as_str())
    }

    /// Whether an option asks for its choices. Unlike [`Self::value`], this does not count as honouring it.
    pub fn asks_for_choices(&self, name: &str) -> bool {
        self.options.iter().any(|(spec, value)| spec.name == name && value == "?")
    }

    /// Says which options the action has had no use for. Call it once that is done.
    pub fn tell_of_unread(&self) {
        let given =
            self.options.iter().filter(|(spec, value)| matches!(spec.meaning, Meaning::Read) && value != "?");
        let names = BTreeSet::from_iter(given.map(|(spec, _)| spec.name).filter(|name| *name != "quiet"));
        let unread = &names - &self.read.borrow();
        for name in unread {
            self.notice(&format!("-{name} changes nothing in this command"));
        }
    }

    /// The last one counts.
    pub fn value(&self, name: &'static str) -> Option<&str> {
        self.values(name).last()
    }

    pub fn number<T: std::str::FromStr>(&self, name: &'static str) -> Result<Option<T>> {
        let parse = |value: &str| {
            value.parse().or_else(|_| refuse(format!("-{name} takes a number, not `{value}`\nCorrect it.")))
        };
        self.value(name).map(parse).transpose()
    }

    /// The items of every comma list given for an option.
    pub fn items(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.values(name)
            .flat_map(|list| list.split(','))
            .map(|item| item.trim().trim_matches('"'))
            .filter(|item| !item.is_empty())
    }

    /// The values of the options that start with `prefix`, in order, with the rest of their names.
    pub fn family(&self, prefix: &str) -> impl Iterator<Item = (&str, &str)> {
        self.read
            .borrow_mut()
            .extend(SPECS.iter().map(|spec| spec.name).filter(|name| name.starts_with(prefix)));
        self.options
            .iter()
            .filter_map(move |(spec, value)| Some((spec.name.strip_prefix(prefix)?, value.as_str())))
    }

    /// Our spelling of the options that have one.
    pub fn respelled(&self) -> Vec<String> {
        let mut words = Vec::new();
        for (spec, value) in &self.options {
            match spec.meaning {
                Meaning::Same(ours) if spec.is_switch => {
                    words.extend((value == ON).then(|| format!("--{ours}")))
                }
                Meaning::Same(ours @ ("search-dir" | "source-dir")) => {
                    let (options, directory) = flagged_directory(value).unwrap_or((vec![ours], value));
                    words.extend(options.iter().map(|option| format!("--{option}={directory}")));
                }
                Meaning::Same(ours) => words.push(format!("--{ours}={value}")),
                _ => {}
            }
        }
        words
    }

    pub fn is_quiet(&self) -> bool {
        self.value("quiet") == Some(ON)
    }

    pub fn notice(&self, text: &str) {
        if !self.is_quiet() {
            crate::terminal::say(text);
        }
    }
}

/// Early releases wrote `all:rp=DIR`, where the first word says what is looked for. Gives our options
/// for that, and the directory.
fn flagged_directory(value: &str) -> Option<(Vec<&'static str>, &str)> {
    let (flags, directory) = value.split_once('=')?;
    let options = match flags.split(':').next()? {
        "all" => vec!["search-dir", "source-dir"],
        "bin" | "sym" => vec!["search-dir"],
        "src" => vec!["source-dir"],
        _ => return None,
    };
    Some((options, directory))
}

fn text(word: OsString) -> Result<String> {
    word.into_string().or_else(|word| {
        refuse(format!("`{}` is not UTF-8\nOnly the program and its arguments may be.", word.display()))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(line: &str) -> Result<CommandLine> {
        CommandLine::parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn dashes_prefixes_and_separators_are_all_the_same() {
        for line in [
            "-report top -report-output f -r=d",
            "--result-dir d -report-out=f -R top",
            "-rep-o f -res-d d --report=top",
        ] {
            let line = parse(line).unwrap();
            assert_eq!((line.action, &*line.subject), (Action::Report, "top"));
            assert_eq!([line.value("report-output"), line.value("result-dir")], [Some("f"), Some("d")]);
        }
    }

    #[test]
    fn the_program_starts_at_the_first_word_that_is_no_option() {
        let line = parse("-c hotspots -no-summary -search-dir all:rp=/s ./app -r x -- y").unwrap();
        assert_eq!(line.program, ["./app", "-r", "x", "--", "y"]);
        assert_eq!([line.value("summary"), line.value("result-dir")], [Some(OFF), None]);
        assert_eq!(line.respelled(), ["--search-dir=/s", "--source-dir=/s"]);
        let line = parse("-c hotspots -search-dir src:r=/a -search-dir sym=/b -search-dir /c=d").unwrap();
        assert_eq!(line.respelled(), ["--source-dir=/a", "--search-dir=/b", "--search-dir=/c=d"]);
    }

    #[test]
    fn faults_name_their_cause() {
        for (line, cause) in [
            ("-c hotspots -R summary", "both actions"),
            ("-R summary -target-pid 1", "not an option of -report"),
            ("-c hotspots -target-p 1", "target-pid, target-process"),
            ("-c hotspots -duraton 1", "duration"),
            ("-c hotspots -strategy=sh:notrace:trace", "-filter process="),
            ("-r", "needs a value"),
            ("-r x", "no action"),
        ] {
            let error = parse(line).unwrap_err().to_string();
            assert!(error.contains(cause), "{line}: {error}");
        }
    }

    #[test]
    fn an_option_file_reads_as_editors_save_it_and_cannot_loop() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("options").display().to_string();
        std::fs::write(&path, "\u{feff}# nightly\r\n-collect hotspots\r\n\r\nresult-dir = 'a b'\r\n")
            .unwrap();
        assert_eq!(parse(&format!("-option-file {path} app")).unwrap().value("result-dir"), Some("a b"));
        std::fs::write(&path, format!("-option-file {path}")).unwrap();
        assert!(parse(&format!("-option-file {path}")).unwrap_err().to_string().contains("name itself"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn a_programs_arguments_come_through_whatever_they_are(
            options in prop::collection::vec("-{1,2}(no-)?[a-zé-]{0,4}(=.{0,3})?", 0..3),
            program in prop::collection::vec(".{0,6}", 0..4),
        ) {
            let words = ["-q", "-c=hotspots"].map(String::from).into_iter().chain(options).chain(["-d=1".into(), "app".into()]);
            if let Ok(line) = CommandLine::parse(&words.chain(program.clone()).map(OsString::from).collect::<Vec<_>>()) {
                let given: Vec<OsString> = program.iter().map(OsString::from).collect();
                prop_assert!(line.action == Action::Help || line.program.ends_with(&given));
            }
        }
    }
}
