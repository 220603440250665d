//! Stacks on 32-bit Arm, aarch64 and RISC-V, against the calls and returns that single steps show.
#![cfg(target_os = "linux")]

mod damage;
mod emulated;
mod shadow;
mod tables;

use std::process::Command;
use std::time::Duration;

use farprof_unwind::Arch;
use farprof_wire::StackEnd;

use crate::emulated::Emulated;
use crate::shadow::{Stepper, Verdict};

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

/// The prefix of its compiler's name, and of the directory with its C library.
fn triple(arch: Arch) -> &'static str {
    match arch {
        Arch::Arm => "arm-linux-gnueabihf",
        Arch::Riscv64 => "riscv64-linux-gnu",
        _ => "aarch64-linux-gnu",
    }
}

/// `mixed.c`, stripped.
fn build(arch: Arch, flags: &str) -> tempfile::TempPath {
    let program = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/mixed.c");
    let mut compiler = Command::new(format!("{}-gcc", triple(arch)));
    assert!(
        compiler.args(["-s", source, "-o"]).arg(&program).args(flags.split(' ')).status().unwrap().success()
    );
    program
}

/// Steps through each of the `modes` of `mixed.c`.
fn check_fixture(arch: Arch, flags: &str, modes: &[&str]) {
    let program = build(arch, flags);
    for mode in modes {
        let mut program =
            Emulated::start(arch, &format!("/usr/{}", triple(arch)), &[program.to_str().unwrap(), mode]);
        // However slow the machine is, the loader is done and the loop has begun once the program says so.
        while !program.has_written() {
            program.run(Duration::from_millis(20)).unwrap();
        }
        let verdict = step_through(&mut program, 2, 1200, Duration::from_millis(5));
        assert!(
            verdict.stacks > 300 && verdict.whole * 100 >= verdict.stacks * 99,
            "{flags} {mode}: {verdict:?}"
        );
        assert_eq!(verdict.wrong, 0, "{flags} {mode}");
    }
}

const NO_TABLES: &str = "-O2 -fno-asynchronous-unwind-tables -fno-unwind-tables";

#[test]
fn thumb_code_without_tables_agrees_with_single_steps() {
    check_fixture(Arch::Arm, "-O2 -mthumb -fstack-protector-strong", &["plain", "signals", "fiber"]);
    check_fixture(Arch::Arm, "-O0 -mthumb", &["plain"]);
}

#[test]
fn arm_code_agrees_with_single_steps() {
    check_fixture(Arch::Arm, "-O2 -marm", &["plain"]);
    check_fixture(Arch::Arm, "-O0 -marm", &["plain"]);
    check_fixture(Arch::Arm, "-O2 -marm -funwind-tables", &["plain"]);
}

#[test]
fn riscv_code_agrees_with_single_steps() {
    check_fixture(Arch::Riscv64, NO_TABLES, &["plain", "fiber"]);
    check_fixture(Arch::Riscv64, "-O2 -fasynchronous-unwind-tables -fno-omit-frame-pointer", &["plain"]);
}

#[test]
fn aarch64_code_without_tables_or_frame_pointers_agrees_with_single_steps() {
    check_fixture(Arch::Aarch64, &format!("{NO_TABLES} -fomit-frame-pointer"), &["plain"]);
}

#[test]
fn a_blocked_thread_needs_only_its_stack_pointer_and_program_counter() {
    for (arch, flags) in [(Arch::Arm, "-O0"), (Arch::Arm, "-O0 -marm"), (Arch::Riscv64, "-O0")] {
        let program = build(arch, flags);
        let root = format!("/usr/{}", triple(arch));
        let mut program = Emulated::start(arch, &root, &[program.to_str().unwrap(), "write"]);
        while !program.has_written() {
            program.run(Duration::from_millis(20)).unwrap();
        }
        while !program.is_at_system_call() {
            program.step().unwrap();
        }
        let whole = program.sample();
        program.is_blocked = true;
        let blocked = program.sample();
        // A leaf's caller is in the link register, and so is unknown.
        assert!(whole.frames.len() > 4 && whole.end == StackEnd::Complete, "{whole:?}");
        assert_eq!((&blocked.frames[2..], blocked.end), (&whole.frames[2..], whole.end), "{arch:?} {flags}");
    }
}

#[test]
#[ignore = "it measures FARPROF_STEPPED: arm, aarch64 or riscv64, a root, and a command"]
fn any_program_agrees_with_single_steps() {
    let command = std::env::var("FARPROF_STEPPED").unwrap();
    let words: Vec<_> = command.split(' ').collect();
    let arch = Arch::ALL.into_iter().find(|arch| format!("{arch:?}").eq_ignore_ascii_case(words[0])).unwrap();
    let mut program = Emulated::start(arch, words[1], &words[2..]);
    let verdict = step_through(&mut program, 60, 400, Duration::from_millis(25));
    println!("\n{verdict:?}");
    assert!(verdict.wrong * 200 < verdict.stacks);
}
