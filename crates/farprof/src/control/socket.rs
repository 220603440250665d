//! How `farprof control` reaches a running `collect`: a socket in a directory that only this user can enter.

use std::io;
#[cfg(unix)]
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use farprof_wire::link::{receive, send};
use farprof_wire::session::Control;
#[cfg(windows)]
use uds_windows::{UnixListener, UnixStream};

/// The text for stdout, or an error.
pub type Reply = Result<String, String>;

/// The same for every terminal and job of the user, which TMPDIR and XDG_RUNTIME_DIR are not.
#[cfg(unix)]
fn directory() -> Result<PathBuf> {
    use std::os::unix::fs::{DirBuilderExt, MetadataExt};

    let user = rustix::process::geteuid().as_raw();
    let path = PathBuf::from(format!("/tmp/farprof-control-{user}"));
    let made = std::fs::DirBuilder::new().mode(0o700).create(&path);
    let found = path.symlink_metadata().or_else(|error| made.and(Err(error)));
    let found = found.with_context(|| format!("cannot make {}", path.display()))?;
    anyhow::ensure!(
        found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0,
        "{} is not private to this user\nRemove it.",
        path.display()
    );
    Ok(path)
}

/// Windows keeps this inside the user's profile.
#[cfg(windows)]
fn directory() -> Result<PathBuf> {
    let path = Path::new(&std::env::var_os("LOCALAPPDATA").context("LOCALAPPDATA is not set")?)
        .join("farprof-control");
    std::fs::create_dir_all(&path)?;
    Ok(path)
}

/// The same for every spelling of a result's path. A rotating collection's name is no file.
pub fn identity(result: &Path) -> PathBuf {
    let resolved = || Some(result.with_file_name(".").canonicalize().ok()?.join(result.file_name()?));
    result.canonicalize().ok().or_else(resolved).unwrap_or_else(|| result.to_owned())
}

pub struct Listener {
    socket: PathBuf,
    /// Read-locked while a request is being answered.
    answering: Arc<RwLock<()>>,
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.socket);
        drop(self.answering.write());
    }
}

/// Passes each request to `deliver`, with where to send its reply.
pub fn listen(
    result: &Path,
    deliver: impl Fn(Control, Sender<Reply>) + Clone + Send + 'static,
) -> Result<Listener> {
    let name = format!("{}-{}", std::process::id(), SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
    let socket = directory()?.join(name);
    let listener = UnixListener::bind(&socket)?;
    let answering = Arc::<RwLock<()>>::default();
    let (greeting, shared) = (identity(result).display().to_string(), answering.clone());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let (greeting, deliver, answering) = (greeting.clone(), deliver.clone(), shared.clone());
            thread::spawn(move || -> io::Result<()> {
                send(&client, &greeting)?;
                let control = receive(&client)?;
                let _answering = answering.read();
                let (sender, reply) = channel();
                deliver(control, sender);
                send(&client, &reply.recv().unwrap_or_else(|_| Err("the collection has ended".to_owned())))
            });
        }
    });
    Ok(Listener { socket, answering })
}

pub struct Running {
    pub result: PathBuf,
    socket: UnixStream,
}

impl Running {
    pub fn ask(&self, control: &Control) -> Result<String> {
        self.socket.set_read_timeout(None)?;
        let reply: io::Result<Reply> = send(&self.socket, control).and_then(|()| receive(&self.socket));
        reply.ok().context("the collection ended before it answered")?.map_err(anyhow::Error::msg)
    }
}

/// This user's collections.
pub fn running() -> Result<Vec<Running>> {
    let greet = |entry: std::fs::DirEntry| {
        let socket = UnixStream::connect(entry.path()).inspect_err(|error| {
            // A killed collection leaves its socket behind. A new one refuses too, for an instant.
            let age =
                entry.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
            if error.kind() == io::ErrorKind::ConnectionRefused && age > Some(Duration::from_secs(60)) {
                let _ = std::fs::remove_file(entry.path());
            }
        });
        // A suspended collection never greets.
        let socket =
            socket.ok().filter(|socket| socket.set_read_timeout(Some(Duration::from_secs(5))).is_ok())?;
        Some(Running { result: receive::<String>(&socket).ok()?.into(), socket })
    };
    Ok(std::fs::read_dir(directory()?)?.flatten().filter_map(greet).collect())
}
