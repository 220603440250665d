//! What is written is what is read, and nothing else is read without an error.

use std::collections::BTreeMap;

use farprof_wire::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// A sample with its stack spelled out.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Plain {
    time: u64,
    thread: u32,
    cpu: u32,
    end: StackEnd,
    frames: Vec<Frame>,
    value: u64,
}

#[derive(Debug, Default)]
struct Contents {
    samples: Vec<Plain>,
    names: Vec<ModuleNames>,
    /// Whether each sample's thread and modules were defined in its segment, before it.
    all_defined: bool,
}

fn sample() -> impl Strategy<Value = Plain> {
    let address = prop_oneof![0..4_u64, any::<u64>()];
    let frames = vec(
        (0..3_u32, address).prop_map(|(module, address)| Frame { module: ModuleId(module), address }),
        0..6,
    );
    let (end, value) = (prop::sample::select(&StackEnd::ALL[..]), prop_oneof![Just(1), any::<u64>()]);
    (0..1_u64 << 40, 0..3_u32, any::<u32>(), end, frames, value).prop_map(
        |(step, thread, cpu, end, frames, value)| Plain {
            time: step * TIME_STEP_NS,
            thread,
            cpu,
            end,
            frames,
            value,
        },
    )
}

fn names() -> impl Strategy<Value = ModuleNames> {
    let text = || prop::option::of("[aé;\n]{0,2}".prop_map(std::sync::Arc::from));
    let symbol = (any::<u64>(), any::<u64>(), text(), text()).prop_map(|(start, size, name, owner)| Symbol {
        start,
        size,
        name,
        owner,
    });
    let frame = (text(), text(), 0..2_u32, 0..2_u32).prop_map(|(function, file, line, start_line)| {
        SourceFrame { function, file, line, start_line, discriminator: line % 3 }
    });
    let lines =
        (any::<u64>(), vec(frame, 0..4)).prop_map(|(address, frames)| AddressLines { address, frames });
    (0..3_u32, vec(symbol, 0..4), vec(lines, 0..4)).prop_map(|(module, symbols, lines)| ModuleNames {
        module: ModuleId(module),
        symbols,
        lines,
    })
}

/// Flushes after every fifth sample, and starts a segment after every twelfth.
fn write(samples: &[Plain], names: &[ModuleNames]) -> Vec<u8> {
    let (mut writer, mut chunks) = (ResultWriter::default(), Vec::new());
    let process = writer.add_process(Process { pid: 1, name: "app".into() });
    for index in 0..3 {
        writer.add_thread(Thread { process, tid: index, name: "app".into() });
        writer.add_module(Module { kind: ModuleKind::Elf, path: format!("/{index}"), build_id: vec![1] });
    }
    let metrics = vec![Metric::new("bytes", Unit::Bytes)];
    let series = writer.add_series(Series { name: "heap".into(), metrics, spans: false });
    for (count, plain) in (1..).zip(samples) {
        let (time, thread, stack) =
            (plain.time, ThreadId(plain.thread), writer.stack(plain.end, &plain.frames));
        writer.sample(
            series,
            Sample { time, thread, cpu: plain.cpu, stack, ..Sample::default() },
            &[plain.value],
        );
        if count % 12 == 0 {
            chunks.extend(writer.finish_segment().chunks);
        } else if count % 5 == 0 {
            chunks.extend(writer.flush().chunks);
        }
    }
    chunks.extend(writer.flush().chunks);
    let mut encoder = NamesEncoder::new(writer.segment(), 0);
    chunks.extend(names.chunks(2).map(|some| encoder.seal(some)));
    file_header().into_iter().chain(chunks.into_iter().flat_map(|chunk| chunk.0)).collect()
}

