//! Puts a binary's trampolines and counters in a process, and the jumps that lead to them.
//!
//! The region is a file in memory that we map too, so its counts outlast a process that is killed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use farprof_capture::Origin;
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_patch::{Edit, Layout, Placement, Plan};
use farprof_sys::procfs;

use super::binary::{Binary, Refusal};
use super::doorbell::Doorbell;
use super::maps::{Loaded, Maps, region_name};
use super::tracee::{SharedMemory, Tracee};

/// Edits this close together are written at once, up to a bound on the copy.
const NEAR_BYTES: u64 = 4096;
const RUN_BYTES: u64 = 1 << 20;

pub struct Region {
    pub binary: Arc<Binary>,
    bias: u64,
    layout: Layout,
    memory: SharedMemory,
}

/// Edits that can be written together. No run ends within a page, which holds a short jump and its island.
fn runs(edits: &[Edit]) -> impl Iterator<Item = &[Edit]> {
    edits.chunk_by(|one, next| {
        next.address - one.address < NEAR_BYTES && one.address / RUN_BYTES == next.address / RUN_BYTES
    })
}

/// The address of a run, and the process's code there with the edits made.
fn edited(tracee: &Tracee, run: &[Edit], bias: u64) -> Result<(u64, Vec<u8>)> {
    let (first, last) = (run[0].address, &run[run.len() - 1]);
    let end = run
        .iter()
        .map(|edit| edit.address + edit.expected.len() as u64)
        .fold(last.address + last.bytes.len() as u64, u64::max);
    let mut code = vec![0; (end - first) as usize];
    tracee.read(first.wrapping_add(bias), &mut code)?;
    let offset = |edit: &Edit| (edit.address - first) as usize;
    ensure!(
        run.iter().all(|edit| code[offset(edit)..].starts_with(&edit.expected)),
        "its code is not as in its file"
    );
    for edit in run {
        code[offset(edit)..][..edit.bytes.len()].copy_from_slice(&edit.bytes);
    }
    Ok((first.wrapping_add(bias), code))
}

impl Region {
    /// Gives the reason if the binary is never to be patched in this process.
    pub fn install(
        tracee: &mut Tracee,
        loaded: &Loaded,
        doorbell: &Doorbell,
        announce: impl FnOnce(ProcessAddr, Arc<Self>),
    ) -> Result<Option<&'static str>> {
        let Loaded { binary, bias, .. } = loaded;
        let plan = match &binary.plan {
            Ok(Some(plan)) => plan,
            Ok(None) => return Ok(None),
            Err(Refusal::ToBinary(reason) | Refusal::ToProcess(reason)) => return Ok(Some(reason)),
        };
        let page = rustix::param::page_size();
        let mut layouts = [procfs::online_cpus().len().max(1), 1]
            .into_iter()
            .map(|cpus| plan.layout(crate::arch::sharding(), cpus, page));
        let Some(layout) = layouts.find(|layout| layout.bytes as u64 <= doorbell.max_region_bytes) else {
            return Ok(Some("its counters would take too much of the program's memory limit"));
        };
        let (bytes, reach) = (layout.bytes as u64, plan.reach(*bias));
        if reach.end.saturating_sub(reach.start) < bytes {
            return Ok(Some("it is too large for a jump to reach across"));
        }
        // Another thread may take the place first, and the kernel then picks its own.
        let hint = Maps::read(tracee.tid)?.room(bytes, loaded.code.start.0, reach.clone(), page as u64);
        let memory = tracee.share(
            &region_name(loaded),
            layout.bytes,
            hint.context("there is no room near its code")?,
        )?;
        let start = memory.start;
        let placement = Placement { bias: *bias, region: start, hooks: doorbell.hooks() };
        let edits = plan.edits(&layout, placement);
        let runs: Result<Vec<_>> = runs(&edits).map(|run| edited(tracee, run, *bias)).collect();
        if runs.is_err() || start < reach.start || start + bytes > reach.end {
            tracee.call(libc::SYS_munmap, &[start, bytes])?;
            return runs
                .and(Err(anyhow::anyhow!("there is no room near its code")))
                .with_context(|| binary.path.clone());
        }
        tracee.write(start, &plan.code(&layout, placement))?;
        let code_bytes = layout.code_bytes;
        announce(ProcessAddr(start), Arc::new(Self { binary: binary.clone(), bias: *bias, layout, memory }));
        tracee.make_executable(start, code_bytes)?;
        for (address, code) in runs? {
            tracee.write(address, &code)?;
        }
        Ok(None)
    }

    fn plan(&self) -> &Plan {
        let Ok(Some(plan)) = &self.binary.plan else { unreachable!("a region is made from a plan") };
        plan
    }

    pub fn first_entry(&self) -> ProcessAddr {
        ProcessAddr(self.plan().entries().next().unwrap_or_default().0.wrapping_add(self.bias))
    }

    /// Each function, with its calls so far.
    pub fn totals(&self) -> impl ExactSizeIterator<Item = (ElfAddr, u64)> {
        let words = self.memory.words();
        let total = move |index| {
            self.layout
                .counters(index)
                .fold(0, |total: u64, word| total.wrapping_add(words[word].load(Relaxed)))
        };
        self.plan().entries().enumerate().map(move |(index, entry)| (entry, total(index)))
    }

    pub fn origin(self: &Arc<Self>) -> Origin {
        let region = self.clone();
        Arc::new(move |offset| region.plan().origin(&region.layout, offset))
    }
}
