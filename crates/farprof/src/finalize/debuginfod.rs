//! Gets debug files from the servers in `DEBUGINFOD_URLS`, which learn only build-ids.

use std::env;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use farprof_elf::Elf;
use farprof_symbols::{Fetch, hex};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

use crate::terminal::say;

/// A server that is silent for this long is not asked again in this run.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long the end of a `collect` believes that no server has a file.
const MISS_LIFETIME: Duration = Duration::from_secs(600);
/// A build that nobody has asked for in this long leaves the cache, as it does elfutils' cache.
const UNUSED: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const MAX_BYTES: u64 = 16 << 30;
const BLOCK_BYTES: usize = 64 << 10;

struct Client {
    servers: Mutex<Vec<String>>,
    cache: PathBuf,
    /// Where gdb and perf keep what they have fetched. It is only read.
    stock_caches: Vec<PathBuf>,
    agent: ureq::Agent,
    headers: Vec<(String, String)>,
    patience: Duration,
    max_bytes: u64,
    trusts_misses: bool,
}

/// `None` unless the user has named a server.
pub fn from_environment(trusts_misses: bool) -> Option<Fetch> {
    let servers = env::var("DEBUGINFOD_URLS").ok()?;
    // Newer clients take signature policies, such as `ima:enforcing`, among the addresses.
    let servers = servers.split_whitespace().filter(|word| !word.starts_with("ima:"));
    let servers: Vec<_> = servers.map(|url| url.trim_end_matches('/').to_owned()).collect();
    servers.first()?;
    let path = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let number = |name| env::var(name).ok()?.trim().parse::<u64>().ok().filter(|number| *number > 0);
    let home = env::home_dir().unwrap_or_default();
    let caches =
        path("XDG_CACHE_HOME").or_else(|| path("LOCALAPPDATA")).unwrap_or_else(|| home.join(".cache"));
    let headers = path("DEBUGINFOD_HEADERS_FILE")
        .and_then(|file| crate::text_file::read(file).ok())
        .unwrap_or_default();
    let headers = headers.lines().filter_map(|line| line.split_once(':'));
    let client = Client {
        servers: Mutex::new(servers),
        cache: path("DEBUGINFOD_CACHE_PATH")
            .map_or(caches.join("farprof/debuginfod"), |cache| cache.join("farprof")),
        stock_caches: path("DEBUGINFOD_CACHE_PATH")
            .map_or(vec![home.join(".debuginfod_client_cache"), caches.join("debuginfod_client")], |cache| {
                vec![cache]
            }),
        agent: agent(),
        headers: headers.map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned())).collect(),
        patience: number("DEBUGINFOD_TIMEOUT").map_or(PATIENCE, Duration::from_secs),
        max_bytes: number("DEBUGINFOD_MAXSIZE").unwrap_or(MAX_BYTES),
        trusts_misses,
    };
    prune(&client.cache);
    Some(Box::new(move |build_id| Some((client.fetch(build_id)?, format!("debuginfod:{}", hex(build_id))))))
}

fn agent() -> ureq::Agent {
    #[cfg(windows)]
    let tls = TlsConfig::builder().provider(TlsProvider::NativeTls);
    #[cfg(not(windows))]
    #[allow(deprecated, reason = "ring lacks only post-quantum key exchange, and is far quicker to build")]
    let tls = TlsConfig::builder()
        .provider(TlsProvider::Rustls)
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    let tls = tls.root_certs(RootCerts::PlatformVerifier).build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("farprof/", env!("CARGO_PKG_VERSION")))
        .build()
        .into()
}

/// A server's address without its password.
fn shown(server: &str) -> &str {
    server.rsplit('@').next().unwrap_or(server)
}

fn has_build_id(file: &Path, build_id: &[u8]) -> bool {
    File::open(file).is_ok_and(|file| Elf::open(&file).is_ok_and(|elf| elf.build_id == build_id))
}

fn age(file: &Path) -> Option<Duration> {
    fs::metadata(file).and_then(|about| about.modified()).ok()?.elapsed().ok()
}

fn prune(cache: &Path) {
    let entries = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
    for build in entries(cache) {
        let is_ours = build.file_name().as_encoded_bytes().iter().all(u8::is_ascii_hexdigit);
        let newest = entries(&build.path()).map(|file| age(&file.path()).unwrap_or_default()).min();
        if is_ours && newest.is_some_and(|age| age > UNUSED) {
            let _ = fs::remove_dir_all(build.path());
        }
    }
}

