//! A recording that stays on the target and outlives the connection.
//!
//! Its directory holds the result, a description, the control socket, the script that freezes a
//! snapshot, and the frozen snapshots. `recordings` is the other side of that socket.

use std::fs::{self, File};
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use farprof_log::{Logged, info};
use farprof_session::{ResultFile, SNAPSHOT_DELAY, invalid, lock};
use farprof_wire::Record;
use farprof_wire::link::{receive, send};
use farprof_wire::session::{Collect, Control, FromSupervisor, Outcome};
use serde::{Deserialize, Serialize};

use super::collector::ChunkHandler;
use super::session::Event;
use super::{HostLink, directory, recordings};

pub const PARENT: &str = "recordings";
pub const RESULT: &str = "result";
pub const ABOUT: &str = "about";
pub const FREEZE_SCRIPT: &str = "freeze";

#[derive(Serialize, Deserialize)]
pub struct About {
    pub label: Option<String>,
    pub analysis: farprof_wire::Analysis,
    pub subject: String,
    pub started: SystemTime,
    pub duration: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    State {
        paused: bool,
    },
    /// The file is the asker's to rename or remove.
    Snapshot(Result<PathBuf, String>),
}

/// Calls `open` with a path to the control socket that is short enough for an address.
pub fn with_socket_path<T>(directory: &Path, open: fn(String) -> io::Result<T>) -> io::Result<T> {
    let directory = File::open(directory)?;
    open(format!("/proc/self/fd/{}/control", directory.as_raw_fd()))
}

/// While this lives, so does the process that the login started, and with it the connection.
pub struct Tether {
    _holds_parent: PipeWriter,
}

/// Goes on in a child with a session of its own. The parent gets `None`, once the child lets go.
pub fn leave_login_session() -> io::Result<Option<Tether>> {
    let (mut released, holds_parent) = io::pipe()?;
    if farprof_sys::children::fork_is_child()? {
        rustix::process::setsid()?;
        return Ok(Some(Tether { _holds_parent: holds_parent }));
    }
    drop(holds_parent);
    released.read_to_end(&mut Vec::new())?;
    Ok(None)
}

struct Shared {
    directory: PathBuf,
    result: Mutex<ResultFile>,
    paused: AtomicBool,
    began: OnceLock<Instant>,
}

pub struct Recorder {
    shared: Arc<Shared>,
    about: About,
    size_limit: u64,
    /// Until it detaches. A recording that never began leaves nothing.
    attached: Option<(Tether, tempfile::TempDir)>,
}

