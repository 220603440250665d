//! The unwinder against truths that owe nothing to it: the calls and returns that single steps show, and
//! the tables that a compiler wrote.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use farprof_capture::{
    Capture, FileIdentity, LoadedModule, Loader, MappedFile, Moment, StackSample, TaskEvent, Unwound,
    UserStack,
};
use farprof_elf::{Elf, ElfAddr, FileOffset, ProcessAddr};
use farprof_sys::procfs;
use farprof_unwind::{Arch, ElfTables, Registers, Rule, Walker, Way, X86Encoding};
use farprof_wire::{Frame, Module, ModuleKind, ResultWriter, StackEnd};

use self::shadow::{Step, Stepper, Verdict};
use crate::stacks::I686;
use crate::{fixture, host};

#[path = "../../../capture/tests/stepping/shadow.rs"]
mod shadow;

/// Opens files by their paths, and the vDSO from the program's memory.
struct Files<'a>(&'a File, &'a mut HashMap<Vec<u8>, Arc<LoadedModule>>);

impl Loader for Files<'_> {
    fn load(&mut self, _: u32, mapped: &MappedFile, writer: &mut ResultWriter) -> Arc<LoadedModule> {
        let read = || match str::from_utf8(mapped.path).unwrap() {
            "[vdso]" => {
                let mut image = vec![0; mapped.length as usize];
                self.0.read_exact_at(&mut image, mapped.start.0).ok()?;
                Elf::from_bytes(image).ok()
            }
            path => Elf::open(&File::open(path).ok()?).ok(),
        };
        self.1
            .entry(mapped.path.to_vec())
            .or_insert_with(|| LoadedModule::new(mapped, read().map(Arc::new), writer))
            .clone()
    }
}

/// The first thread of a program that we trace.
struct Stepped {
    pid: i32,
    memory: File,
    capture: Capture,
    modules: HashMap<Vec<u8>, Arc<LoadedModule>>,
}

/// A program, and its registers where it is stopped.
struct Stopped<'a>(&'a mut Stepped, libc::user_regs_struct);

impl Stepper for Stopped<'_> {
    fn sample(&mut self) -> Unwound {
        self.0.unwind(&self.1, &[])
    }

    fn step(&mut self) -> Option<Step> {
        let (top, next) = (self.0.top_of_stack(&self.1), self.0.resume(None)?);
        let (now, next_top) = (std::mem::replace(&mut self.1, next), self.0.top_of_stack(&next));
        let is_call =
            next.rsp < now.rsp && (2..16).contains(&next_top.wrapping_sub(now.rip)) && next.rip != next_top;
        let step = match () {
            _ if is_call => self.0.call_before(next_top).map(Step::Call),
            _ if next.rsp > now.rsp && next.rip == top => self.0.call_before(top).map(Step::Return),
            _ => None,
        };
        Some(step.unwrap_or(Step::Other))
    }
}

impl Stepped {
    #[allow(clippy::zombie_processes, reason = "`resume` and `drop` wait for it")]
    fn start(command: &mut Command) -> Self {
        // SAFETY: the call is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(_ = libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0))) };
        let pid = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap().id() as i32;
        // SAFETY: it takes no pointer but a null one.
        unsafe { libc::waitpid(pid, std::ptr::null_mut(), 0) };
        let kernel = Module { kind: ModuleKind::Kernel, path: String::new(), build_id: Vec::new() };
        let capture = Capture::new(Walker::new(Arch::X86_64, 1000), kernel, false);
        Self {
            pid,
            memory: File::open(format!("/proc/{pid}/mem")).unwrap(),
            capture,
            modules: HashMap::new(),
        }
    }

