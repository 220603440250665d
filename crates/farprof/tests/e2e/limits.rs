//! Past each limit of docs/reference/limits.md comes one clear refusal, within a cap on memory and CPU time.

use std::fs;
use std::io::Write;

use farprof_testkit::{Folded, Host, Recording};
use farprof_wire::*;

use crate::host;
use crate::running::results;

const MIB: usize = 1 << 20;

fn write(host: &Host, name: &str, bytes: impl AsRef<[u8]>) {
    fs::write(host.directory().join(name), bytes).unwrap();
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    zipped.write_all(bytes).and_then(|()| zipped.finish()).unwrap()
}

/// A perf.data in its pipe form, from the type and body of each record.
fn perf_pipe<'a>(records: impl IntoIterator<Item = (u32, &'a [u8])>) -> Vec<u8> {
    let record = |(kind, body): (u32, &[u8])| {
        [&kind.to_le_bytes()[..], &[0, 0], &(8 + body.len() as u16).to_le_bytes(), body].concat()
    };
    b"PERFILE2"
        .iter()
        .copied()
        .chain(16u64.to_le_bytes())
        .chain(records.into_iter().flat_map(record))
        .collect()
}

const PERF_EVENT: (u32, &[u8]) = (64, &[0, 0, 0, 0, 8, 0, 0, 0]);
/// One metric, and the empty string.
const PPROF_START: &[u8] = b"\x0a\x00\x32\x00";

#[track_caller]
fn refuses_to_import(bytes: &[u8], cause: &str) {
    let host = host();
    write(&host, "input", bytes);
    host.run_capped(&["import", "input"]).failure(1, &[cause]);
    assert_eq!(results(&host), [""; 0]);
}

#[test]
fn decompression_bombs_of_ten_gigabytes() {
    for (start, unit) in [(&b""[..], &b"\0\0"[..]), (PPROF_START, b"\x12\x00"), (b"main", b";a")] {
        refuses_to_import(
            &[gzip(start), gzip(&unit.repeat(2 * MIB)).repeat(2500)].concat(),
            "times its size",
        );
    }
    refuses_to_import(&gzip(&gzip(b"main 1\n")), "gzipped twice");

    // A zstd frame's header, then blocks that each repeat one byte for 128 KiB.
    let (header, blocks) = (b"\x28\xb5\x2f\xfd\x00\x38", b"\x02\x00\x10\x00".repeat(8000));
    let pieces = [(81, &header[..])].into_iter().chain([(81, &blocks[..]); 10]);
    refuses_to_import(&perf_pipe([PERF_EVENT].into_iter().chain(pieces)), "times its size");
}

#[test]
fn imports_with_too_many_metrics_or_labels() {
    refuses_to_import(&perf_pipe(vec![PERF_EVENT; 200_000]), "4096 metrics");
    refuses_to_import(&[PPROF_START, &b"\x0a\x00".repeat(200_000)].concat(), "4096 metrics");
    // A sample of 132 bytes: its value, then its labels.
    let sample = [&b"\x12\x84\x01\x10\x01"[..], &b"\x1a\x00".repeat(65)].concat();
    refuses_to_import(&[PPROF_START, &sample].concat(), "64 labels a sample");
}

#[test]
fn files_that_never_end() {
    let host = host();
    host.run_capped(&["import", "/dev/zero"]).failure(1, &["512 MiB"]);
    host.run_capped(&["report", "-r", "/dev/zero"]).failure(1, &["not a regular file"]);
    host.run_capped(&["collect", "--targets", "/dev/zero", "--", "true"]).failure(2, &["1 MiB"]);
    host.run_capped(&["-option-file", "/dev/zero"]).failure(2, &["1 MiB"]);
}

#[test]
fn a_deep_stack_and_long_names_are_cut_and_the_result_opens() {
    let host = host();
    let long = (0..4200).map(|number| format!("{number}{} 1\n", "x".repeat(MAX_NAME_BYTES)));
    write(&host, "input", format!("{}leaf 9000\n{}", "f;".repeat(200_000), String::from_iter(long)));
    host.run_capped(&["import", "input"]).success();
    let deep = host.run_capped(&["export", "--format", "folded", "--function", "leaf"]).success().stdout;
    let frames: Vec<_> = deep.split(';').collect();
    assert_eq!((frames[0], frames.len()), ("[cut stack]", 1 + MAX_STACK_FRAMES));
    assert_eq!(Folded::parse(&deep).total(), 9000);
}