fn read(bytes: &[u8], contents: &mut Contents) -> Result<(), FormatError> {
    let mut segments = BTreeMap::<u32, (SegmentDecoder, Vec<Record>)>::new();
    contents.all_defined = true;
    for chunk in chunks(bytes)? {
        let chunk = chunk?;
        let (decoder, records) = segments.entry(chunk.segment).or_default();
        match decoder.decode(&chunk)? {
            Decoded::Records(new) => records.extend(new),
            Decoded::Names(new) => contents.names.extend(new),
            Decoded::Stacks => {}
            Decoded::Samples(block) => {
                let fields = [Field::Time, Field::Thread, Field::Cpu, Field::Stack, Field::Value(0)];
                let columns =
                    fields.iter().map(|field| block.column(*field)).collect::<Result<Vec<_>, _>>()?;
                for row in 0..block.samples {
                    let [time, thread, cpu, stack, value] =
                        std::array::from_fn(|field| columns[field].get(row));
                    let (mut stack, mut frames) = (StackId(stack as u32), Vec::new());
                    while let Some(node) = decoder.stacks.node(stack) {
                        frames.insert(0, decoder.stacks.frames[node.frame.0 as usize]);
                        stack = node.parent;
                    }
                    let end = StackEnd::of_root(stack).ok_or(FormatError::Malformed("stack ids"))?;
                    let (thread, cpu) = (thread as u32, cpu as u32);
                    let has_module = |frame: &Frame| {
                        records
                            .iter()
                            .any(|record| matches!(record, Record::Module(id, _) if *id == frame.module))
                    };
                    contents.all_defined &= frames.iter().all(has_module)
                        && records
                            .iter()
                            .any(|record| matches!(record, Record::Thread(id, _) if id.0 == thread));
                    contents.samples.push(Plain { time, thread, cpu, end, frames, value });
                }
            }
        }
    }
    Ok(())
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config(128))]

    #[test]
    fn samples_and_names_round_trip(mut samples in vec(sample(), 0..40), names in vec(names(), 0..6)) {
        let mut contents = Contents::default();
        prop_assert_eq!(read(&write(&samples, &names), &mut contents), Ok(()));
        samples.sort();
        contents.samples.sort();
        prop_assert_eq!((contents.samples, contents.names, contents.all_defined), (samples, names, true));
    }
}

proptest! {
    #![proptest_config(config(3))]

    #[test]
    fn every_prefix_reads_up_to_its_cut(samples in vec(sample(), 13..15), names in vec(names(), 1..3)) {
        let (bytes, mut whole) = (write(&samples, &names), Contents::default());
        read(&bytes, &mut whole).unwrap();
        for length in FILE_HEADER_BYTES..bytes.len() {
            let mut part = Contents::default();
            prop_assert!(matches!(read(&bytes[..length], &mut part), Ok(()) | Err(FormatError::CutOff)));
            prop_assert!(whole.samples.starts_with(&part.samples) && part.all_defined);
        }
    }

    #[test]
    fn every_damaged_byte_is_an_error(samples in vec(sample(), 13..15), names in vec(names(), 1..3), flip in 1..=255_u8) {
        let mut bytes = write(&samples, &names);
        for place in 0..bytes.len() {
            bytes[place] ^= flip;
            prop_assert!(read(&bytes, &mut Contents::default()).is_err(), "byte {}", place);
            bytes[place] ^= flip;
        }
    }

    #[test]
    fn damage_under_a_good_checksum_never_panics(samples in vec(sample(), 7..9), names in vec(names(), 1..3)) {
        let (bytes, mut start, mut refused) = (write(&samples, &names), FILE_HEADER_BYTES, 0);
        for chunk in chunks(&bytes).unwrap() {
            let end = start + chunk.unwrap().bytes().len();
            for (place, byte) in (start + 8..end).flat_map(|place| [(place, 0), (place, 0x7f), (place, 0xff)]) {
                let mut hostile = bytes.clone();
                hostile[place] = byte;
                let checksum = crc32fast::hash(&hostile[start + 4..end]);
                hostile[start..start + 4].copy_from_slice(&checksum.to_le_bytes());
                refused += usize::from(read(&hostile, &mut Contents::default()).is_err());
            }
            start = end;
        }
        prop_assert!(refused > 0);
    }
}

#[test]
fn other_files_and_versions_are_told_apart() {
    let mut header = file_header();
    header[8] = 99;
    assert_eq!(chunks(&header).err(), Some(FormatError::OtherVersion(99)));
    assert_eq!(chunks(b"PERFILE2 and more").err(), Some(FormatError::NotAResult));
}

#[test]
fn a_stack_past_the_limit_keeps_its_inner_frames_and_is_marked() {
    let frames: Vec<_> =
        (0..=MAX_STACK_FRAMES as u64).map(|address| Frame { module: ModuleId(0), address }).collect();
    let deep = Plain { time: 0, thread: 0, cpu: 0, end: StackEnd::Complete, frames, value: 1 };
    let mut contents = Contents::default();
    read(&write(std::slice::from_ref(&deep), &[]), &mut contents).unwrap();
    assert_eq!(
        contents.samples,
        [Plain { end: StackEnd::TooDeep, frames: deep.frames[1..].to_vec(), ..deep }]
    );
}