impl Recorder {
    pub fn create(request: &Collect, tether: Tether, events: &Sender<Event>) -> anyhow::Result<Self> {
        let detach = request.detach.as_ref().context("the recording is not to be detached")?;
        let made = directory::create(PARENT, "")?;
        let directory = made.path().to_owned();
        let open = || -> io::Result<_> {
            let mut result = ResultFile::create(&directory.join(RESULT), detach.keep)?;
            result.append_records(0, &detach.first_records)?;
            write_freeze_script(&directory)?;
            Ok((result, with_socket_path(&directory, UnixListener::bind)?))
        };
        let (result, listener) =
            open().with_context(|| format!("cannot record in {}", directory.display()))?;
        let paused = request.plan.start_paused.into();
        let shared = Arc::new(Shared { directory, result: result.into(), paused, began: OnceLock::new() });
        let (served, events) = (shared.clone(), events.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (shared, events) = (served.clone(), events.clone());
                thread::spawn(move || answer(&client, &shared, &events));
            }
        });
        let subject = detach.first_records.iter().find_map(|record| match record {
            Record::Run(run) => Some(run.subject.clone()),
            _ => None,
        });
        let about = About {
            label: detach.label.clone(),
            analysis: request.plan.analysis,
            subject: subject.unwrap_or_default(),
            started: SystemTime::now(),
            duration: request.duration.unwrap_or_default(),
        };
        let size_limit = detach.keep.bytes.unwrap_or(u64::MAX);
        Ok(Self { shared, about, size_limit, attached: Some((tether, made)) })
    }

    pub fn chunk_handler(&self) -> ChunkHandler {
        let (shared, size_limit) = (self.shared.clone(), self.size_limit);
        Box::new(move |chunk| {
            let mut result = lock(&shared.result);
            result.append(&chunk.parse().map_err(invalid)?)?;
            match result.kept_bytes() > size_limit {
                true => Err(io::Error::other("its newest part alone is over --max-size")),
                false => Ok(()),
            }
        })
    }

    /// Does what the `freeze` script does.
    pub fn freeze(&self) {
        let directory = self.shared.directory.clone();
        thread::spawn(move || recordings::freeze_in(&directory).ok_or_log("freeze a snapshot"));
    }

    pub fn set_paused(&self, paused: bool) {
        self.shared.paused.store(paused, Ordering::SeqCst);
    }

    /// Tells the host where the recording is, and lets the connection end.
    pub fn detach(&mut self, link: Option<HostLink>) -> io::Result<()> {
        let directory = &self.shared.directory;
        self.shared.began.get_or_init(Instant::now);
        self.about.started = SystemTime::now();
        let described = File::create(directory.join(ABOUT)).and_then(|file| send(file, &self.about));
        let described = described.and_then(|()| recordings::describe(directory));
        if let Some(link) = link {
            info!("detaching to record in {}, which ends this log", directory.display());
            farprof_log::flush();
            link.send(match &described {
                Ok(recording) => FromSupervisor::Detached(recording.clone()),
                Err(error) => FromSupervisor::Finished(Outcome {
                    failure: Some(format!("cannot record in {}: {error}", directory.display())),
                    ..Outcome::default()
                }),
            });
            link.close();
        }
        described?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
        let _kept = self.attached.take().map(|(_tether, directory)| directory.keep());
        Ok(())
    }

    /// Errors have nobody to go to. The result is valid as it stands, and reads as cut off.
    pub fn finish(self, outcome: &Outcome) {
        let mut result = lock(&self.shared.result);
        result.append_records(0, &outcome.records()).ok_or_log("write the recording's outcome");
        result.remove_dropped().ok_or_log("trim the recording");
        // The connection must last until the outcome is sent, and our exit ends it.
        std::mem::forget(self.attached.map(|(tether, _removed)| tether));
    }
}

fn write_freeze_script(directory: &Path) -> io::Result<()> {
    let mut script = b"#!/bin/sh\nexec".to_vec();
    for word in [&super::agent_path()?, Path::new("freeze"), directory] {
        let parts: Vec<&[u8]> = word.as_os_str().as_bytes().split(|byte| *byte == b'\'').collect();
        script.extend([b" '", &parts.join(&b"'\\''"[..])[..], b"'"].concat());
    }
    script.push(b'\n');
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o700)
        .open(directory.join(FREEZE_SCRIPT))?
        .write_all(&script)
}

fn answer(client: &UnixStream, shared: &Shared, events: &Sender<Event>) -> io::Result<()> {
    let control: Control = receive(client)?;
    let _ = events.send(Event::Control(control.clone()));
    let answer = match control {
        // The asker waits for the socket to close, which our exit does.
        Control::Stop => loop {
            thread::park();
        },
        Control::Snapshot => {
            lock(&shared.result).expect_snapshot();
            thread::sleep(SNAPSHOT_DELAY);
            let path = shared.directory.join(format!(".snapshot-{:016x}", fastrand::u64(..)));
            let now = shared.began.get().map_or(0, |began| began.elapsed().as_nanos() as u64);
            let written = lock(&shared.result).snapshot(&path, &[(0, now)]);
            Answer::Snapshot(written.map(|()| path).map_err(|error| error.to_string()))
        }
        Control::Pause | Control::Resume => Answer::State { paused: control == Control::Pause },
        Control::Mark(_) | Control::Status => Answer::State { paused: shared.paused.load(Ordering::SeqCst) },
    };
    send(client, &answer).inspect_err(|_| {
        if let Answer::Snapshot(Ok(unclaimed)) = &answer {
            let _ = fs::remove_file(unclaimed);
        }
    })
}
