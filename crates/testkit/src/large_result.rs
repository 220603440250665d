//! Results of any size, for benchmarks. The same figures always give the same file.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use farprof_wire::*;

use crate::{Recording, SAMPLE_NS};

const FUNCTIONS: u64 = 10_000;
const FUNCTION_BYTES: u64 = 256;
const CALL_SITES: u64 = 8;

#[derive(Debug, Clone, Copy)]
pub struct LargeResult {
    pub samples: u64,
    pub threads: u32,
    /// How many distinct stacks the samples come from. The first ones are the hottest.
    pub stacks: usize,
    pub max_depth: usize,
}

impl LargeResult {
    /// Each stack leaves an earlier one near its tip, and adds about seven frames.
    fn stack_tree(&self, random: &mut fastrand::Rng, module: ModuleId) -> (Vec<(usize, Frame)>, Vec<usize>) {
        let (mut nodes, mut depths, mut tips) = (vec![(0, Frame { module, address: 0 })], vec![1], vec![0]);
        while tips.len() < self.stacks {
            let deepens = tips.len() < self.max_depth;
            let mut node = if deepens { tips[tips.len() - 1] } else { tips[random.usize(..tips.len())] };
            let added = random.usize(1..14);
            for _ in 0..random.usize(1..4).max((depths[node] + added).saturating_sub(self.max_depth)) {
                node = nodes[node].0;
            }
            for _ in 0..added {
                let address = random.u64(..FUNCTIONS) * FUNCTION_BYTES + random.u64(..CALL_SITES) * 5;
                nodes.push((node, Frame { module, address }));
                depths.push(depths[node] + 1);
                node = nodes.len() - 1;
            }
            tips.push(node);
        }
        (nodes, tips)
    }

    /// Functions have long mangled names, and a third of the addresses have an inlined one.
    pub fn write(&self, path: &Path) {
        let mut random = fastrand::Rng::with_seed(1);
        let mut out = BufWriter::new(File::create(path).unwrap());
        out.write_all(&file_header()).unwrap();
        let mut writer = Recording::on("localhost").writer;
        let module =
            writer.add_module(Module { kind: ModuleKind::Elf, path: "/bin/app".into(), build_id: vec![1] });
        let metrics = vec![Metric::new("cpu-time", Unit::Nanoseconds), Metric::new("samples", Unit::Count)];
        let series = writer.add_series(Series { name: "cpu".into(), metrics, spans: false });
        let threads: Vec<_> = (0..self.threads)
            .map(|index| {
                writer.add_thread(Thread {
                    process: ProcessId(0),
                    tid: 100 + index,
                    name: format!("worker-{index}"),
                })
            })
            .collect();
        let (nodes, tips) = self.stack_tree(&mut random, module);
        let names: Vec<_> = (0..FUNCTIONS).map(mangled_name).collect();
        let mut store = |flushed: Flushed| {
            let named =
                NamesEncoder::new(flushed.segment, 0).seal(&[name(module, flushed.new_frames, &names)]);
            flushed.chunks.iter().chain([&named]).for_each(|chunk| out.write_all(&chunk.0).unwrap());
        };

        let (mut interned, mut time) = (vec![None; nodes.len()], 0);
        for index in 0..self.samples {
            if writer.is_full() {
                store(writer.finish_segment());
                interned.fill(None);
            }
            let tip = tips[(random.f64().powi(3) * tips.len() as f64) as usize];
            let outwards = std::iter::successors(Some(tip), |&node| (node > 0).then(|| nodes[node].0));
            let new: Vec<_> = outwards.take_while(|&node| interned[node].is_none()).collect();
            for node in new.into_iter().rev() {
                let callers = interned[nodes[node].0].unwrap_or(StackEnd::Complete.root());
                interned[node] = Some(writer.push_frame(callers, nodes[node].1));
            }
            let (tick, thread) = (index / u64::from(self.threads), index as u32 % self.threads);
            time = tick * SAMPLE_NS + random.u64(..20_000);
            let (cpu, thread, stack) = (thread % 256, threads[thread as usize], interned[tip].unwrap());
            writer.sample(series, Sample { time, thread, cpu, stack, ..Sample::default() }, &[SAMPLE_NS, 1]);
        }
        writer.run_record(Record::ProgramEnded(ProgramEnd::Exited(0)));
        writer.run_record(Record::End { time: time + SAMPLE_NS });
        store(writer.flush());
        out.flush().unwrap();
    }
}

/// Half Rust and half C++, of about 150 bytes.
fn mangled_name(index: u64) -> Arc<str> {
    let part = |word: &str, kinds: u64| {
        let word = format!("{word}_{}", index % kinds);
        format!("{}{word}", word.len())
    };
    let path = [
        part("compiler_middle", 7),
        part("query_plumbing_and_caches", 61),
        part("InterproceduralAnalysis", 997),
    ];
    let (path, function) = (path.concat(), part("try_execute_with_dependencies", FUNCTIONS));
    match index % 2 {
        0 => format!("_ZN{path}{function}17h{:016x}E", index.wrapping_mul(0x9e37_79b9_7f4a_7c15)).into(),
        _ => format!("_ZN{path}{function}IPKSt6vectorIiSaIiEEEEvRKT_RSt3mapIS2_lSt4lessIiEE").into(),
    }
}

fn name(module: ModuleId, mut frames: Vec<Frame>, names: &[Arc<str>]) -> ModuleNames {
    frames.sort();
    let of = |address: u64| Some(names[(address / FUNCTION_BYTES) as usize].clone());
    let symbols =
        frames.chunk_by(|a, b| a.address / FUNCTION_BYTES == b.address / FUNCTION_BYTES).map(|frames| {
            let start = frames[0].address / FUNCTION_BYTES * FUNCTION_BYTES;
            Symbol { start, size: FUNCTION_BYTES, name: of(start), owner: None }
        });
    let lines = frames.iter().map(|&Frame { address, .. }| {
        let (file, line) =
            (Some(format!("/src/file_{}.rs", address >> 12).into()), 1 + address as u32 % 4096);
        let inlined = (address % 3 == 0).then(|| SourceFrame {
            function: of(address / 16),
            file: file.clone(),
            line,
            ..Default::default()
        });
        AddressLines {
            address,
            frames: [SourceFrame { function: None, file, line, ..Default::default() }]
                .into_iter()
                .chain(inlined)
                .collect(),
        }
    });
    ModuleNames { module, symbols: symbols.collect(), lines: lines.collect() }
}
