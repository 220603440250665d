//! What timing OpenMP regions and MPI calls adds to a program, and how long many ranks take to read.

use std::fs;
use std::process::Command;

use anyhow::Result;
use farprof_testkit::{Outcome, Program, measured, output};
use farprof_wire::hpc::RANK;
use farprof_wire::{ChunkKind, Decoded, Record, SegmentDecoder, chunks, file_header};

use super::{Bench, print_table, seconds};
use crate::workspace;

/// The fixture's rounds, and the steps of work that make one take about 100 microseconds.
const ROUNDS: f64 = 20_000.0;
const STEPS: &str = "90000";
const MPICH: &str = "-DWITH_MPI -I/usr/include/x86_64-linux-gnu/mpich -lmpich";
const LAUNCHER: [&str; 3] = ["mpiexec.hydra", "-n", "2"];
const RANKS: usize = 1000;

fn fixture(file: &str) -> Program {
    Program::new(workspace().join("crates/farprof/tests/fixtures/hpc").join(file))
}

pub fn overheads(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let programs: [(&str, Program, &[&str]); 3] = [
        ("OpenMP, GNU", fixture("fine.c").flags("-fopenmp"), &[]),
        ("OpenMP, LLVM", fixture("fine.c").compiler("clang-14").flags("-fopenmp"), &[]),
        ("MPICH", fixture("fine.c").flags(MPICH), &LAUNCHER),
    ];
    let rows = programs.map(|(name, program, launcher)| {
        let program = program.build_in(host.directory()).display().to_string();
        let words = [launcher, &[&program, STEPS]].concat();
        let under = |analysis| {
            host.run(&[&["collect", analysis, "--quiet", "--"], &words[..]].concat()).success().stdout
        };
        let [alone, hotspots, hpc] = bench.medians(|| {
            [output(Command::new(words[0]).args(&words[1..])), under("hotspots"), under("hpc-performance")]
                .map(|printed| measured(&printed)["elapsed"])
        });
        let added = |slower: f64, base: f64| format!("{:+.1}%", 100.0 * (slower / base - 1.0));
        [name.to_owned(), format!("{:.0}", ROUNDS / alone), added(hotspots, alone), added(hpc, hotspots)]
    });
    print_table(["", "Regions or calls a second", "hotspots", "hpc-performance, beyond that"], &rows);
    Ok(())
}

/// A copy of one rank's result, as another rank of a job of [`RANKS`].
fn as_rank(result: &[u8], rank: usize) -> Result<Vec<u8>> {
    let mut copy = file_header().to_vec();
    for chunk in chunks(result)? {
        let chunk = chunk?;
        if chunk.kind != ChunkKind::Records {
            copy.extend(chunk.bytes());
        } else if let Decoded::Records(mut records) = SegmentDecoder::default().decode(&chunk)? {
            for record in &mut records {
                match record {
                    Record::Run(run) => run.host = format!("rank{rank}"),
                    Record::Ranks(ranks) => *ranks = RANKS as u32,
                    Record::Labels(_, labels) => labels
                        .iter_mut()
                        .filter(|label| label.0 == RANK)
                        .for_each(|label| label.1 = rank.to_string()),
                    _ => {}
                }
            }
            copy.extend(Record::seal(chunk.segment, &records).0);
        }
    }
    Ok(copy)
}

/// The results of a job of two ranks are copied, since a large one would not fit this machine.
pub fn many_ranks(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let program = fixture("fine.c").flags(MPICH).build_in(host.directory());
    let collect = host.command(&["collect", "hpc-performance", "--quiet", "-r", "job.farprof", "--"]);
    let mut job = Command::new(LAUNCHER[0]);
    job.args(&LAUNCHER[1..]).current_dir(host.directory());
    Outcome::of(job.arg(collect.get_program()).args(collect.get_args()).arg(&program).arg(STEPS)).success();
    let path = |rank: usize| host.directory().join(format!("job.rank{rank}.farprof"));
    let results = [fs::read(path(0))?, fs::read(path(1))?];
    for rank in 0..RANKS {
        fs::write(path(rank), as_rank(&results[rank % 2], rank)?)?;
    }
    let rows = ["summary", "hotspots --group-by rank", "top-down --metric mpi-time"].map(|report| {
        let words = Vec::from_iter(["report", "-r", "job.farprof"].into_iter().chain(report.split(' ')));
        let [time] = bench.medians(|| [seconds(|| host.run(&words).success())]);
        [format!("`report {report}`"), format!("{time:.2} s")]
    });
    print_table([&format!("{RANKS} ranks"), "Time"], &rows);
    Ok(())
}
