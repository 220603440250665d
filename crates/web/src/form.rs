//! Turns the page's form into the arguments of a farprof command. No shell ever sees them.

use farprof_wire::Analysis;
use serde::Deserialize;

use crate::question::option;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Form {
    target: String,
    subject: Subject,
    program: String,
    cwd: String,
    env: String,
    push: bool,
    pid: String,
    children: bool,
    intrusive: bool,
    analysis: String,
    duration: String,
    frequency: String,
    knobs: String,
    spans: String,
    sudo: bool,
    paused: bool,
    mark: String,
}

#[derive(Default, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Subject {
    #[default]
    Launch,
    Attach,
    System,
}

fn if_given(name: &str, value: &str) -> Vec<String> {
    if value.trim().is_empty() { Vec::new() } else { option(name, value.trim()) }
}

fn flag(name: &str, is_set: bool) -> Vec<String> {
    is_set.then(|| name.to_owned()).into_iter().collect()
}

fn split(what: &str, text: &str) -> Result<Vec<String>, String> {
    shlex::split(text).ok_or_else(|| format!("a quote in the {what} is not closed"))
}

fn each(name: &str, values: Vec<String>) -> Vec<String> {
    values.iter().flat_map(|value| if_given(name, value)).collect()
}

impl Form {
    pub fn analysis(&self) -> Result<Analysis, String> {
        let known = Analysis::ALL.into_iter().find(|analysis| analysis.name() == self.analysis);
        known.ok_or_else(|| format!("there is no analysis `{}`", self.analysis))
    }

    pub fn mark(&self) -> Option<&str> {
        Some(self.mark.trim()).filter(|name| !name.is_empty())
    }

    pub fn starts_paused(&self) -> bool {
        self.paused
    }

    pub fn target_words(&self) -> Vec<String> {
        if_given("--target", &self.target)
    }

    pub fn sudo_words(&self) -> Vec<String> {
        flag("--sudo", self.sudo)
    }

    /// `more` are further options.
    pub fn collect_words(&self, more: Vec<String>) -> Result<Vec<String>, String> {
        let subject = match self.subject {
            Subject::Launch if self.program.trim().is_empty() => {
                return Err("name a program to launch".to_owned());
            }
            Subject::Launch => vec![
                if_given("--cwd", &self.cwd),
                each("--env", split("environment", &self.env)?),
                flag("--push", self.push),
                vec!["--".to_owned()],
                split("program's arguments", &self.program)?,
            ],
            Subject::Attach if self.pid.trim().is_empty() => {
                return Err("pick a process to attach to".to_owned());
            }
            Subject::Attach => vec![
                if_given("--pid", &self.pid),
                flag("--children", self.children),
                flag("--intrusive", self.intrusive),
            ],
            Subject::System => vec![flag("--system", true)],
        };
        let options = [
            vec!["collect".to_owned(), self.analysis()?.name().to_owned()],
            self.target_words(),
            more,
            if_given("--duration", &self.duration),
            if_given("--frequency", &self.frequency),
            each("--knob", split("knobs", &self.knobs)?),
            each(
                "--span",
                split("spans", if self.analysis()? == Analysis::Latency { &self.spans } else { "" })?,
            ),
            self.sudo_words(),
            flag("--start-paused", self.paused),
        ];
        Ok([options.concat(), subject.concat()].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_field_can_become_an_option_or_a_second_command() {
        let form =
            r#"{"analysis": "hotspots", "target": "--ssh-command=x", "program": "app 'a b'; $(rm) --sudo"}"#;
        let words = serde_json::from_str::<Form>(form).unwrap().collect_words(Vec::new()).unwrap();
        assert_eq!(
            words,
            ["collect", "hotspots", "--target=--ssh-command=x", "--", "app", "a b;", "$(rm)", "--sudo"]
        );
    }
}
