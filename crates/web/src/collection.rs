//! Collects for the page, by running this program's own `collect`, `control` and `doctor`.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use farprof_session::lock;
use farprof_wire::Analysis;
use serde_json::{Value as Json, json};

use crate::form::Form;
use crate::library::Library;
use crate::question::{command_line, option};

/// How much of the end of a collection's output is kept.
const LOG_BYTES: usize = 16 << 10;
/// Its last words may still be in the pipe when it has ended. But a child of the program can hold that open.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// The collector writes each second.
const PAUSE_DELAY: Duration = Duration::from_secs(3);

/// How the page runs farprof.
pub struct Launcher {
    pub farprof: PathBuf,
    pub ssh_command: Option<String>,
    /// Gives a path that no file has yet.
    pub name_result: fn(Analysis) -> Result<PathBuf, String>,
    /// What an analysis is for, and the names of its knobs.
    pub describe: fn(Analysis) -> (&'static str, Vec<&'static str>),
}

struct Collection {
    child: Child,
    path: PathBuf,
    /// The result's number in the library.
    result: usize,
    /// Tells it from an earlier collection that wrote nothing under the same name.
    number: u64,
    /// What the page last asked for, and when. The result takes a moment to say so too.
    asked_pause: (bool, Instant),
    ended_at: Option<Instant>,
    log: Arc<Mutex<VecDeque<u8>>>,
    reader: JoinHandle<()>,
}

impl Collection {
    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }
}

/// Runs one collection at a time.
pub struct Collections {
    launcher: Launcher,
    latest: Mutex<Option<Collection>>,
}

fn cannot_run(error: io::Error) -> String {
    format!("cannot run farprof: {error}")
}

impl Collections {
    pub fn new(launcher: Launcher) -> Self {
        Self { launcher, latest: Mutex::default() }
    }

    pub fn analyses(&self) -> Json {
        let described = Analysis::ALL.map(|analysis| {
            let (purpose, knobs) = (self.launcher.describe)(analysis);
            json!({"name": analysis.name(), "purpose": purpose, "knobs": knobs})
        });
        json!(described)
    }

    pub fn act(&self, action: &str, form: &Form, library: &Library) -> Result<Json, String> {
        match action {
            "plan" => Ok(json!({"command": command_line(form.collect_words(self.ssh_words())?)})),
            "doctor" => self.doctor(form, form.sudo_words()),
            "processes" => self.doctor(form, vec!["--processes".to_owned()]),
            "start" => self.start(form, library).map(|result| json!({"result": result})),
            "pause" | "resume" | "stop" => self.control(action, None).map(|said| json!({"said": said})),
            "mark" => self.control(action, form.mark()).map(|said| json!({"said": said})),
            _ => Err(format!("there is no action `{action}`")),
        }
    }

    pub fn status(&self, library: &Library) -> Option<Json> {
        let mut latest = lock(&self.latest);
        let collection = latest.as_mut()?;
        let ended = collection.child.try_wait().ok().flatten().filter(|_| {
            collection.reader.is_finished()
                || collection.ended_at.get_or_insert_with(Instant::now).elapsed() > LAST_WORDS
        });
        // A terminal or the program itself can pause it too.
        let (asked, at) = collection.asked_pause;
        let is_paused = || {
            let opened = (at.elapsed() > PAUSE_DELAY).then(|| library.open(&[collection.result]).ok())??;
            Some(opened.profile.sources.first()?.pauses.last().is_some_and(|pause| pause.1))
        };
        let state = match ended {
            Some(status) if status.success() => "finished",
            Some(_) => "failed",
            None if is_paused().unwrap_or(asked) => "paused",
            None => "running",
        };
        let log = String::from_utf8_lossy(lock(&collection.log).make_contiguous()).into_owned();
        Some(json!({"state": state, "result": collection.result, "number": collection.number, "log": log}))
    }

    /// Leaves no collection behind.
    pub fn finish(&self) {
        if self.control("stop", None).is_ok() {
            lock(&self.latest).iter_mut().for_each(|collection| _ = collection.child.wait());
        }
    }

    fn ssh_words(&self) -> Vec<String> {
        self.launcher.ssh_command.iter().flat_map(|command| option("--ssh-command", command)).collect()
    }

    fn farprof(&self, words: &[String]) -> Command {
        let mut command = Command::new(&self.launcher.farprof);
        command.args(words).stdin(Stdio::null());
        command
    }

    fn doctor(&self, form: &Form, more: Vec<String>) -> Result<Json, String> {
        let words = [vec!["doctor".to_owned()], form.target_words(), self.ssh_words(), more].concat();
        let output = self.farprof(&words).arg("--format=json").output().map_err(cannot_run)?;
        // It fails for a target that is not ready, and still has findings.
        let findings: Json = serde_json::from_slice(&output.stdout).map_err(|_| complaint(&output.stderr))?;
        Ok(json!({"findings": findings, "command": command_line(words)}))
    }

    fn start(&self, form: &Form, library: &Library) -> Result<usize, String> {
        let mut latest = lock(&self.latest);
        if latest.as_mut().is_some_and(Collection::is_running) {
            return Err("a collection is already running\nStop it first.".to_owned());
        }
        let path = (self.launcher.name_result)(form.analysis()?)?;
        let more =
            [self.ssh_words(), option("--result", &path.to_string_lossy()), option("--no-summary", "")];
        let mut command = self.farprof(&form.collect_words(more.concat())?);
        let (mut output, sink) = io::pipe().map_err(cannot_run)?;
        let child =
            command.stdout(sink.try_clone().map_err(cannot_run)?).stderr(sink).spawn().map_err(cannot_run)?;
        let log = Arc::<Mutex<VecDeque<u8>>>::default();
        let tail = log.clone();
        let reader = std::thread::spawn(move || {
            let mut buffer = [0; LOG_BYTES];
            while let Ok(count @ 1..) = output.read(&mut buffer) {
                let mut tail = lock(&tail);
                let excess = (tail.len() + count).saturating_sub(LOG_BYTES);
                tail.drain(..excess);
                tail.extend(&buffer[..count]);
            }
        });
        let result = library.add(&path);
        let (number, asked_pause) =
            (latest.as_ref().map_or(0, |last| last.number + 1), (form.starts_paused(), Instant::now()));
        *latest = Some(Collection { child, path, result, number, asked_pause, ended_at: None, log, reader });
        Ok(result)
    }

    /// Gives what the command printed.
    fn control(&self, action: &str, name: Option<&str>) -> Result<String, String> {
        let running =
            lock(&self.latest).as_mut().and_then(|latest| latest.is_running().then(|| latest.path.clone()));
        let path = running.ok_or("no collection is running")?;
        let words =
            [vec!["control".to_owned(), action.to_owned()], option("--result", &path.to_string_lossy())];
        let output = self.farprof(&words.concat()).arg("--").args(name).output().map_err(cannot_run)?;
        if !output.status.success() {
            return Err(complaint(&output.stderr));
        }
        if let ("pause" | "resume", Some(collection)) = (action, lock(&self.latest).as_mut()) {
            collection.asked_pause = (action == "pause", Instant::now());
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

fn complaint(stderr: &[u8]) -> String {
    String::from_utf8_lossy(stderr).replace("farprof: error: ", "").trim().to_owned()
}
