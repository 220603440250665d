//! The options that say where debug files and sources are.

use std::path::PathBuf;

use farprof_symbols::{Places, Root};
use farprof_wire::collector::Naming;

use crate::UsageError;

const ON_TARGET: &str = "target:";

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Symbols")]
pub struct PlaceOptions {
    /// Look in DIR, and below it, for binaries and debug files. `target:DIR` is on the target.
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    pub search_dir: Vec<String>,
    /// Look in DIR, and below it, for source files. `target:DIR` is on the target.
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    pub source_dir: Vec<String>,
    /// DIR is an unstripped copy of the target's file system. `target:DIR` is on the target.
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    pub sysroot: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Side {
    /// On the target, then on the host for what is still missing.
    #[default]
    Target,
    /// Only on the host. The target reads no symbol tables or debug data.
    Host,
}

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Symbols")]
pub struct SymbolOptions {
    #[command(flatten)]
    pub places: PlaceOptions,
    /// Where functions are named.
    #[arg(long, value_name = "WHERE", default_value = "target")]
    pub symbols: Side,
    /// Leave source text and machine code out of the result.
    #[arg(long)]
    pub no_sources: bool,
}

fn on_host(directories: &[String]) -> Vec<PathBuf> {
    directories.iter().filter(|path| !path.starts_with(ON_TARGET)).map(PathBuf::from).collect()
}

fn on_target(directories: &[String]) -> Vec<String> {
    directories.iter().filter_map(|path| path.strip_prefix(ON_TARGET)).map(str::to_owned).collect()
}

impl PlaceOptions {
    /// Refuses a directory that the host lacks, before a run is spent on a typing mistake.
    pub fn check(&self) -> Result<(), UsageError> {
        let options = [
            ("--search-dir", &self.search_dir),
            ("--source-dir", &self.source_dir),
            ("--sysroot", &self.sysroot),
        ];
        for (option, directories) in options {
            if let Some(missing) = on_host(directories).iter().find(|path| !path.exists()) {
                let missing = missing.display();
                let text = format!(
                    "{option} {missing} does not exist on this machine\nFor a directory on the target, write {ON_TARGET}{missing}."
                );
                return Err(UsageError(text));
            }
        }
        Ok(())
    }

    pub fn naming(&self) -> Naming {
        Naming {
            search_dirs: on_target(&self.search_dir),
            source_dirs: on_target(&self.source_dir),
            sysroots: on_target(&self.sysroot),
            ..Naming::default()
        }
    }

    /// Whether the user has named any place on the host that may hold debug files.
    pub(super) fn has_host_binaries(&self) -> bool {
        !on_host(&self.search_dir).is_empty() || !on_host(&self.sysroot).is_empty()
    }

    pub fn host_places(&self) -> Places {
        let sysroots = on_host(&self.sysroot);
        let roots = sysroots.iter().map(|path| Root::sysroot(path)).chain([Root::installed_debug_files()]);
        Places::on_host(roots.collect(), on_host(&self.search_dir), on_host(&self.source_dir))
    }
}

impl SymbolOptions {
    pub fn naming(&self) -> Naming {
        Naming {
            on_host_only: self.symbols == Side::Host,
            no_sources: self.no_sources,
            host_has_files: self.places.has_host_binaries(),
            ..self.places.naming()
        }
    }
}
