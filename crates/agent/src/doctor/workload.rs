//! The small programs that the analyses are tried on.

use std::hint::black_box;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use farprof_sys::clock;
use farprof_wire::Analysis;
use farprof_wire::collector::Knobs;
use farprof_wire::latency::SpanSpec;
use farprof_wire::session::OsBytes;

/// Each allocates, and is on nearly every system.
const ALLOCATING_COMMANDS: [&[&str]; 3] =
    [&["/bin/ls", "-l", "/"], &["/bin/sh", "-c", "echo /*"], &["/usr/bin/env", "A=b"]];

pub struct Workload {
    pub command: Vec<OsBytes>,
    pub knobs: Knobs,
}

/// `burn_ms` is the CPU time that the agent's own workload uses.
pub fn for_analysis(analysis: Analysis, burn_ms: u64) -> Result<Workload> {
    if analysis != Analysis::MemoryConsumption {
        let agent = crate::supervisor::agent_path()?.into_os_string().into_vec();
        let command = vec![agent, b"exercise".to_vec(), burn_ms.to_string().into_bytes()];
        let [provider, begin, end] = ["farprof", "begin", "end"].map(str::to_owned);
        let spans = (analysis == Analysis::Latency).then_some(SpanSpec::Usdt { provider, begin, end });
        return Ok(Workload {
            command,
            knobs: Knobs { spans: spans.into_iter().collect(), ..Knobs::default() },
        });
    }
    // The agent is linked statically, so the heap shim cannot be loaded into it.
    let is_dynamic = |command: &&[&str]| crate::supervisor::loader_of(Path::new(command[0])).is_some();
    let command = ALLOCATING_COMMANDS.into_iter().find(is_dynamic).context(
        "it was not tried, since ls, sh and env are linked statically here\n\
         It needs a dynamically linked program: try it on yours.",
    )?;
    Ok(Workload {
        command: command.iter().map(|word| word.as_bytes().to_vec()).collect(),
        knobs: Knobs { exact: true, ..Knobs::default() },
    })
}

/// A USDT probe, as `<sys/sdt.h>` would write it. Its note outlasts stripping, as no symbol does.
macro_rules! usdt_probe {
    ($name:literal) => {
        // SAFETY: the only instruction does nothing.
        unsafe {
            std::arch::asm!(
                "2: nop",
                ".pushsection .note.stapsdt, \"\", %note",
                ".balign 4",
                ".4byte 8, 4f - 3f, 3",
                ".asciz \"stapsdt\"",
                "3: .dc.a 2b, 0, 0",
                concat!(".asciz \"farprof\", \"", $name, "\", \"\""),
                "4: .balign 4",
                ".popsection",
            )
        }
    };
}

/// One thread computes, touches memory, reads a file and sleeps, while another waits for it.
pub fn exercise(burn_ms: u64) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while clock::own_thread_cpu() < burn_ms * clock::MILLISECOND {
                black_box((0..200_000u64).fold(0, |sum, step| black_box(sum ^ step)));
            }
            usdt_probe!("begin");
            black_box(vec![1u8; 8 << 20]);
            black_box(std::fs::read("/proc/self/stat").ok());
            std::thread::sleep(Duration::from_millis(20));
            usdt_probe!("end");
        });
    });
}
