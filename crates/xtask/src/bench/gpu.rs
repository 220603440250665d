//! What recording a launch adds to a program that launches empty OpenCL kernels as fast as it can.

use std::process::Command;

use anyhow::Result;
use farprof_testkit::{Program, output};

use super::{Bench, print_table, seconds};
use crate::workspace;

const LAUNCHES: [u32; 2] = [100, 100_100];

pub fn run(bench: &Bench) -> Result<()> {
    let (host, source) = (bench.host(), workspace().join("crates/farprof/tests/fixtures/gpu/opencl.c"));
    let program = Program::new(source).flags("-lOpenCL").build_in(host.directory()).display().to_string();
    let rows = ["", "threading", "gpu-offload"].map(|analysis| {
        let [few, many] = bench.medians(|| {
            LAUNCHES.map(|launches| launches.to_string()).map(|launches| match analysis {
                "" => seconds(|| output(Command::new(&program).arg(&launches))),
                _ => seconds(|| {
                    host.run(&["collect", analysis, "--quiet", "--", &program, &launches]).success()
                }),
            })
        });
        let each = 1e6 * (many - few) / f64::from(LAUNCHES[1] - LAUNCHES[0]);
        [if analysis.is_empty() { "Alone" } else { analysis }.to_owned(), format!("{each:.1} µs")]
    });
    print_table(["", "Wall time for each launch"], &rows);
    Ok(())
}
