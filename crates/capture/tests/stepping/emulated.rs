//! A program of another architecture under QEMU's user mode, stepped through its GDB stub.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use farprof_capture::{
    Capture, FileIdentity, LoadedModule, Loader, MappedFile, Moment, StackSample, TaskEvent, Unwound,
    UserStack,
};
use farprof_elf::{Elf, FileOffset, ProcessAddr};
use farprof_unwind::{Arch, Registers, Walker};
use farprof_wire::{Frame, Module, ModuleKind, ResultWriter};

use crate::shadow::{Step, Stepper};

/// Where QEMU is told to put a 32-bit program's memory within its own.
const ARM_BASE: u64 = 1 << 36;
const PID: u32 = 1;

#[derive(Default)]
pub struct Files(pub HashMap<Vec<u8>, Arc<LoadedModule>>);

impl Loader for Files {
    fn load(&mut self, _: u32, mapped: &MappedFile, writer: &mut ResultWriter) -> Arc<LoadedModule> {
        let read = || Elf::open(&File::open(str::from_utf8(mapped.path).ok()?).ok()?).ok();
        let new = || LoadedModule::new(mapped, read().map(Arc::new), writer);
        self.0.entry(mapped.path.to_vec()).or_insert_with(new).clone()
    }
}

pub struct Emulated {
    arch: Arch,
    qemu: Child,
    output: File,
    stub: BufReader<UnixStream>,
    memory: File,
    base: u64,
    /// In GDB's order, which is DWARF's. Arm's status comes last.
    registers: Vec<u64>,
    capture: Capture,
    pub files: Files,
    /// Whether samples have only what /proc tells of a blocked thread.
    pub is_blocked: bool,
}

impl Emulated {
    /// `root` has its loader and libraries.
    pub fn start(arch: Arch, root: &str, command: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (socket, base) = (directory.path().join("gdb"), if arch == Arch::Arm { ARM_BASE } else { 0 });
        let output = tempfile::tempfile().unwrap();
        let qemu = Command::new(format!("qemu-{arch:?}").to_lowercase())
            .args((base != 0).then(|| ["-B".to_owned(), base.to_string()]).into_iter().flatten())
            .args(["-L", root, "-g", socket.to_str().unwrap()])
            .args(command)
            .stdin(Stdio::null())
            .stdout(output.try_clone().unwrap())
            .spawn()
            .expect("qemu-user is needed: run `cargo xtask setup`");
        let connect =
            |_| UnixStream::connect(&socket).map_err(|_| std::thread::sleep(Duration::from_millis(10))).ok();
        let kernel = Module { kind: ModuleKind::Kernel, path: String::new(), build_id: Vec::new() };
        // A 32-bit thread is given as a 64-bit kernel gives it.
        let walker = Walker::new(if arch == Arch::Arm { Arch::Aarch64 } else { arch }, 1000);
        Self {
            arch,
            stub: BufReader::new((0..6000).find_map(connect).unwrap()),
            memory: File::open(format!("/proc/{}/mem", qemu.id())).unwrap(),
            qemu,
            output,
            base,
            registers: Vec::new(),
            capture: Capture::new(walker, kernel, false),
            files: Files::default(),
            is_blocked: false,
        }
    }

    pub fn has_written(&self) -> bool {
        self.output.metadata().unwrap().len() > 0
    }

    fn send(&mut self, packet: &str) -> Option<()> {
        let sum = packet.bytes().fold(0u8, u8::wrapping_add);
        self.stub.get_mut().write_all(format!("${packet}#{sum:02x}").as_bytes()).ok()
    }

    fn receive(&mut self) -> Option<String> {
        let mut packet = Vec::new();
        self.stub.skip_until(b'$').ok()?;
        self.stub.read_until(b'#', &mut packet).ok()?;
        self.stub.read_exact(&mut [0; 2]).ok()?;
        self.stub.get_mut().write_all(b"+").ok()?;
        packet.pop();
        String::from_utf8(packet).ok()
    }

    /// Gives the signal that stopped it. `None` once the program has ended.
    fn await_stop(&mut self) -> Option<String> {
        let signal = self.receive()?.strip_prefix('T')?.get(..2)?.to_owned();
        self.send("g")?;
        let (digits, size) = (self.receive()?, 2 * self.arch.word_bytes() as usize);
        let value = |at: usize| {
            Some(u64::from_str_radix(digits.get(at..at + size)?, 16).ok()?.swap_bytes() >> (64 - 4 * size))
        };
        let all = (0..=usize::from(self.arch.program_counter())).map(|number| number * size);
        self.registers = all.chain([digits.len() - size]).map(value).collect::<Option<_>>()?;
        Some(signal)
    }

    /// Lets it run for a while. It takes its own signals.
    pub fn run(&mut self, time: Duration) -> Option<()> {
        self.send("c")?;
        std::thread::sleep(time);
        // Unlike SIGINT, this signal is never inherited as ignored. The stub numbers it in hexadecimal.
        // SAFETY: it is our child, and has not been waited for.
        unsafe { libc::syscall(libc::SYS_tgkill, self.qemu.id(), self.qemu.id(), libc::SIGXCPU) };
        while let signal = self.await_stop()?
            && signal != "18"
        {
            self.send(&format!("C{signal}"))?;
        }
        self.read_maps();
        Some(())
    }

