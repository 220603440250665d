//! Collects on a target that has no agent, by driving its own perf and importing the stream.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::PathBuf;
use std::process::{ChildStdin, ChildStdout};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use farprof_import::{Import, Input, Origin, Stamp};
use farprof_remote::{Connection, Target};
use farprof_report::text::quoted;
use farprof_wire::{Analysis, Doubt, Note, ProgramEnd, Record, Run};

use crate::collect::Options;
use crate::progress::only_notices;
use crate::terminal::say;

const DEFAULT_FREQUENCY: u32 = 999;
const POLL: Duration = Duration::from_millis(50);
const MAX_MESSAGE_BYTES: u64 = 4096;

/// The other end of `record.sh`.
struct Replies {
    reader: BufReader<ChildStdout>,
    /// What ends each reply.
    end: Vec<u8>,
}

impl Replies {
    /// Fails if the link ends first, with what came written all the same.
    fn copy(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let mut held = Vec::new();
        loop {
            // The end is a whole line, so only a line's last byte need be held back.
            let (limit, first) = (self.end.len().max(1 << 16) as u64, held.len());
            if self.reader.by_ref().take(limit).read_until(b'\n', &mut held)? == 0 {
                out.write_all(&held)?;
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if first == 1 && held == self.end {
                return Ok(());
            }
            out.write_all(&held[..held.len() - 1])?;
            held.drain(..held.len() - 1);
        }
    }

    fn file(&mut self) -> io::Result<(File, io::Result<()>)> {
        let mut out = io::BufWriter::new(tempfile::tempfile()?);
        let copied = self.copy(&mut out);
        let mut file = out.into_inner()?;
        file.rewind()?;
        Ok((file, copied))
    }

    fn text(&mut self) -> io::Result<String> {
        let ((file, copied), mut bytes) = (self.file()?, Vec::new());
        copied.and_then(|()| file.take(MAX_MESSAGE_BYTES).read_to_end(&mut bytes))?;
        Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    /// A reader that has had enough must not cost the result.
    fn pass_on(&mut self, mut to: impl Write) -> io::Result<()> {
        let _ = io::copy(&mut self.file()?.0, &mut to).and_then(|_| to.flush());
        Ok(())
    }
}

struct TargetFiles {
    requests: ChildStdin,
    replies: Replies,
}

impl TargetFiles {
    fn ask(&mut self, request: &str) -> Option<File> {
        writeln!(self.requests, "{request}").ok()?;
        let (file, copied) = self.replies.file().ok()?;
        copied.ok().map(|()| file)
    }
}

impl Origin for TargetFiles {
    fn file(&mut self, path: &str, stamp: Stamp) -> Option<File> {
        (!path.contains(char::is_control)).then(|| self.ask(&format!("{} {path}", stamp.inode)))?
    }

    fn kallsyms(&mut self) -> Option<File> {
        self.ask("kallsyms")
    }
}

/// The first thing asked for that only an agent can do.
pub fn needs_agent(options: &Options) -> Option<&'static str> {
    let (attach, long_run) = (&options.attach, &options.long_run);
    let asked = [
        (options.analysis != Analysis::Hotspots, options.analysis.name()),
        (options.knob.iter().any(|knob| !knob.starts_with("stack-memory=")), "that knob"),
        (options.no_follow_child, "--no-follow-child"),
        (options.sudo, "--sudo"),
        (options.cpu.is_some(), "--cpu"),
        (options.start_paused || options.resume_after.is_some(), "pausing"),
        (options.launch.push, "--push"),
        (options.launch.login, "--login"),
        (options.command.is_empty() && attach.pid.is_empty(), "attaching other than by --pid"),
        (long_run.detach || long_run.rotate.is_some(), "a long run"),
        (long_run.keep_last.is_some() || long_run.max_size.is_some(), "a limit on what is kept"),
    ];
    asked.into_iter().find(|(is_asked, _)| *is_asked).map(|(_, what)| what)
}

fn script(options: &Options, sends_stacks: bool, mark: &str) -> Result<String> {
    let word = |word: &std::ffi::OsString| {
        word.to_str()
            .map(quoted)
            .with_context(|| format!("{word:?} is not UTF-8\nPut it in a script on the target."))
    };
    let frequency = options.frequency.unwrap_or(DEFAULT_FREQUENCY);
    let mut perf = format!("-F {frequency} {}", if sends_stacks { "--call-graph dwarf,32768" } else { "-g" });
    if options.command.is_empty() {
        perf += &format!(" -p {}", Vec::from_iter(options.attach.pid.iter().map(u32::to_string)).join(","));
    }
    let launch = &options.launch;
    let mut prepare = vec![":".to_owned()];
    let steps =
        launch.setup.iter().map(|script| (".", script)).chain(launch.cwd.iter().map(|cwd| ("cd", cwd)));
    for (command, argument) in steps.chain(launch.env.iter().map(|variable| ("export", variable))) {
        let argument = word(argument)?;
        // Without a slash, `.` searches the PATH.
        let here = if command == "." && !argument.contains('/') { "./" } else { "" };
        prepare.push(format!("{command} {here}{argument}"));
    }
    let program = options.command.iter().map(word).collect::<Result<Vec<_>>>()?;
    let (program, prepare, rest) = (program.join(" "), prepare.join(" && "), include_str!("record.sh"));
    Ok(format!("fp_mark={mark} fp_options='{perf}'\nset -- {program}\nfp_prepare() {{ {prepare}; }}\n{rest}"))
}

/// Gives the result, and how the program ended or why the result is cut short. `None` if there is no perf.
/// `wants_stop` waits up to the time given for the user to ask for the end.
pub fn collect(
    options: &Options,
    (target, run): (&Target, Run),
    sends_stacks: bool,
    mut wants_stop: impl FnMut(Duration) -> bool,
) -> Result<Option<(PathBuf, Result<ProgramEnd>)>> {
    let mark = format!("farprof-{:016x}", RandomState::new().hash_one(0));
    let script = script(options, sends_stacks, &mark)?;
    let Connection { reader, writer: mut requests, client, architecture } =
        farprof_remote::run_shell(target, &options.targets.connect_options(), &script, only_notices)?;
    let lost = || {
        anyhow!(
            "the connection to {target} was lost: {}\nCheck the network and the target.",
            client.last_words()
        )
    };
    let mut replies = Replies { reader, end: format!("\n{mark}\n").into_bytes() };
    if replies.text().map_err(|_| lost())? != "found" {
        return Ok(None);
    }
    if !options.quiet {
        say(format_args!(
            "there is no agent for {architecture}, so the target's perf records. Output comes at the end."
        ));
    }

    let (started, began, mut stopped) = (SystemTime::now(), Instant::now(), false);
    let (stream, copied) = std::thread::scope(|scope| {
        let receiver = scope.spawn(|| replies.file());
        while !receiver.is_finished() {
            let is_asked = wants_stop(POLL);
            if is_asked && stopped {
                client.kill();
            } else if !stopped && (is_asked || options.duration.is_some_and(|limit| began.elapsed() >= limit))
            {
                stopped = true;
                let _ = writeln!(requests, "stop");
            }
        }
        receiver.join().expect("copying does not panic")
    })?;
    let ending = copied.and_then(|()| {
        let (status, log) = (replies.text()?, replies.text()?);
        replies.pass_on(io::stdout())?;
        replies.pass_on(io::stderr())?;
        Ok((status.parse::<i32>().ok(), log))
    });

    let text = match sends_stacks {
        true => {
            "The target has no agent. Its perf sent copies of the stacks, which were unwound on the host."
        }
        false => {
            "The target has no agent, so its perf followed frame pointers. Code built without them loses \
                  callers: build with -fno-omit-frame-pointer."
        }
    };
    let mut records = vec![Record::Note(Note {
        doubt: if sends_stacks { Doubt::Nothing } else { Doubt::Detail },
        text: text.into(),
    })];
    let end = match &ending {
        Ok((None, log)) => {
            bail!(
                "nothing was recorded on {target}: {log}\nCorrect that, and check that `perf record -g` works there for this user."
            )
        }
        Ok(_) if stopped => Ok(ProgramEnd::Stopped),
        // perf passes on the program's status, or dies of its signal.
        Ok((Some(status @ 129..=192), _)) => Ok(ProgramEnd::Signalled(status - 128)),
        Ok((Some(status), _)) => Ok(ProgramEnd::Exited(*status)),
        Err(_) => Err(lost()),
    };
    records.extend(
        end.as_ref().ok().filter(|_| !options.command.is_empty()).map(|end| Record::ProgramEnded(*end)),
    );
    let mut files = TargetFiles { requests, replies };
    let (path, _) = super::save(options.result.as_deref(), |out| {
        let import = Import {
            run,
            started: Some(started),
            records,
            places: options.symbols.places.host_places(),
            origin: Some(&mut files),
            no_sources: options.symbols.no_sources,
            folded_metric: None,
        };
        let input = Input::of_file(stream).map(|input| input.cut_if(end.is_err()));
        input.and_then(|input| import.write(input, out)).context("cannot read what the target's perf sent")
    })?;
    Ok(Some((path, end)))
}
