//! The summary's part for I/O: which files, sockets and pipes, how slowly, and who asked.

use farprof_profile::{AllocationSite, Place, Profile, Query, Value, is_library};
use farprof_wire::Unit;
use farprof_wire::io::*;
use serde::Serialize;

use crate::figures::{Figures, only, write_sites};
use crate::units::{percent, quantity};
use crate::{Output, Result};

const LISTED_OBJECTS: usize = 8;
const LISTED_SITES: usize = 5;
/// Besides the standard libraries of C, C++ and Rust, what stands between a program and its calls.
const WRAPPERS: [&str; 12] = [
    "syscall.",
    "internal/",
    "os.",
    "io.",
    "net.",
    "bufio.",
    "fmt.",
    "io_uring_",
    "__io_uring_",
    "Java_",
    "java.",
    "sun.nio.",
];
/// No storage lies behind these.
const NOT_STORED: [&str; 4] = ["/dev/", "/proc/", "/sys/", "/memfd:"];

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Io<'a> {
    objects: Figures,
    ops: Figures,
    /// From the quickest class to the slowest.
    latencies: Figures,
    devices: Figures,
    file_bytes_read: u64,
    /// The least that the cache served of those: the rest was fetched from storage meanwhile.
    file_bytes_from_cache: u64,
    calls_with_inferred_stack: u64,
    by_bytes: Vec<AllocationSite<'a>>,
    by_time: Vec<AllocationSite<'a>>,
}

fn is_wrapper(place: &Place) -> bool {
    is_library(place)
        || place.module.starts_with("libpthread")
        || WRAPPERS.iter().any(|start| place.function.starts_with(start))
}

impl<'a> Io<'a> {
    pub fn of(profile: &'a Profile, query: &Query) -> Result<Option<Self>> {
        if profile.metric(IO_BYTES).is_none() {
            return Ok(None);
        }
        let by = |keys: &[&str], metrics: &[&str]| Figures::of(profile, query, keys, metrics);
        let all = [IO_BYTES, IO_COUNT, IO_TIME, STORAGE_BYTES];
        let (objects, ops) = (by(&[IO_OBJECT, IO_OP], &all)?, by(&[IO_OP], &all)?);
        let is_file_read = |keys: &[Value]| match keys {
            [Value::Text(object), op] if *op == READ.into() => {
                object.starts_with('/') && !NOT_STORED.iter().any(|start| object.starts_with(start))
            }
            _ => false,
        };
        let file_bytes_read =
            objects.rows.iter().filter(|row| is_file_read(&row.0)).map(|row| row.1[0]).sum::<u64>();
        let by_op = by(&[IO_OP], &[STORAGE_BYTES, DEVICE_BYTES])?;
        let fetched = by_op.rows.iter().filter(|row| row.0[0] == READ.into()).flat_map(|row| &row.1).max();
        let mut latencies = by(&[IO_LATENCY], &[IO_COUNT, IO_TIME])?;
        latencies.rows.sort_by_key(|(keys, _)| LATENCIES.iter().position(|class| keys[0] == class.1.into()));
        let sites = |metric| -> Result<_> {
            let mut sites = profile.sites_outside(&only(query, &[metric]), is_wrapper)?;
            sites.truncate(LISTED_SITES);
            Ok(sites)
        };
        Ok(Some(Self {
            objects: objects.keep_leading(query.limit.filter(|limit| *limit > 0).unwrap_or(LISTED_OBJECTS)),
            ops,
            latencies,
            devices: by(&[IO_DEVICE, IO_OP], &[DEVICE_BYTES, DEVICE_COUNT, DEVICE_TIME])?
                .keep_leading(LISTED_OBJECTS),
            file_bytes_read,
            file_bytes_from_cache: file_bytes_read.saturating_sub(fetched.copied().unwrap_or(0)),
            calls_with_inferred_stack: by(&[IO_STACK], &[IO_COUNT])?.rows.first().map_or(0, |row| row.1[0]),
            by_bytes: sites(IO_BYTES)?,
            by_time: sites(IO_TIME)?,
        }))
    }

    pub fn write(&self, output: &mut Output) -> Result<()> {
        let (calls, time) = (self.latencies.total(IO_COUNT), self.latencies.total(IO_TIME));
        let ops = self.ops.rows.iter().filter(|(_, values)| values[0] > 0 || values[1] > 0).map(
            |(keys, values)| {
                let bytes = if values[0] > 0 {
                    format!(" {}", quantity(Unit::Bytes, values[0]))
                } else {
                    String::new()
                };
                format!("{} {}{bytes}", quantity(Unit::Count, values[1]), keys[0])
            },
        );
        output.paragraph("Calls", &ops.collect::<Vec<_>>().join(", "))?;
        if self.file_bytes_read > 0 {
            let (cached, read) = (self.file_bytes_from_cache, self.file_bytes_read);
            let least = if cached == read { "" } else { "at least " };
            let (share, bytes) = (percent(cached, read), quantity(Unit::Bytes, read));
            output.paragraph("Cache", &format!("served {least}{share} of the {bytes} read from files"))?;
        }
        self.objects.write(output, &["Object", "Op"])?;
        self.latencies.write(output, &["Latency"])?;
        self.devices.write(output, &["Device", "Op"])?;
        let bytes = self.ops.total(IO_BYTES);
        write_sites(output, [IO_BYTES, "Asked for by"], Unit::Bytes, bytes, &self.by_bytes)?;
        write_sites(output, [IO_TIME, "Asked for by"], Unit::Nanoseconds, time, &self.by_time)?;
        if self.calls_with_inferred_stack > calls / 100 {
            let share = percent(self.calls_with_inferred_stack, calls);
            let text =
                format!("{share} of calls have the stacks of others that were made from the same place.");
            output.paragraph("Inferred", &text)?;
        }
        Ok(())
    }
}
