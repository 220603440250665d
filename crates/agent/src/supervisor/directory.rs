//! Where the supervisor keeps pushed programs and detached recordings.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;

use anyhow::Context;
use farprof_log::Logged;

/// A new private directory, which is removed with all in it unless it is kept.
pub fn create(parent: &str, prefix: &str) -> anyhow::Result<tempfile::TempDir> {
    let mut refusals = Vec::new();
    let made = farprof_sys::directories::private().find_map(|base| {
        let parent = base.join(parent);
        let made = DirBuilder::new().mode(0o700).recursive(true).create(&parent);
        made.and_then(|()| tempfile::Builder::new().prefix(prefix).tempdir_in(parent))
            .logged(format_args!("make a directory in {}", base.display()))
            .map_err(|error| refusals.push(error.to_string()))
            .ok()
    });
    made.with_context(|| {
        format!(
            "cannot make a private directory: {}\nName a writable one with --target-install-dir.",
            refusals.join("; ")
        )
    })
}
