//! A perf map and a jitdump, each read while it grows and after it is written anew.
#![no_main]

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use farprof_fuzz::{SCRATCH, fixture, sow};
use farprof_runtimes::jit::symbol_file::{Dump, Format, SymbolFile};

const SEED_BYTES: usize = 12 << 10;

/// The start and the end of both files, as Node.js writes them.
fn seeds() -> Vec<Vec<u8>> {
    let mut node = Command::new("node");
    node.args(["--perf-prof", "--perf-basic-prof"]).arg(fixture("runtimes/split.js"));
    let mut node = node.current_dir(&*SCRATCH).spawn().unwrap();
    assert!(node.wait().unwrap().success());
    let paths =
        [format!("/tmp/perf-{}.map", node.id()).into(), SCRATCH.join(format!("jit-{}.dump", node.id()))];
    let [map, dump] = paths.map(|path| (fs::read(&path).unwrap(), fs::remove_file(path)).0);
    let (header, mut records) = dump.split_at(40);
    let first = [header, &records[..SEED_BYTES]].concat();
    while records.len() > SEED_BYTES {
        records = &records[u32::from_le_bytes(*records[4..].first_chunk().unwrap()) as usize..];
    }
    vec![map[..1000].to_vec(), map[map.len() - 1000..].to_vec(), first, [header, records].concat()]
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |bytes: &[u8]| {
    let file = tempfile::tempfile().unwrap();
    for format in [Format::Map, Format::Dump(Dump::default())] {
        let mut symbols = SymbolFile::new(file.try_clone().unwrap(), format);
        for contents in [&bytes[..bytes.len() / 2], bytes, &bytes[bytes.len() / 2..]] {
            file.write_all_at(contents, 0).and_then(|()| file.set_len(contents.len() as u64)).unwrap();
            assert!(symbols.read().iter().all(|load| load.range.start <= load.range.end));
            symbols.unterminated_line();
        }
    }
});
