//! Gets debug files from the servers in `DEBUGINFOD_URLS`, which learn only build-ids.

use std::env;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use farprof_elf::Elf;
use farprof_log::{Logged, info};
use farprof_symbols::{Fetch, hex};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

use crate::cache::{self, age, prune};
use crate::terminal::say;

/// How long a server has to show that it is there.
const GREETING_PATIENCE: Duration = Duration::from_secs(5);
/// How long a download may be silent. A server unpacks a whole package before the first byte, which can
/// take a minute. elfutils' client waits as long.
const PATIENCE: Duration = Duration::from_secs(90);
/// A server is left out once so many downloads in a row have stalled or broken off.
const MAX_FAILURES: u32 = 3;
/// How long the end of a `collect` believes that no server has a file.
const MISS_LIFETIME: Duration = Duration::from_secs(600);
const MAX_BYTES: u64 = 16 << 30;
const SECOND: Duration = Duration::from_secs(1);
const BLOCK_BYTES: usize = 64 << 10;

struct Server {
    url: String,
    has_answered: bool,
    /// Downloads in a row that stalled or broke off.
    failures: u32,
}

/// What a request for one file came to.
enum Answer {
    Found,
    Missing,
    /// An HTTP status other than 404, which says nothing of other files.
    Refused(u16),
}

struct Client {
    servers: Mutex<Vec<Server>>,
    cache: PathBuf,
    /// Where gdb and perf keep what they have fetched. It is only read.
    stock_caches: Vec<PathBuf>,
    agent: ureq::Agent,
    headers: Vec<(String, String)>,
    greeting_patience: Duration,
    patience: Duration,
    max_bytes: u64,
    trusts_misses: bool,
}

/// `None` unless the user has named a server.
pub fn from_environment(trusts_misses: bool) -> Option<Fetch> {
    let servers = env::var("DEBUGINFOD_URLS").ok()?;
    // Newer clients take signature policies, such as `ima:enforcing`, among the addresses.
    let servers = servers.split_whitespace().filter(|word| !word.starts_with("ima:"));
    let servers: Vec<_> = servers
        .map(|url| Server { url: url.trim_end_matches('/').to_owned(), has_answered: false, failures: 0 })
        .collect();
    servers.first()?;
    let number = |name| env::var(name).ok()?.trim().parse::<i64>().ok();
    // As for elfutils' client, zero or less means no limit.
    let limit = |name| Some(u64::try_from(number(name)?).ok().filter(|number| *number > 0));
    let timeout = limit("DEBUGINFOD_TIMEOUT")
        .map(|seconds| seconds.map(|seconds| Duration::from_secs(seconds.min(u32::MAX.into()))));
    let home = env::home_dir().unwrap_or_default();
    let caches = cache::of_user();
    let headers = cache::path_in("DEBUGINFOD_HEADERS_FILE")
        .and_then(|file| crate::text_file::read(file).ok())
        .unwrap_or_default();
    let headers = headers.lines().filter_map(|line| line.split_once(':'));
    let client = Client {
        servers: Mutex::new(servers),
        cache: cache::path_in("DEBUGINFOD_CACHE_PATH")
            .map_or(caches.join("farprof/debuginfod"), |cache| cache.join("farprof")),
        stock_caches: cache::path_in("DEBUGINFOD_CACHE_PATH")
            .map_or(vec![home.join(".debuginfod_client_cache"), caches.join("debuginfod_client")], |cache| {
                vec![cache]
            }),
        agent: agent(),
        headers: headers.map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned())).collect(),
        greeting_patience: timeout.flatten().unwrap_or(GREETING_PATIENCE),
        patience: timeout.map_or(PATIENCE, |limit| limit.unwrap_or(Duration::MAX)),
        max_bytes: limit("DEBUGINFOD_MAXSIZE").flatten().unwrap_or(MAX_BYTES),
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

fn silent_for(time: Duration) -> anyhow::Error {
    anyhow!("it was silent for {} s\nDEBUGINFOD_TIMEOUT=SECONDS waits longer.", time.as_secs())
}