impl Client {
    fn fetch(&self, build_id: &[u8]) -> Option<PathBuf> {
        let id = hex(build_id);
        let directory = self.cache.join(&id);
        // It fails for a build that is not in the cache.
        let _ = fs::write(directory.join("used"), "\n");
        let mut cached = [&self.cache]
            .into_iter()
            .chain(&self.stock_caches)
            .map(|cache| cache.join(&id).join("debuginfo"));
        if let Some(file) = cached.find(|file| has_build_id(file, build_id)) {
            return Some(file);
        }
        let mut servers = self.servers.lock().unwrap_or_else(PoisonError::into_inner);
        // The marker lists the servers that were asked, so that a new one is.
        let (miss, asked) =
            (directory.join("miss"), Vec::from_iter(servers.iter().map(|server| shown(server))).join(" "));
        if self.trusts_misses
            && age(&miss).is_some_and(|age| age < MISS_LIFETIME)
            && fs::read(&miss).is_ok_and(|text| text == asked.as_bytes())
        {
            return None;
        }
        let (mut found, count) = (false, servers.len());
        servers.retain(|server| {
            let outcome = if found { Ok(true) } else { self.download(server, build_id, &directory) };
            let outcome = outcome.map_err(|error| {
                say(format_args!("debuginfod server {} is left out of this run: {error:#}", shown(server)))
            });
            outcome.map(|has_it| found = has_it).is_ok()
        });
        if !found && count > 0 && servers.len() == count {
            let _ = fs::create_dir_all(&directory).and_then(|()| fs::write(miss, asked));
        }
        found.then(|| directory.join("debuginfo"))
    }

    /// Says whether the server had the file. An error means that it cannot be relied on.
    fn download(&self, server: &str, build_id: &[u8], directory: &Path) -> Result<bool> {
        let id = hex(build_id);
        let blocks = self.request(format!("{server}/buildid/{id}/debuginfo"));
        let cannot_write = || format!("cannot write to {}", directory.display());
        let (mut file, mut size, mut started) = (None, 0, Some(Instant::now()));
        loop {
            let silent = || {
                anyhow!(
                    "it was silent for {} s\nDEBUGINFOD_TIMEOUT=SECONDS waits longer.",
                    self.patience.as_secs()
                )
            };
            let block = blocks.recv_timeout(self.patience).map_err(|_| silent())??;
            if block.is_empty() {
                break;
            }
            size += block.len() as u64;
            if size > self.max_bytes {
                say(format_args!("debug file {id} is left out: it is larger than DEBUGINFOD_MAXSIZE"));
                return Ok(false);
            }
            if started.take_if(|started| started.elapsed().as_secs() >= 1).is_some() {
                say(format_args!("fetching debug file {id} from {}", shown(server)));
            }
            let file = match &mut file {
                Some(file) => file,
                None => file.insert(
                    fs::create_dir_all(directory)
                        .and_then(|()| tempfile::NamedTempFile::new_in(directory))
                        .with_context(cannot_write)?,
                ),
            };
            file.write_all(&block).with_context(cannot_write)?;
        }
        let Some(file) = file else { return Ok(false) };
        ensure!(has_build_id(file.path(), build_id), "what it sent for build {id} is not that build");
        file.persist(directory.join("debuginfo")).with_context(cannot_write)?;
        Ok(true)
    }

    /// The body in blocks, then an empty one. It comes through a thread so that one time limit
    /// covers a stall at any stage, without limiting how long a large file may take.
    fn request(&self, url: String) -> mpsc::Receiver<Result<Vec<u8>>> {
        let request = self
            .headers
            .iter()
            .fold(self.agent.get(&url), |request, (name, value)| request.header(name, value));
        let open = move || -> Result<Box<dyn Read>> {
            if let Some(path) = url.strip_prefix("file://") {
                return Ok(File::open(path).map_or(Box::new(std::io::empty()), |file| Box::new(file)));
            }
            match request.call() {
                Err(ureq::Error::StatusCode(404)) => Ok(Box::new(std::io::empty())),
                // Its own message would quote the address, which may hold a password.
                Err(ureq::Error::BadUri(_)) => Err(anyhow!("it is not an http, https or file address")),
                response => Ok(Box::new(response?.into_body().into_reader())),
            }
        };
        let (sender, blocks) = mpsc::sync_channel(16);
        std::thread::spawn(move || {
            let pump = || {
                let mut body = open()?;
                loop {
                    let mut block = vec![0; BLOCK_BYTES];
                    let length = body.read(&mut block)?;
                    block.truncate(length);
                    if length == 0 || sender.send(Ok(block)).is_err() {
                        return Ok(Vec::new());
                    }
                }
            };
            let _ = sender.send(pump());
        });
        blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_builds_that_went_unused_are_pruned() {
        let cache = tempfile::tempdir().unwrap();
        let files = [("aa/debuginfo", 8), ("bb/debuginfo", 8), ("bb/used", 6), ("notes/old", 8)];
        for (file, days) in files {
            let path = cache.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            File::create(path)
                .unwrap()
                .set_modified(std::time::SystemTime::now() - UNUSED / 7 * days)
                .unwrap();
        }
        prune(cache.path());
        assert_eq!(files.map(|(file, _)| cache.path().join(file).exists()), [false, true, true, true]);
    }
}
