//! `farprof control`: steers a running collection, or a recording that was detached on a target.

pub mod detached;
mod socket;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use farprof_wire::session::Control;

pub use self::detached::announce_detached;
use self::socket::Running;
pub use self::socket::{Reply, listen};
use crate::UsageError;
use crate::targets::TargetOptions;
use crate::terminal::printable;

const MAX_MARK_BYTES: usize = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Action {
    /// Stop sampling; the program runs on
    Pause,
    /// Sample again
    Resume,
    /// Name this moment, for --time-filter
    Mark,
    /// Say what is being recorded
    Status,
    /// Write what has been recorded so far as a result, and go on
    Snapshot,
    /// End the recording and a launched program, and finish the result
    Stop,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// What to do
    pub action: Action,
    /// The mark's name [default: mark]
    pub name: Option<String>,
    /// The result that the collection is writing; for a detached recording, the result to write
    #[arg(short, long, value_name = "PATH")]
    pub result: Option<PathBuf>,
    /// Which detached recording, when a target has several
    #[arg(long)]
    pub id: Option<String>,
    #[command(flatten)]
    pub targets: TargetOptions,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let control = control(options)?;
    if options.targets.any_named() || options.id.is_some() {
        return detached::run(options, &control, false);
    }
    let mut running = socket::running()?;
    let any_running = !running.is_empty();
    let place = socket::identity(options.result.as_deref().unwrap_or(Path::new(".")));
    let here =
        |collection: &Running| collection.result == place || collection.result.parent() == Some(&place);
    if options.result.is_some() || running.iter().any(here) {
        running.retain(here);
    }
    match &running[..] {
        [] if cfg!(target_os = "linux") => return detached::run(options, &control, any_running),
        [] => bail!("{}", nothing_running(options)),
        [collection] => print(&collection.ask(&control)?)?,
        several if control == Control::Status => {
            for collection in several {
                print(&format!("{}\n{}", collection.result.display(), collection.ask(&control)?))?;
            }
        }
        several => {
            let list: String =
                several.iter().map(|collection| format!("\n  -r {}", collection.result.display())).collect();
            bail!("{} collections are running\nPick one with:{list}", several.len());
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn nothing_running(options: &Options) -> String {
    let which = options.result.as_ref().map(|path| format!(" for {}", path.display())).unwrap_or_default();
    format!(
        "no collection of this user is running{which}\nFor a detached recording, name its target with -t."
    )
}

fn print(text: &str) -> Result<()> {
    crate::read::print_text(printable(text))
}

fn control(options: &Options) -> Result<Control, UsageError> {
    Ok(match (options.action, options.name.as_deref()) {
        (Action::Mark, Some(name))
            if name.is_empty() || name.len() > MAX_MARK_BYTES || name.contains(char::is_control) =>
        {
            return Err(UsageError(format!(
                "a mark's name is one line of 1 to {MAX_MARK_BYTES} bytes\nGive another."
            )));
        }
        (Action::Mark, name) => Control::Mark(name.unwrap_or("mark").to_owned()),
        (_, Some(name)) => {
            return Err(UsageError(format!("only `mark` takes a name\nFor a result, write -r {name}.")));
        }
        (Action::Pause, _) => Control::Pause,
        (Action::Resume, _) => Control::Resume,
        (Action::Status, _) => Control::Status,
        (Action::Snapshot, _) => Control::Snapshot,
        (Action::Stop, _) => Control::Stop,
    })
}
