//! Records that perf cannot make on a machine without a PMU, and damage of every kind.

use farprof_capture::perf::fields::*;
use farprof_import::{Import, Input};
use farprof_profile::{Profile, Query};
use farprof_symbols::Places;

const PID: u64 = 7 << 32 | 7;
const CODE: u64 = 0x40_0000;

fn record(kind: u32, words: &[u64], text: &str) -> Vec<u8> {
    let mut body: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).chain(text.bytes()).collect();
    body.resize((body.len() + usize::from(!text.is_empty())).next_multiple_of(8), 0);
    // Samples are of user mode.
    [&kind.to_le_bytes()[..], &[2, 0], &(8 + body.len() as u16).to_le_bytes(), &body].concat()
}

/// A pipe from an old kernel, with cycles and branch call stacks. A shell becomes `app` without saying so.
fn pipe() -> Vec<u8> {
    let sample_type = IP | TID | PERIOD | BRANCH_STACK;
    let records = [
        record(64, &[80 << 32, 0, 100, sample_type, 0, 0, 0, 0, 0, 1 << 11], ""),
        record(3, &[PID], "sh"),
        record(3, &[PID], "app"),
        record(1, &[PID, 0x7000_0000, 0x1000, 0], "/nowhere/ld-2.15.so"),
        record(1, &[PID, CODE, 0x1000, 0], "/nowhere/app"),
        record(9, &[CODE + 0x30, PID, 100, 2, CODE + 0x20, 0, 0, CODE + 0x10, 0, 0], ""),
        record(2, &[0, 5], ""),
        record(9, &[CODE + 0x10, PID, 50, 0], ""),
    ];
    [&b"PERFILE2"[..], &16u64.to_le_bytes(), &records.concat()].concat()
}

/// The folded stacks of the import, or its error.
fn import(bytes: &[u8]) -> Result<(String, Profile), farprof_import::Error> {
    let (run, started, records, origin, folded_metric) = Default::default();
    let places = Places::on_host(Vec::new(), Vec::new(), Vec::new());
    let mut result = tempfile::NamedTempFile::new()?;
    Import { run, started, records, places, origin, no_sources: true, folded_metric }
        .write(Input::of_stream(bytes)?, &mut result)?;
    let (profile, mut folded) = (Profile::open(&[result.path()]).unwrap(), Vec::new());
    farprof_report::write_folded(&profile, &Query::default(), &mut folded).unwrap();
    Ok((String::from_utf8(folded).unwrap(), profile))
}

#[test]
fn branch_stacks_give_callers_and_an_unmarked_exec_is_noticed() {
    let (folded, profile) = import(&[&pipe()[..], b"[ perf record: Woken up 1 times ]\n"].concat()).unwrap();
    assert_eq!(folded, "app;app+0x10 50\napp;app+0x10;app+0x20;app+0x30 100\n");
    assert_eq!((&*profile.metrics[0].name, profile.warnings()), ("cycles", vec![]));
    assert_eq!(Vec::from_iter(profile.sources[0].losses.values()), [&5]);
}

#[test]
fn a_damaged_file_gives_an_error_or_a_sound_result() {
    let (mut pprof, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
    farprof_report::write_pprof(&import(&pipe()).unwrap().1, &Query::default(), &mut pprof).unwrap();
    let mut plain = Vec::new();
    std::io::copy(&mut flate2::read::GzDecoder::new(&pprof[..]), &mut plain).unwrap();
    for whole in [pipe(), pprof, plain, b"main;parse 12\nmain;\xc3\xa9 3\n".to_vec()] {
        let mut readable = 0;
        for round in 0..300 {
            let mut bytes = whole.clone();
            match (round % 3, random.usize(..bytes.len())) {
                (0, at) => bytes.truncate(at),
                (1, at) => bytes[at] = random.u8(..),
                (_, at) => bytes[at..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
            }
            readable += usize::from(import(&bytes).is_ok());
        }
        assert!(readable > 0 && readable < 300, "{readable}");
    }
}
