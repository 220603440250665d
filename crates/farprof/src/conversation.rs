//! A connection to an agent that answers questions, as opposed to one that records.

use std::io;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Instant;

use anyhow::{Result, bail};
use farprof_remote::{Client, Progress, Target};
use farprof_session::{Link, lock};
use farprof_wire::session::{FromSupervisor, Outcome, Request, ToSupervisor};

use crate::debug_log::TargetLog;
use crate::progress::while_slow;
use crate::targets::{self, TargetOptions};
use crate::terminal::say;

pub struct Conversation {
    pub link: Link<ToSupervisor>,
    client: Client,
    inbox: Mutex<Receiver<io::Result<FromSupervisor>>>,
}

impl Conversation {
    pub fn start(target: &Target, options: &TargetOptions, request: &Request) -> Result<Self> {
        let connection = while_slow(|step| {
            targets::ask(target, &options.connect_options(), request, |progress| match progress {
                Progress::Notice(text) => say(text),
                progress => {
                    let (words, detail) = crate::progress::connecting(&progress);
                    step(words, format!("{target}{detail}"));
                }
            })
        })?;
        let (sender, inbox) = std::sync::mpsc::sync_channel(4);
        let deliver = TargetLog::new(target).intercept(move |message| drop(sender.send(message)));
        let link = Link::open(connection.reader, connection.writer, deliver);
        Ok(Self { link, client: connection.client, inbox: inbox.into() })
    }

    /// The agent's next message. A failure that it reports is an error.
    pub fn next(&self) -> Result<FromSupervisor> {
        while let Some(wait) = self.link.dead_at().checked_duration_since(Instant::now()) {
            match lock(&self.inbox).recv_timeout(wait) {
                Ok(Ok(FromSupervisor::Finished(Outcome { failure: Some(failure), .. }))) => {
                    bail!("{failure}")
                }
                Ok(Ok(message)) => return Ok(message),
                Err(RecvTimeoutError::Timeout) => {}
                _ => break,
            }
        }
        self.link.abandon();
        self.client.kill();
        bail!(
            "the connection was lost: {}\nTry again: nothing on the target is lost.",
            self.client.last_words()
        )
    }
}
