//! The part of the summary that only a result with OpenMP regions or MPI calls has.

use std::io;

use farprof_profile::{FunctionTime, Hpc, Mpi, OpenMp, RankTimes, Straggler};

use crate::Output;
use crate::text::{Grid, shorten};
use crate::units::{count, counted, percent};
use crate::waits::{duration, line_of};

pub(crate) const NOTHING_PARALLEL: &str = "No OpenMP region or MPI call was recorded. A runtime that is linked \
    statically is not seen, and its spinning counts as work. Link the program with the shared one.";
const LISTED_REGIONS: usize = 8;
const LISTED_CALLS: usize = 6;
const LISTED_RANKS: usize = 6;
const NAME_WIDTH: usize = 60;
/// A function is named with the first if it has this part of that one's time.
const LIKE_THE_FIRST: u64 = 4;

fn grid(numbers: &[&str], names: &[&str]) -> Grid {
    let [numbers, names] =
        [numbers, names].map(|headings| headings.iter().map(|text| text.to_string()).collect());
    Grid::new(numbers, names)
}

/// Such as `1.20 s in setup, 400 ms in output`.
fn places(functions: &[FunctionTime]) -> String {
    let main = functions.iter().take(3).filter(|other| other.time >= functions[0].time / LIKE_THE_FIRST);
    let each = main.map(|own| format!("{} in {}", duration(own.time), shorten(&own.function, NAME_WIDTH)));
    each.collect::<Vec<_>>().join(", ")
}

fn say_more(output: &mut Output, all: usize, listed: usize, noun: &str, key: &str) -> io::Result<()> {
    match all.saturating_sub(listed) {
        0 => Ok(()),
        more => output.paragraph("", &format!("… and {}: see --group-by {key}.", counted(more as u64, noun))),
    }
}

/// What the summary points out, each with its label.
pub fn hpc_findings(hpc: &Hpc) -> Vec<(&'static str, String)> {
    let mut findings = Vec::new();
    if let Some(openmp) = &hpc.openmp {
        if openmp.is_serial_time_notable {
            let (time, share) = (duration(openmp.serial_time), percent(openmp.serial_time, openmp.elapsed));
            let places = places(&openmp.serial_functions);
            findings.push((
                "Serial",
                format!("{time}, {share} of the run, is outside any parallel region: {places}."),
            ));
        }
        let mut uneven = Vec::from_iter(openmp.regions.iter().filter(|region| region.is_imbalanced));
        uneven.sort_by_key(|region| std::cmp::Reverse(region.saving));
        findings.extend(uneven.into_iter().take(3).map(|region| {
            let text = format!(
                "The threads of {} get unequal work. An even split would save {} of its {}. For a loop, try \
                 schedule(dynamic) or a smaller chunk.",
                shorten(&region.region, NAME_WIDTH),
                duration(region.saving),
                duration(region.elapsed)
            );
            ("Imbalance", text)
        }));
    }
    findings
        .extend(hpc.mpi.iter().flat_map(|mpi| &mpi.waited_for).map(|found| ("Imbalance", describe(found))));
    findings
}

fn describe(found: &Straggler) -> String {
    let (rank, waited) = (found.rank, duration(found.others_waited));
    let mut text =
        format!("The other ranks wait for rank {rank}: the median one spends {waited} longer in MPI.");
    match found.kept_from_cpu {
        Some(time) => {
            text += &format!(
                " Rank {rank} waited {} longer for a CPU, so give it one of its own.",
                duration(time)
            )
        }
        None if found.functions.is_empty() => {}
        None => text += &format!(" Rank {rank} spends an extra {}.", places(&found.functions)),
    }
    if found.ranks_like_it > 0 {
        text += &format!(" They also wait for {}.", counted(found.ranks_like_it as u64, "more rank"));
    }
    text
}