    /// Runs for a while, or for one instruction. `None` once the program has ended.
    fn resume(&self, time: Option<Duration>) -> Option<libc::user_regs_struct> {
        let mut status = 0;
        // SAFETY: the program is our stopped child, and both structures are plain numbers.
        unsafe {
            libc::ptrace(
                if time.is_some() { libc::PTRACE_CONT } else { libc::PTRACE_SINGLESTEP },
                self.pid,
                0,
                0,
            );
            if let Some(time) = time {
                std::thread::sleep(time);
                libc::syscall(libc::SYS_tgkill, self.pid, self.pid, libc::SIGSTOP);
            }
            libc::waitpid(self.pid, &mut status, 0);
            let mut registers = std::mem::zeroed::<libc::user_regs_struct>();
            (libc::WIFSTOPPED(status) && libc::ptrace(libc::PTRACE_GETREGS, self.pid, 0, &mut registers) == 0)
                .then_some(registers)
        }
    }

    fn read_maps(&mut self) {
        let pid = self.pid as u32;
        for map in procfs::parse_maps(&procfs::read_maps(pid).unwrap()).filter(|map| map.executable) {
            let (start, length, offset) =
                (ProcessAddr(map.start), map.end - map.start, FileOffset(map.offset));
            let mapped =
                MappedFile { start, length, offset, path: map.path, identity: FileIdentity::Unknown };
            self.capture.apply(&TaskEvent::Map { pid, mapped }, &mut Files(&self.memory, &mut self.modules));
        }
    }

    fn top_of_stack(&self, at: &libc::user_regs_struct) -> u64 {
        const CODE_SEGMENT_32_BIT: u64 = 0x23;
        let mut word = [0; 8];
        let _ = self.memory.read_at(&mut word[..if at.cs == CODE_SEGMENT_32_BIT { 4 } else { 8 }], at.rsp);
        u64::from_le_bytes(word)
    }

    /// From what a sample would have: the registers, and the stack from its pointer up.
    fn unwind(&mut self, r: &libc::user_regs_struct, kernel: &[u64]) -> Unwound {
        let values = [
            r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12, r.r13,
            r.r14, r.r15, r.rip,
        ];
        let (mut registers, mut bytes) = (Registers::default(), vec![0; 65528]);
        (0..).zip(values).for_each(|(number, value)| registers.set(number, Some(value)));
        let length = self.memory.read_at(&mut bytes, r.rsp).unwrap_or(0);
        let user = UserStack::Copied { registers: &registers, bytes: &bytes[..length] };
        let at = Moment { pid: self.pid as u32, tid: self.pid as u32, ..Moment::default() };
        self.capture.unwind(&StackSample { at, kernel, user, user_chain: &[] }).clone()
    }

    fn call_before(&self, return_address: u64) -> Option<Frame> {
        let (module, address) =
            self.capture.tasks.space(self.pid as u32)?.find(ProcessAddr(return_address - 1))?;
        Some(Frame { module: module.id, address: address.0 })
    }
}

impl Drop for Stepped {
    fn drop(&mut self) {
        // SAFETY: the first call shows that the program is still our child.
        unsafe {
            if libc::waitpid(self.pid, std::ptr::null_mut(), libc::WNOHANG) == 0 {
                libc::kill(self.pid, libc::SIGKILL);
                libc::waitpid(self.pid, std::ptr::null_mut(), 0);
            }
        }
    }
}

/// Lets a program run, and checks a stretch of single steps after each `pause`.
fn step_through(command: &mut Command, stretches: usize, pause: Duration) -> Verdict {
    let (mut program, mut verdict) = (Stepped::start(command), Verdict::default());
    for _ in 0..stretches {
        let Some(now) = program.resume(Some(pause)) else { break };
        program.read_maps();
        verdict.check(&mut Stopped(&mut program, now), 1500, 7);
    }
    verdict
}

