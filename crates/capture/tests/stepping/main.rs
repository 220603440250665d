//! Stacks on 32-bit Arm, aarch64 and RISC-V, against the calls and returns that single steps show.
#![cfg(target_os = "linux")]

mod emulated;
mod shadow;

use std::time::Duration;

use farprof_unwind::Arch;

use crate::emulated::Emulated;
use crate::shadow::Verdict;

/// Lets a program run, and checks a stretch of single steps after each `pause`.
fn step_through(program: &mut Emulated, stretches: usize, steps: usize, pause: Duration) -> Verdict {
    let mut verdict = Verdict::default();
    for _ in 0..stretches {
        let Some(()) = program.run(pause) else { break };
        verdict.check(program, steps, 7);
    }
    for (kind, stack) in std::mem::take(&mut verdict.examples) {
        let path = |id| {
            program.files.0.values().find(|module| module.id == id).map(|module| &module.definition.path)
        };
        let name = |id| path(id).and_then(|path| path.rsplit('/').next()).unwrap_or("?");
        let frames = stack.frames.iter().map(|frame| format!("{}+{:x}", name(frame.module), frame.address));
        println!("{kind}, {:?}: {}", stack.end, frames.collect::<Vec<_>>().join(" "));
    }
    verdict
}

#[test]
#[ignore = "it measures FARPROF_STEPPED: arm, aarch64 or riscv64, a root, and a command"]
fn any_program_agrees_with_single_steps() {
    let command = std::env::var("FARPROF_STEPPED").unwrap();
    let words: Vec<_> = command.split(' ').collect();
    let arch = Arch::ALL.into_iter().find(|arch| format!("{arch:?}").eq_ignore_ascii_case(words[0])).unwrap();
    let mut program = Emulated::start(arch, words[1], &words[2..]);
    let verdict = step_through(&mut program, 60, 400, Duration::from_millis(25));
    println!("{verdict:?}");
    assert!(verdict.wrong * 200 < verdict.stacks);
}
