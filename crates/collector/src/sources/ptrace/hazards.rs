//! Finds the threads that a stop could harm. They are not stopped, and their time is `[unsampled]`.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use farprof_elf::Elf;
use farprof_log::Logged;
use farprof_sys::procfs::{self, Mapping};
use farprof_sys::signals::signal_bit;
use object::{Object, ObjectSymbol};
use rustc_hash::FxHashMap;

use crate::waits::inspection::Position;

/// A thread can have only one tracer, so ours would make the program's own ptrace call fail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tracer {
    /// It attaches to each thread of its own process, to look for leaks.
    LeakSanitizer,
    /// Any other caller of ptrace, which may trace its own process or its descendants.
    Program,
}

/// They call ptrace only for a debugger that is built on them. Most programs use their other parts.
const UNWINDING_LIBRARIES: [&str; 3] = ["libdw-", "libdw.", "libunwind"];
const LEAK_CHECK: &str = "__lsan_do_leak_check";

impl Tracer {
    pub fn explanation(self, process: &str) -> String {
        match self {
            Self::LeakSanitizer => format!(
                "The time of {process} is [unsampled]: its LeakSanitizer uses ptrace, and a sample could make that \
                 fail. Add --env ASAN_OPTIONS=detect_leaks=0, or allow perf events."
            ),
            Self::Program => format!(
                "The time of {process} and of its children is [unsampled]: it uses ptrace, and a sample could make \
                 that fail. Allow perf events to sample it."
            ),
        }
    }

    fn in_file(path: &Path, is_program: bool) -> Option<Self> {
        let elf =
            Elf::open(&File::open(path).ok_or_log("open a module to see whether ptrace harms it")?).ok()?;
        let object = elf.object().ok()?;
        let is_static = object.dynamic_symbols().next().is_none();
        let mut imports = object.dynamic_symbols().filter(ObjectSymbol::is_undefined);
        let mut tracer = imports.any(|symbol| symbol.name() == Ok("ptrace")).then_some(Self::Program);
        // A program need not export what is linked into it.
        for symbol in object.symbols().take_while(|_| is_program) {
            match symbol.name() {
                Ok(LEAK_CHECK) if symbol.is_definition() => return Some(Self::LeakSanitizer),
                Ok("ptrace") if is_static => tracer = Some(Self::Program),
                _ => {}
            }
        }
        elf.export(LEAK_CHECK).map(|_| Self::LeakSanitizer).or(tracer)
    }
}

/// What each mapped file holds, by its inode and path.
#[derive(Default)]
pub struct Tracers(FxHashMap<(u64, Vec<u8>), Option<Tracer>>);

impl Tracers {
    /// The tracer in a mapping of `pid`.
    pub fn in_mapping(&mut self, pid: u32, map: &Mapping) -> Option<Tracer> {
        let path = Path::new(OsStr::from_bytes(map.path.strip_prefix(b"/")?));
        let name = procfs::name_of(path);
        if !map.executable || UNWINDING_LIBRARIES.iter().any(|library| name.starts_with(library)) {
            return None;
        }
        let found = self.0.entry((map.inode, map.path.to_vec())).or_insert_with(|| {
            let directory = procfs::live_directory(pid);
            let program = Path::new(&directory).join("exe");
            if program.metadata().is_ok_and(|file| file.ino() == map.inode)
                || program.read_link().is_ok_and(|own| own.as_os_str().as_bytes() == map.path)
            {
                return Tracer::in_file(&program, true);
            }
            Tracer::in_file(&Path::new(&directory).join("root").join(path), false)
        });
        found.filter(|tracer| *tracer == Tracer::Program || checks_leaks(pid))
    }

    /// Whether `pid` may trace its descendants.
    pub fn may_trace_descendants(&mut self, pid: u32) -> bool {
        let maps = procfs::read_maps(pid).unwrap_or_default();
        procfs::parse_maps(&maps).any(|map| self.in_mapping(pid, &map) == Some(Tracer::Program))
    }
}

fn checks_leaks(pid: u32) -> bool {
    let environment =
        procfs::read_text(format!("{}/environ", procfs::live_directory(pid))).unwrap_or_default();
    let setting = |variable| {
        let options = environment.split('\0').find_map(|entry| entry.strip_prefix(variable))?;
        options.rsplit([':', ',', ' ']).find_map(|option| option.strip_prefix("detect_leaks="))
    };
    !matches!(setting("LSAN_OPTIONS=").or(setting("ASAN_OPTIONS=")), Some("0" | "no" | "false"))
}

/// Shells and `nohup` ignore these for every program, and the kernel sends the last two to the
/// thread that caused them. So to ignore one is no sign that it will be sent to the process.
pub const COMMONLY_IGNORED: u64 = signal_bit(libc::SIGHUP)
    | signal_bit(libc::SIGINT)
    | signal_bit(libc::SIGQUIT)
    | signal_bit(libc::SIGTSTP)
    | signal_bit(libc::SIGTTIN)
    | signal_bit(libc::SIGTTOU)
    | signal_bit(libc::SIGPIPE)
    | signal_bit(libc::SIGXFSZ);

/// Whether the thread is blocked in a call that may fail, or return short, if a signal wakes it,
/// even though no handler runs. The kernel restarts the other calls.
pub fn waits_without_restart(pid: u32, tid: u32) -> bool {
    let call = procfs::read_text(format!("/proc/{pid}/task/{tid}/syscall")).unwrap_or_default();
    matches!(
        Position::parse(&call).and_then(|position| position.common_call(tid)),
        Some(
            libc::SYS_epoll_pwait
                | libc::SYS_epoll_pwait2
                | libc::SYS_io_getevents
                | libc::SYS_io_uring_enter
                | libc::SYS_rt_sigtimedwait
                | libc::SYS_semop
                | libc::SYS_semtimedop
                | libc::SYS_accept
                | libc::SYS_accept4
                | libc::SYS_connect
                | libc::SYS_recvfrom
                | libc::SYS_recvmsg
                | libc::SYS_recvmmsg
                | libc::SYS_sendto
                | libc::SYS_sendmsg
                | libc::SYS_write
                | libc::SYS_writev
        )
    )
}