#[test]
fn stacks_agree_with_single_steps() {
    let host = host();
    let without_tables = "-g0 -fno-asynchronous-unwind-tables -s";
    let assembly = fixture("stacks/assembly.c").flags(without_tables).build_in(host.directory());
    let narrow = fixture("hotspots/split.c").compiler(I686).flags(without_tables).build_in(host.directory());
    let mut openssl = Command::new("openssl");
    openssl.args("speed -seconds 9 -bytes 1024 sha512".split(' '));
    for command in [Command::new(assembly).args(["40", "briefly"]), &mut Command::new(narrow), &mut openssl] {
        let verdict = step_through(command, 24, Duration::from_millis(10));
        assert!(
            verdict.stacks > 1000 && verdict.whole * 100 >= verdict.stacks * 90,
            "{command:?}: {verdict:?}"
        );
        assert!(verdict.wrong * 200 < verdict.stacks, "{command:?}: {verdict:?}");
    }
}

#[test]
fn a_stale_stack_pointer_cuts_only_the_samples_in_system_calls() {
    let mut program = Stepped::start(Command::new("sleep").arg("600"));
    let mut stops = std::iter::repeat_with(|| program.resume(Some(Duration::from_millis(50))).unwrap());
    let asleep = stops.find(|at| at.orig_rax == libc::SYS_clock_nanosleep as u64).unwrap();
    program.read_maps();
    let (kernel, stale) =
        ([0xffff_ffff_8100_0000], libc::user_regs_struct { rsp: asleep.rsp - 200, ..asleep });
    let whole = program.unwind(&asleep, &kernel);
    assert_eq!(whole.end, StackEnd::Complete);

    program.capture.has_stale_stack_pointers = true;
    let cut = Unwound { frames: whole.frames[..2].to_vec(), end: StackEnd::NoStackPointer };
    assert_eq!(program.unwind(&stale, &kernel), cut);
    assert_eq!(program.unwind(&asleep, &[]).frames, whole.frames[1..]);
    assert!(!farprof_sys::stale_stack_pointer::is_stale_in_system_calls());
}

#[test]
#[ignore = "it measures the command in FARPROF_STEPPED"]
fn any_program_agrees_with_single_steps() {
    let command = std::env::var("FARPROF_STEPPED").unwrap();
    let words: Vec<_> = command.split(' ').collect();
    let verdict = step_through(Command::new(words[0]).args(&words[1..]), 60, Duration::from_millis(15));
    println!("{verdict:?}");
    assert!(verdict.wrong * 200 < verdict.stacks);
}

#[test]
fn followed_instructions_agree_with_the_c_librarys_tables() {
    for (path, arch) in [("/lib/x86_64-linux-gnu/libc.so.6", Arch::X86_64), ("/lib32/libc.so.6", Arch::X86)] {
        let tables = ElfTables::new(Arc::new(Elf::open(&File::open(path).unwrap()).unwrap())).unwrap();
        let text = tables.elf().section(".text").unwrap();
        let (mut address, mut random) = (text.address, fastrand::Rng::with_seed(1));
        let (mut tried, mut confirmed, mut refuted) = (0, 0, Vec::new());
        while address.0 < text.address.0 + text.size {
            let code = tables.elf().bytes_from(address).unwrap();
            let is_padding =
                matches!(code, [0x90 | 0x66, ..] | [0x0f, 0x1f, ..] | [0x8d, 0x74 | 0x76 | 0xb4 | 0xb6, ..]);
            if !is_padding
                && random.u32(..60) == 0
                && let rule @ Rule::Simple { from_frame_pointer: false, .. } = tables.rule(address)
            {
                tried += 1;
                match tables
                    .follow(address, false, Way::ToReturn)
                    .and_then(|followed| followed.confirms(arch, rule))
                {
                    Some(true) => confirmed += 1,
                    Some(false) => refuted.push(address.0),
                    None => {}
                }
            }
            let length = X86Encoding::decode(code, arch == Arch::X86_64).map_or(1, |found| found.length);
            address = ElfAddr(address.0 + length as u64);
        }
        // Some of its assembly has wrong tables, and a path can run on from a call to `abort`.
        println!("{path}: {confirmed} of {tried}, and not {refuted:x?}");
        assert!(tried > 1000 && confirmed * 100 > tried * 90 && refuted.len() * 50 < tried);
    }
}