fn has_build_id(file: &Path, build_id: &[u8]) -> bool {
    File::open(file).is_ok_and(|file| Elf::open(&file).is_ok_and(|elf| elf.build_id == build_id))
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
        let (miss, asked) = (
            directory.join("miss"),
            Vec::from_iter(servers.iter().map(|server| shown(&server.url))).join(" "),
        );
        if self.trusts_misses
            && age(&miss).is_some_and(|age| age < MISS_LIFETIME)
            && fs::read(&miss).is_ok_and(|text| text == asked.as_bytes())
        {
            info!("debuginfod is not asked for {id}, which it lacked a short while ago");
            return None;
        }
        let (mut found, mut all_lack_it) = (false, !servers.is_empty());
        servers.retain_mut(|server| {
            if found {
                return true;
            }
            let name = shown(&server.url).to_owned();
            let answer = self.greet(server).and_then(|()| self.download(&server.url, build_id, &directory));
            server.failures = if answer.is_ok() { 0 } else { server.failures + 1 };
            all_lack_it &= matches!(answer, Ok(Answer::Missing));
            match answer {
                Ok(Answer::Found) => found = true,
                Ok(Answer::Missing) => info!("a debuginfod server lacks {id}"),
                Ok(Answer::Refused(status)) => {
                    say(format_args!(
                        "debuginfod server {name} gave HTTP status {status} for debug file {id}"
                    ));
                }
                Err(error) if server.has_answered && server.failures < MAX_FAILURES => {
                    say(format_args!(
                        "debug file {id} did not come from debuginfod server {name}: {error:#}"
                    ));
                }
                Err(error) => {
                    say(format_args!("debuginfod server {name} is left out of this run: {error:#}"));
                    return false;
                }
            }
            true
        });
        if all_lack_it {
            fs::create_dir_all(&directory)
                .and_then(|()| fs::write(miss, asked))
                .ok_or_log("write to the debuginfod cache");
        }
        found.then(|| directory.join("debuginfo"))
    }

    /// Tells a server that is down from one that is slow to unpack, with a request that takes no work.
    /// To connect is not enough: the kernel does that for a server that never accepts.
    fn greet(&self, server: &mut Server) -> Result<()> {
        if !server.has_answered && !server.url.starts_with("file://") {
            let request = self.agent.head(format!("{}/", server.url));
            let limit = Some(self.greeting_patience);
            match request.config().timeout_global(limit).max_redirects(0).build().call() {
                Ok(_) | Err(ureq::Error::StatusCode(_)) => {}
                Err(ureq::Error::Timeout(_)) => return Err(silent_for(self.greeting_patience)),
                // Its own message would quote the address, which may hold a password.
                Err(ureq::Error::BadUri(_)) => bail!("it is not an http, https or file address"),
                Err(error) => return Err(error.into()),
            }
        }
        server.has_answered = true;
        Ok(())
    }

    fn download(&self, server: &str, build_id: &[u8], directory: &Path) -> Result<Answer> {
        let id = hex(build_id);
        let blocks = self.request(format!("{server}/buildid/{id}/debuginfo"));
        let cannot_write = || format!("cannot write to {}", directory.display());
        let (mut file, mut size, mut started) = (None, 0, Some(Instant::now()));
        loop {
            // Whether it waits for the first block or reads many, a fetch that takes a second is announced.
            if started.take_if(|started| started.elapsed() >= SECOND).is_some() {
                say(format_args!("fetching debug file {id} from {}", shown(server)));
            }
            let wait = if started.is_some() { SECOND } else { self.patience };
            let block = match blocks.recv_timeout(wait) {
                Ok(Ok(block)) => block,
                Ok(Err(error)) => match error.downcast_ref() {
                    Some(&ureq::Error::StatusCode(status)) => return Ok(Answer::Refused(status)),
                    _ => return Err(error),
                },
                Err(_) if started.is_some() => continue,
                Err(_) => return Err(silent_for(self.patience)),
            };
            if block.is_empty() {
                break;
            }
            size += block.len() as u64;
            if size > self.max_bytes {
                say(format_args!("debug file {id} is left out: it is larger than DEBUGINFOD_MAXSIZE"));
                return Ok(Answer::Missing);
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
        let Some(file) = file else { return Ok(Answer::Missing) };
        ensure!(has_build_id(file.path(), build_id), "what it sent for build {id} is not that build");
        file.persist(directory.join("debuginfo")).with_context(cannot_write)?;
        Ok(Answer::Found)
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
                .set_modified(std::time::SystemTime::now() - cache::UNUSED / 7 * days)
                .unwrap();
        }
        prune(cache.path());
        assert_eq!(files.map(|(file, _)| cache.path().join(file).exists()), [false, true, true, true]);
    }
}
