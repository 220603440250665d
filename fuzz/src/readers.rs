//! Takes bytes through to reports and exports.

use std::fs::File;
use std::io::{self, Write};

use farprof_import::{Import, Input, Origin, Stamp};
use farprof_profile::{Comparison, Profile, Query, Side};
use farprof_report::*;
use farprof_symbols::Places;

use crate::SCRATCH;

type Reader = fn(&Profile, &Query, &mut Output) -> Result<()>;

pub const READERS: &[Reader] = &[
    write_summary,
    write_hotspots,
    write_top_down,
    write_bottom_up,
    write_callers,
    write_source,
    write_assembly,
    write_timeline,
    write_waits,
    write_modules,
    write_loops,
    write_latency,
    write_data,
    write_uarch,
    |profile, query, output| write_llvm_sample(profile, query, output.out),
    |profile, query, output| write_folded(profile, query, output.out),
    |profile, query, output| write_flame_graph(profile, query, output.out),
    |profile, query, output| write_pprof(profile, query, output.out),
    |profile, query, output| write_firefox(profile, query, output.out),
    |profile, query, output| write_trace(profile, query, output.out),
    |profile, query, _| write_parquet(profile, query, &mut io::sink()),
    |profile, query, output| profile.write_excerpt(query, output.out),
    |profile, query, output| {
        let [before, after] =
            [Query::default(), query.clone()].map(|query| Side { runs: vec![profile], query });
        Ok(write_diff(&Comparison::new(before, after)?.table()?, output)?)
    },
];

const QUERIES: [&[(&str, &str)]; 8] = [
    &[],
    &[("function", "main")],
    &[("time-filter", "0.001:0.5")],
    &[("group-by", "thread,cpu")],
    &[("group-by", "source-line"), ("sort", "total")],
    &[("group-by", "host,process,address"), ("no-inline", "")],
    &[("filter", "module!=libc*"), ("filter", "thread=*")],
    &[("metric", "samples"), ("limit", "3")],
];

/// The profile before must have been dropped, since it maps the same file.
pub fn open(result: &[u8]) -> farprof_profile::Result<Profile> {
    let path = SCRATCH.join("result");
    // Some file systems flush a file that is emptied and written again.
    let _ = std::fs::remove_file(&path);
    std::fs::write(&path, result).unwrap();
    Profile::open(&[path])
}

/// Runs one of [`READERS`]. `manner` picks its query, format and width.
pub fn read(profile: &Profile, reader: u8, manner: u8, out: &mut dyn Write) -> Result<()> {
    let manner = usize::from(manner);
    let query = Query::from_pairs(QUERIES[manner % QUERIES.len()].iter().copied())?;
    let format = [Format::Text, Format::Text, Format::Csv, Format::Json][manner >> 3 & 3];
    let width = [None, Some(1), Some(40), Some(100)][manner >> 5 & 3];
    READERS[usize::from(reader) % READERS.len()](
        profile,
        &query,
        &mut Output { width, ..Output::plain(out, format) },
    )
}

/// Keeps an import from reading this machine's kernel symbols, which is slow.
struct Elsewhere;

impl Origin for Elsewhere {
    fn file(&mut self, _: &str, _: Stamp) -> Option<File> {
        None
    }

    fn kallsyms(&mut self) -> Option<File> {
        None
    }
}

/// Whatever an import writes must be a result that can be read.
pub fn import(bytes: &[u8]) {
    let (run, started, records, folded_metric) = Default::default();
    let (places, mut result) = (Places::on_host(Vec::new(), Vec::new(), Vec::new()), Vec::new());
    let origin: Option<&mut dyn Origin> = Some(&mut Elsewhere);
    let import = Import { run, started, records, places, origin, no_sources: false, folded_metric };
    if Input::of_stream(bytes).and_then(|input| import.write(input, &mut result)).is_ok() {
        let profile = open(&result).unwrap();
        read(&profile, 0, 0, &mut io::sink()).unwrap();
        let [reader, manner, ..] = crc32fast::hash(bytes).to_le_bytes();
        let _ = read(&profile, reader, manner, &mut io::sink());
    }
}
