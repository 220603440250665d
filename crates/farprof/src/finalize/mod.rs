//! Adds names and source to a result: at the end of `collect`, and as `farprof finalize`.

mod debuginfod;
mod needs;
mod options;
mod share;
mod unwind_tables;

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use farprof_log::Logged;
use farprof_profile::{Flaw, ResultFile};
use farprof_remote::Target;
use farprof_report::text::file_name;
use farprof_report::units::counted;
use farprof_symbols::Renamer;
use farprof_wire::log::AnswerOrLine;
use farprof_wire::session::Request;
use farprof_wire::{Module, ModuleKind, file_header, link};

use self::needs::{Needs, Searcher};
pub use self::options::{PlaceOptions, SymbolOptions};
pub use self::share::share_builds;
pub use self::unwind_tables::TableSender;
use crate::UsageError;
use crate::debug_log::TargetLog;
use crate::progress::only_notices;
use crate::read::ResultOptions;
use crate::targets::{self, TargetOptions};
use crate::terminal::say;
use crate::truncation;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    results: ResultOptions,
    #[command(flatten)]
    places: PlaceOptions,
    #[command(flatten)]
    pub targets: TargetOptions,
}

/// A result is only ever appended to, so a failure here leaves it as good as it was.
pub fn after_collect(path: &Path, places: &PlaceOptions) {
    let append = || {
        let file = ResultFile::open(path)?;
        let mut needs = Needs::of(&file)?;
        search_host(&mut needs, &file, places, true)?;
        if needs.additions.is_empty() || file.flaw.is_some() {
            return anyhow::Ok(());
        }
        truncation::check()?;
        let size = file.size() as u64;
        drop(file);
        let mut out = File::options().append(true).open(path)?;
        let written = needs.additions.iter().try_for_each(|chunk| out.write_all(&chunk.0));
        Ok(written.inspect_err(|_| drop(out.set_len(size)))?)
    };
    if let Err(error) = append() {
        say(format_args!("no names were added on the host: {error:#}\nTry again with `farprof finalize`."));
    }
}

fn search_host(
    needs: &mut Needs,
    file: &ResultFile,
    places: &PlaceOptions,
    is_collecting: bool,
) -> Result<()> {
    let fetch = debuginfod::from_environment(is_collecting);
    let records_misses = fetch.is_some() || places.has_host_binaries();
    // A kernel's debug file is hundreds of megabytes: too much to fetch unasked for every run.
    let is_deferred = |module: &Module| is_collecting && module.kind == ModuleKind::Kernel;
    let local = places.host_places();
    for (places, deferred) in [(local.with_fetch(fetch), false), (local, true)] {
        let mut renamer = Renamer::new(places);
        let perform = &mut |task| Ok(renamer.perform(task));
        needs.search_modules(file, &mut Searcher { perform, records_misses }, |module| {
            is_deferred(module) == deferred
        })?;
        if deferred {
            needs.search_sources(&mut Searcher { perform, records_misses })?;
        }
    }
    Ok(())
}

fn search_target(needs: &mut Needs, file: &ResultFile, target: &Target, options: &Options) -> Result<()> {
    let request = Request::Rename(options.places.naming());
    let mut connection = targets::ask(target, &options.targets.connect_options(), &request, only_notices)?;
    let mut log = TargetLog::new(target);
    // The supervisor's start, which would go unread if there is no task for it.
    if farprof_log::is_on()
        && let Ok(AnswerOrLine::<()>::Line(line)) = link::receive(&mut connection.reader)
    {
        log.write(line);
    }
    let perform = &mut |task| {
        let answer = link::send(&mut connection.writer, &task).and_then(|()| {
            loop {
                match link::receive(&mut connection.reader)? {
                    AnswerOrLine::Answer(answer) => break Ok(answer),
                    AnswerOrLine::Line(line) => log.write(line),
                }
            }
        });
        answer.ok_or_log(format_args!("get names from {target}")).with_context(|| {
            format!(
                "the agent on {target} stopped while it read debug data: {}\n\
                 The result is unchanged. Copy the debug files here, and use --search-dir.",
                connection.client.last_words()
            )
        })
    };
    let searcher = &mut Searcher { perform, records_misses: true };
    needs.search_modules(file, searcher, |_| true)?;
    needs.search_sources(searcher)
}

pub fn run(options: &Options) -> Result<ExitCode> {
    options.places.check()?;
    let targets = if options.targets.any_named() { options.targets.list()? } else { Vec::new() };
    if targets.is_empty() && options.places.naming() != Default::default() {
        bail!(UsageError("a `target:` directory needs a target\nAdd --target.".to_owned()));
    }
    for path in options.results.paths()? {
        let (file, name) = (ResultFile::open(&path)?, path.display());
        if file.being_written {
            bail!("{name} is still being recorded\nWait for it to end, or run `farprof control stop`.");
        } else if let Some(Flaw::Damaged { at, cause }) = &file.flaw {
            bail!(
                "{name} is damaged at byte {at}: {cause}\nIt is unchanged, and reports read it up to there."
            );
        }
        let mut needs = Needs::of(&file)?;
        search_host(&mut needs, &file, &options.places, false)?;
        targets.iter().try_for_each(|target| search_target(&mut needs, &file, target, options))?;
        truncation::check()?;
        if !needs.additions.is_empty() {
            replace(file, |file, write| {
                file.chunks().try_for_each(|chunk| write(chunk.bytes()))?;
                needs.additions.iter().try_for_each(|chunk| write(&chunk.0))
            })
            .with_context(|| format!("cannot replace {name}, so it is unchanged"))?;
        }
        say(format_args!("{name}: {}", account(&needs)));
    }
    Ok(ExitCode::SUCCESS)
}

/// `fill` writes the new chunks. Readers see the old result or the new one, whenever this is stopped.
fn replace(
    file: ResultFile,
    fill: impl FnOnce(&ResultFile, &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
) -> Result<()> {
    let path = file.path.canonicalize()?;
    let new = tempfile::Builder::new().prefix(".farprof").tempfile_in(path.parent().unwrap_or(&path))?;
    let mut out = BufWriter::new(new.as_file());
    out.write_all(&file_header())?;
    fill(&file, &mut |chunk| Ok(out.write_all(chunk)?))?;
    out.into_inner().map_err(|error| error.into_error())?.sync_all()?;
    truncation::check()?;
    // Windows cannot replace a file that is mapped.
    drop(file);
    fs::set_permissions(&new, fs::metadata(&path)?.permissions())?;
    new.persist(path)?;
    Ok(())
}

fn account(needs: &Needs) -> String {
    let list = |paths: Vec<&str>| {
        let mut names: Vec<_> = paths.into_iter().map(file_name).collect();
        names.sort_unstable();
        names.dedup();
        if names.len() > 5 { counted(names.len() as u64, "module") } else { names.join(", ") }
    };
    let (improved, unnamed) =
        (list(needs.improved.iter().map(String::as_str).collect()), list(needs.unnamed().collect()));
    let mut text = match (improved.as_str(), needs.added_sources) {
        ("", false) => "found nothing to add".to_owned(),
        ("", true) => "added source text".to_owned(),
        (_, false) => format!("added names for {improved}"),
        (_, true) => format!("added names for {improved}, and source text"),
    };
    if !unnamed.is_empty() {
        text += &format!(
            "\nStill without symbols: {unnamed}. `farprof report modules` says where farprof looked."
        );
    }
    text
}