fn write_regions(openmp: &OpenMp, output: &mut Output) -> io::Result<()> {
    let numbers = ["Elapsed", "%", "Runs", "Threads", "Work", "Spinning", "Imbalance", "Could save"];
    let mut grid = grid(&numbers, &["OpenMP region"]);
    for region in openmp.regions.iter().take(LISTED_REGIONS) {
        let balance = match region.has_tasks && region.saving == 0 {
            true => ["tasks".to_owned(), String::new()],
            false => [format!("{:.1}%", 100.0 * region.imbalance), duration(region.saving)],
        };
        let numbers = [
            duration(region.elapsed),
            percent(region.elapsed, openmp.elapsed),
            count(region.count),
            region.threads.map(|threads| threads.to_string()).unwrap_or_default(),
            duration(region.work),
            duration(region.spin_time),
        ];
        grid.push([&numbers[..], &balance].concat(), vec![shorten(&region.region, NAME_WIDTH)]);
    }
    let mut serial = vec![duration(openmp.serial_time), percent(openmp.serial_time, openmp.elapsed)];
    serial.resize(numbers.len(), String::new());
    grid.push(serial, vec!["[outside any region]".to_owned()]);
    writeln!(output.out)?;
    grid.write(output)?;
    if openmp.leaders > 1 {
        output.paragraph(
            "",
            &format!("These are sums over the {} threads that fork regions.", openmp.leaders),
        )?;
    }
    say_more(output, openmp.regions.len(), LISTED_REGIONS, "more region", "region")
}

fn write_calls(mpi: &Mpi, output: &mut Output) -> io::Result<()> {
    let mut grid = grid(&["mpi-time", "%", "Calls"], &["MPI call", "Caller", "Line"]);
    for call in mpi.calls.iter().take(LISTED_CALLS) {
        let calls = if call.count > 0 { count(call.count) } else { String::new() };
        let caller = call
            .caller
            .iter()
            .flat_map(|caller| [Some(shorten(&caller.function, NAME_WIDTH)), line_of(caller)]);
        let names = [call.call.clone()].into_iter().chain(caller.flatten());
        grid.push(
            vec![duration(call.mpi_time), percent(call.mpi_time, mpi.mpi_time), calls],
            names.collect(),
        );
    }
    writeln!(output.out)?;
    grid.write(output)
}

/// Of many ranks, it gives those with the least time in MPI and those with the most.
fn write_ranks(mpi: &Mpi, output: &mut Output) -> io::Result<()> {
    let mut ranks: Vec<&RankTimes> = mpi.ranks.iter().collect();
    if ranks.len() > LISTED_RANKS {
        ranks.sort_by_key(|rank| rank.mpi_time);
        ranks.drain(LISTED_RANKS / 2..ranks.len() - LISTED_RANKS / 2);
    }
    let mut grid = grid(&["Elapsed", "Work", "mpi-time", "In MPI"], &["Rank"]);
    for rank in &ranks {
        let times = [rank.elapsed, rank.work, rank.mpi_time].map(duration);
        grid.push(
            [&times[..], &[percent(rank.mpi_time, rank.elapsed)]].concat(),
            vec![rank.rank.to_string()],
        );
    }
    if !ranks.is_empty() {
        writeln!(output.out)?;
        grid.write(output)?;
    }
    say_more(output, mpi.ranks.len(), LISTED_RANKS, "more rank", "rank")
}

pub(crate) fn write(hpc: &Hpc, output: &mut Output) -> io::Result<()> {
    hpc.openmp.iter().try_for_each(|openmp| write_regions(openmp, output))?;
    if let Some(mpi) = &hpc.mpi {
        write_calls(mpi, output)?;
        write_ranks(mpi, output)?;
    }
    let findings = hpc_findings(hpc);
    if !findings.is_empty() {
        writeln!(output.out)?;
    }
    findings.iter().try_for_each(|(label, text)| output.paragraph(label, text))
}

/// The report that tells most, after `farprof report`.
pub(crate) fn next_report(hpc: &Hpc) -> String {
    match (&hpc.mpi, &hpc.openmp) {
        (Some(Mpi { waited_for: Some(found), .. }), _) => {
            format!("top-down --metric cpu-time --filter rank={}", found.rank)
        }
        (Some(_), None) => "bottom-up --metric mpi-time".to_owned(),
        _ => "top-down --metric cpu-time,spin-time".to_owned(),
    }
}
