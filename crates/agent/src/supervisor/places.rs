//! The directories that the user named as `target:DIR`.

use anyhow::anyhow;
use farprof_wire::collector::Naming;

use super::launcher::expand_home;

/// Expands `~`, which no shell does after `target:`. Fails if a directory cannot be reached.
pub fn resolve(naming: &mut Naming) -> anyhow::Result<()> {
    let lists = [&mut naming.search_dirs, &mut naming.source_dirs, &mut naming.sysroots];
    let mut outcome = Ok(());
    for directory in lists.into_iter().flatten() {
        let path = expand_home(directory.as_bytes());
        outcome = outcome.and(path.metadata().map(drop).map_err(|error| {
            anyhow!("cannot search target:{directory}: {error}\nCorrect it, or leave out `target:` if it is on the host.")
        }));
        *directory = path.to_string_lossy().into_owned();
    }
    outcome
}