/// A result with one sample, then `chunks` as many times as `count`.
fn host_with(chunks: &[SealedChunk], count: usize) -> Host {
    let (host, more) = (host(), Vec::from_iter(chunks.iter().flat_map(|chunk| chunk.0.clone())));
    let start = Recording::result_of([&*Recording::on("h").samples("main", 1).end(ProgramEnd::Stopped)]);
    write(&host, "r000hs.farprof", [start, more.repeat(count)].concat());
    host
}

#[track_caller]
fn refuses_to_read(chunks: &[SealedChunk], count: usize, limit: &str) {
    host_with(chunks, count).run_capped(&["report"]).failure(1, &["over the limit on", limit]);
}

#[test]
fn results_that_unpack_to_too_much() {
    let run = |count| {
        Record::seal(0, &[Record::Run(Run { arguments: vec![String::new(); count], ..Run::default() })])
    };
    refuses_to_read(&[run(2 * MIB)], 1, "the records in a chunk");
    refuses_to_read(&[run(MIB)], 20, "records and names for a file of its size");

    let frames = vec![SourceFrame::default(); MAX_INLINE_DEPTH];
    let lines = vec![AddressLines { address: 0, frames }; 4100];
    let names = NamesEncoder::new(1, 0).seal(&[ModuleNames { lines, ..ModuleNames::default() }]);
    refuses_to_read(&[names], 1000, "the names in a chunk");

    let mut writer = ResultWriter::default();
    let frame = Frame { module: ModuleId(0), address: 0 };
    // The first segment has stacks already.
    writer.finish_segment();
    (0..=MAX_STACK_FRAMES).fold(StackEnd::Complete.root(), |callers, _| writer.push_frame(callers, frame));
    refuses_to_read(&writer.flush().chunks, 1, "the depth or number of stacks");
}

#[test]
fn results_with_too_many_metrics_or_keys() {
    let names = || (0..100_000).map(|number| number.to_string());
    let metrics = names().map(|name| Metric::new(&name, Unit::Count)).collect();
    let series = Record::Series(SeriesId(9), Series { name: String::new(), metrics, spans: false });
    refuses_to_read(&[Record::seal(1, &[series])], 1, "metrics");
    let labels = Record::Labels(LabelsId(1), names().map(|key| (key, String::new())).collect());
    refuses_to_read(&[Record::seal(1, &[labels])], 1, "keys of labels");
}

#[test]
fn too_many_samples_for_a_file_or_for_a_viewer() {
    let mut writer = ResultWriter::default();
    let metrics = vec![Metric::new("cpu-time", Unit::Nanoseconds)];
    let series = writer.add_series(Series { name: String::new(), metrics, spans: false });
    (0..MAX_BLOCK_SAMPLES).for_each(|_| writer.sample(series, Sample::default(), &[1]));
    let block = [writer.flush().chunks.pop().unwrap()];
    refuses_to_read(&block, 20_000, "samples for a file of its size");
    for format in ["firefox", "trace"] {
        host_with(&block, 2000)
            .run_capped(&["export", "--format", format, "-o", "out"])
            .failure(1, &["30,000,000 samples", "--time-filter"]);
    }
}

#[test]
fn huge_queries() {
    let (host, mut recording) = (host(), Recording::on("h"));
    for number in 0..200 {
        recording.samples(&format!("main {}{number}", "a".repeat(100)), 1);
    }
    recording.save(host.directory().join("r000hs.farprof"));
    let report = |options: &[&str]| host.run_capped(&[&["report", "hotspots"], options].concat());
    report(&["--filter=module=x"; 1001]).failure(2, &["limit of 1000 metrics, keys and filters"]);
    report(&["--group-by", &"cpu,".repeat(30_000)]).failure(2, &["limit of 1000"]);
    report(&["--filter=module=*"; 1000]).success();
    // The second would take a matcher that backtracks for ever.
    for name in ["b".repeat(100_000), "a*".repeat(50) + "b"] {
        report(&["--function", &name]).failure(2, &["there is no function"]);
    }
}

#[test]
fn options_past_their_limits() {
    let host = host();
    write(&host, "targets", String::from_iter((0..1001).map(|number| format!("exec:false {number}\n"))));
    for (options, cause) in [
        (["--targets", "targets"], "limit of 1000"),
        (["--duration", "366d"], "up to a year"),
        (["--frequency", "100001"], "100000"),
        (["--cpu", "0-4000000000"], "not a list of CPUs"),
    ] {
        host.run_capped(&[&["collect"], &options[..], &["--", "true"]].concat()).failure(2, &[cause]);
    }
}