    fn read_maps(&mut self) {
        for line in std::fs::read_to_string(format!("/proc/{}/maps", self.qemu.id())).unwrap().lines() {
            let fields: Vec<_> =
                line.splitn(7, ['-', ' ']).take(2).chain(line.split_whitespace().skip(2)).collect();
            let number = |index: usize| u64::from_str_radix(fields[index], 16).unwrap();
            // QEMU maps no code as executable. Only a file's executable segments are taken from these.
            let Some(path) = fields.get(5).filter(|path| path.starts_with('/') && number(0) >= self.base)
            else {
                continue;
            };
            let (start, length) = (ProcessAddr(number(0) - self.base), number(1) - number(0));
            let mapped = MappedFile {
                start,
                length,
                offset: FileOffset(number(2)),
                path: path.as_bytes(),
                identity: FileIdentity::Unknown,
            };
            self.capture.apply(&TaskEvent::Map { pid: PID, mapped }, &mut self.files);
        }
    }

    fn register(&self, number: u16) -> u64 {
        self.registers[usize::from(number)]
    }

    fn call_before(&self, return_address: u64) -> Option<Frame> {
        let (module, address) = self.capture.tasks.space(PID)?.find(ProcessAddr(return_address - 1))?;
        Some(Frame { module: module.id, address: address.0 })
    }

    pub fn is_at_system_call(&self) -> bool {
        let word = self.word_at(self.register(self.arch.program_counter()));
        matches!(word, 0xef00_0000 | 0xd400_0001 | 0x73) || word & 0xffff == 0xdf00 && self.arch == Arch::Arm
    }

    fn word_at(&self, address: u64) -> u32 {
        let mut bytes = [0; 4];
        self.memory.read_at(&mut bytes, self.base + address).unwrap();
        u32::from_le_bytes(bytes)
    }

    /// Its length, and whether it is one of the usual returns.
    fn instruction_at(&self, address: u64) -> (u64, bool) {
        let word = self.word_at(address);
        let half = word as u16;
        match self.arch {
            Arch::Arm if self.registers.last().unwrap() & 0x20 == 0 => {
                (4, matches!(word << 4 >> 4, 0x12f_ff1e | 0x1a0_f00e | 0x49d_f004 | 0x8bd_8000..=0x8bd_ffff))
            }
            Arch::Arm if half >= 0xe800 => {
                (4, half == 0xe8bd && word >> 31 == 1 || half == 0xf85d && word >> 28 == 15)
            }
            Arch::Arm => (2, matches!(half, 0x4770 | 0x46f7 | 0xbd00..=0xbdff)),
            Arch::Riscv64 if half & 3 != 3 => (2, half == 0x8082),
            Arch::Riscv64 => (4, word == 0x8067),
            _ => (4, word >> 16 == 0xd65f),
        }
    }
}

impl Stepper for Emulated {
    fn sample(&mut self) -> Unwound {
        let (mut registers, mut bytes) = (Registers::default(), vec![0; 65528]);
        let holders =
            Arch::Aarch64.narrow().filter(|(narrow, _)| *narrow == self.arch).map(|narrow| narrow.1);
        for number in 0..=self.arch.program_counter() {
            let is_known = !self.is_blocked
                || [self.arch.stack_pointer(), self.arch.program_counter()].contains(&number);
            let holder = holders.map_or(number, |holders| holders[usize::from(number)]);
            registers.set(holder, is_known.then(|| self.register(number)));
        }
        let length = self
            .memory
            .read_at(&mut bytes, self.base + self.register(self.arch.stack_pointer()))
            .unwrap_or(0);
        let user = UserStack::Copied { registers: &registers, bytes: &bytes[..length] };
        let at = Moment { pid: PID, tid: PID, ..Moment::default() };
        self.capture.unwind(&StackSample { at, kernel: &[], user, user_chain: &[] }).clone()
    }

    fn step(&mut self) -> Option<Step> {
        let mut at = self.register(self.arch.program_counter());
        // QEMU takes a system call and the next instruction in one step.
        if self.is_at_system_call() {
            at += self.instruction_at(at).0;
        }
        let (length, is_return) = self.instruction_at(at);
        let after = at + length;
        self.send("s")?;
        self.await_stop()?;
        let (pc, link) =
            (self.register(self.arch.program_counter()), self.register(self.arch.return_address()) & !1);
        if self.capture.tasks.space(PID)?.find(ProcessAddr(pc)).is_none() {
            self.read_maps();
        }
        Some(match () {
            _ if pc != after && link == after && !is_return => Step::Call(self.call_before(after)?),
            _ if pc != after && pc != at && is_return => Step::Return(self.call_before(pc)?),
            _ => Step::Other,
        })
    }
}

impl Drop for Emulated {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}
