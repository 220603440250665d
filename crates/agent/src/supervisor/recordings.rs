//! Lists, controls and hands over the login user's detached recordings.
//!
//! Invariant: nothing is deleted before the host has said that it has a copy.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};
use farprof_log::Logged;
use farprof_sys::procfs::{entries, name_of};
use farprof_wire::FILE_HEADER_BYTES;
use farprof_wire::link::{receive, send};
use farprof_wire::session::*;

use super::detached::{self, About, Answer};
use super::{HostLink, Pipes};

const FROZEN_PREFIX: &str = "frozen-";

type Inbox = Receiver<io::Result<ToSupervisor>>;

pub fn serve(pipes: Pipes) -> anyhow::Result<()> {
    let (sender, inbox) = channel();
    let link = pipes.open(move |message| drop(sender.send(message)));
    link.send(FromSupervisor::Recordings(list()));
    if let Some(ToSupervisor::Recording { id, control }) = next_message(&link, &inbox) {
        let failure = obey(&link, &inbox, &id, &control).err().map(|error| format!("{error:#}"));
        farprof_log::flush();
        link.send(FromSupervisor::Finished(Outcome { failure, ..Outcome::default() }));
    }
    link.close();
    Ok(())
}

pub fn list() -> Vec<Recording> {
    directories()
        .filter_map(|directory| {
            describe(&directory).ok_or_log(format_args!("read the recording in {}", directory.display()))
        })
        .collect()
}

pub fn next_message(link: &HostLink, inbox: &Inbox) -> Option<ToSupervisor> {
    loop {
        if let Ok(message) = inbox.recv_timeout(link.dead_at().checked_duration_since(Instant::now())?) {
            return message.ok();
        }
    }
}

fn directories() -> impl Iterator<Item = PathBuf> {
    farprof_sys::directories::existing().into_iter().flat_map(|base| entries(base.join(detached::PARENT)))
}

/// Oldest first.
fn frozen(directory: &Path) -> Vec<PathBuf> {
    entries(directory).into_iter().filter(|path| name_of(path).starts_with(FROZEN_PREFIX)).collect()
}

/// `None` when the recording has ended.
fn ask(directory: &Path, control: &Control) -> Option<Answer> {
    let socket = detached::with_socket_path(directory, UnixStream::connect)
        .ok_or_log(format_args!("reach a recorder in {}", directory.display()))?;
    // One recorder that is stopped must not hang the listing.
    socket.set_read_timeout((*control == Control::Status).then_some(Duration::from_secs(5))).ok()?;
    send(&socket, control).and_then(|()| receive(&socket)).ok_or_log("get an answer from the recorder")
}

pub fn describe(directory: &Path) -> io::Result<Recording> {
    let about: About = receive(File::open(directory.join(detached::ABOUT))?)?;
    Ok(Recording {
        id: name_of(directory),
        label: about.label,
        analysis: about.analysis,
        subject: about.subject,
        state: match ask(directory, &Control::Status) {
            Some(Answer::State { paused: true }) => RecordingState::Paused,
            Some(_) => RecordingState::Recording,
            None => RecordingState::Ended,
        },
        age: about.started.elapsed().unwrap_or_default(),
        duration: about.duration,
        bytes: directory.join(detached::RESULT).metadata()?.len(),
        frozen_snapshots: frozen(directory).len() as u32,
        freeze_command: directory.join(detached::FREEZE_SCRIPT).display().to_string(),
    })
}

fn obey(link: &HostLink, inbox: &Inbox, id: &str, control: &Control) -> anyhow::Result<()> {
    let directory =
        directories().find(|directory| name_of(directory) == id).context("the recording has gone")?;
    let recording = match (ask(&directory, control), control) {
        (Some(Answer::State { paused }), _) => {
            link.send(FromSupervisor::Obeyed { paused });
            return Ok(());
        }
        (Some(Answer::Snapshot(written)), _) => {
            let path = written.map_err(|error| anyhow!("cannot write a snapshot on the target: {error}"))?;
            let file = File::open(&path);
            fs::remove_file(path)?;
            file?
        }
        (None, Control::Snapshot | Control::Stop) => File::open(directory.join(detached::RESULT))?,
        (None, _) => bail!("the recording has ended\nFetch it with `farprof control stop`."),
    };
    let mut frozen = frozen(&directory);
    frozen.truncate(MAX_FROZEN);
    let files =
        [Ok(recording)].into_iter().chain(frozen.iter().map(File::open)).collect::<io::Result<Vec<_>>>()?;
    let size = |file: &File| Ok(file.metadata()?.len().saturating_sub(FILE_HEADER_BYTES as u64));
    let sizes = files.iter().map(size).collect::<io::Result<Vec<_>>>()?;
    link.send(FromSupervisor::Results(sizes.clone()));

    let mut to = link.writer(Stream::Profile);
    let sending = std::thread::spawn(move || -> io::Result<()> {
        for (mut file, size) in files.into_iter().zip(sizes) {
            file.seek(SeekFrom::Start(FILE_HEADER_BYTES as u64))?;
            io::copy(&mut file.take(size), &mut to)?;
        }
        Ok(())
    });
    if next_message(link, inbox) != Some(ToSupervisor::Stored) {
        link.abandon();
        return Ok(());
    }
    sending.join().map_err(|_| anyhow!("sending the recording failed"))??;
    match control {
        Control::Stop => fs::remove_dir_all(directory)?,
        _ => frozen.iter().try_for_each(fs::remove_file)?,
    }
    Ok(())
}

/// Keeps what the recording holds now, until the host next fetches it.
pub fn freeze() -> anyhow::Result<()> {
    let directory = PathBuf::from(std::env::args_os().nth(2).context("run a recording's `freeze` script")?);
    println!("{}", freeze_in(&directory)?.display());
    Ok(())
}

pub fn freeze_in(directory: &Path) -> anyhow::Result<PathBuf> {
    let check_room = || {
        ensure!(
            frozen(directory).len() < MAX_FROZEN,
            "{MAX_FROZEN} snapshots are frozen already\nFetch them with `farprof control snapshot`."
        );
        Ok(())
    };
    check_room()?;
    let Some(Answer::Snapshot(written)) = ask(directory, &Control::Snapshot) else {
        bail!("the recording has ended\nFetch it with `farprof control stop`.");
    };
    let written = tempfile::TempPath::try_from_path(
        written.map_err(|error| anyhow!("cannot write a snapshot: {error}"))?,
    )?;
    check_room()?;
    let path =
        directory.join(format!("{FROZEN_PREFIX}{}.farprof", SystemTime::UNIX_EPOCH.elapsed()?.as_nanos()));
    written.persist(&path)?;
    Ok(path)
}
