//! Results that are cut off, damaged, growing, or missing their start.

use farprof_profile::{Flaw, Profile, TreeOptions};
use farprof_testkit::{Recording, SAMPLE_NS};
use farprof_wire::{ProgramEnd, chunks, file_header};

use crate::{assert_rows, open_bytes, query};

fn two_segments() -> Vec<u8> {
    let mut recording = Recording::on("h");
    recording.samples("main early@1|inlined@2", 30).flush(true).samples("main late", 20);
    Recording::result_of([&*recording.end(ProgramEnd::Exited(0))])
}

fn samples(profile: &Profile) -> u64 {
    profile.table(&query("")).unwrap().totals[0] / SAMPLE_NS
}

#[test]
fn every_prefix_reads_up_to_its_cut_and_says_so() {
    let (bytes, mut seen) = (two_segments(), vec![]);
    for length in 0..bytes.len() {
        let Ok(profile) = open_bytes(&bytes[..length]) else {
            assert!(seen.is_empty(), "{length} bytes do not open, though fewer did");
            continue;
        };
        assert!(profile.warnings()[0].contains("cut off"), "{length}");
        seen.push(samples(&profile));
    }
    seen.dedup();
    assert_eq!(seen, [0, 30, 50]);
    assert!(open_bytes(&bytes).unwrap().warnings().is_empty());
}

#[test]
fn no_damaged_byte_goes_unnoticed() {
    let bytes = two_segments();
    for place in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[place] ^= 0x10;
        if let Ok(profile) = open_bytes(&damaged) {
            let (Some(Flaw::CutOff { at }) | Some(Flaw::Damaged { at, .. })) = profile.files[0].flaw else {
                panic!("byte {place} was changed, and no flaw is reported");
            };
            assert!(at <= place && [0, 30, 50].contains(&samples(&profile)));
        }
    }
}

/// A target can send anything under a good checksum.
#[test]
fn malformed_chunks_give_answers_or_errors() {
    let (bytes, mut errors) = (two_segments(), 0);
    let mut start = file_header().len();
    for chunk in chunks(&bytes).unwrap() {
        let end = start + chunk.unwrap().bytes().len();
        for (place, flip) in (start + 8..end).flat_map(|place| [(place, 1), (place, 0xff)]) {
            let mut hostile = bytes.clone();
            hostile[place] ^= flip;
            let checksum = crc32fast::hash(&hostile[start + 4..end]);
            hostile[start..start + 4].copy_from_slice(&checksum.to_le_bytes());
            let ask = |profile: Profile| {
                profile.summary(&query(""))?;
                profile.timeline(&query("time-filter=0.01:"), 5)?;
                profile.tree(&query("group-by=thread"), &TreeOptions::default())
            };
            errors += usize::from(open_bytes(&hostile).and_then(ask).is_err());
        }
        start = end;
    }
    assert!(errors > 0);
}

#[test]
fn a_result_without_its_early_segments_covers_the_rest() {
    let bytes = two_segments();
    let kept =
        chunks(&bytes).unwrap().flatten().filter(|chunk| chunk.segment != 1).flat_map(|chunk| chunk.bytes());
    let profile = open_bytes(&Vec::from_iter(file_header().iter().chain(kept).copied())).unwrap();
    assert_rows(&profile.table(&query("metric=samples")).unwrap(), &[("late", 20, 20), ("main", 0, 20)]);
    assert_eq!((profile.extent.begin, profile.extent.end), (30 * SAMPLE_NS, 50 * SAMPLE_NS));
}

#[test]
fn a_locked_result_is_still_being_written() {
    let (bytes, mut file) = (two_segments(), tempfile::NamedTempFile::new().unwrap());
    let head = &bytes[..bytes.len() - 5];
    file.as_file().lock().unwrap();
    std::io::Write::write_all(&mut file, head).unwrap();
    let profile = Profile::open(&[file.path()]).unwrap();
    assert!(profile.warnings()[0].contains("still being written"));
}

#[test]
fn several_results_read_as_one() {
    let directory = tempfile::tempdir().unwrap();
    let paths = ["a", "b"].map(|name| directory.path().join(name));
    Recording::on("a").samples("main f", 2).save(&paths[0]);
    let mut other_build = Recording::on("b");
    other_build.build = 2;
    other_build.samples("main g", 1).samples("main f", 3).save(&paths[1]);
    let table = Profile::open(&paths).unwrap().table(&query("metric=samples")).unwrap();
    assert_rows(&table, &[("f", 5, 5), ("g", 1, 1), ("main", 0, 6)]);
}
