//! What the four sources of `memory-consumption` share. They are the rungs of a ladder of fallbacks (heap
//! shim, uprobes, page faults, resident size), and communicate only through the [`Ladder`].
//!
//! A launched program gets the heap shim, and so does a running one with `--intrusive`. Where that cannot work, uprobes count the allocator's
//! calls and page faults show who touches memory. Resident size is always read: a process whose
//! growth the shim does not explain gets its page faults sampled from then on.

pub mod allocator;
mod inline_calls;
pub mod labels;
pub mod series;

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use farprof_wire::collector::Subject;
use farprof_wire::memory::NOT_JOINED;
use farprof_wire::{Doubt, Note};

use self::allocator::{Allocator, Blindness};
use crate::sink::Sink;
use crate::source::Setup;
use crate::{MILLISECOND, SECOND};

/// Figures are added up over intervals of a thirtieth of the run so far, within these bounds.
const INTERVAL: std::ops::RangeInclusive<u64> = 10 * MILLISECOND..=SECOND;

pub type SharedLadder = Rc<RefCell<Ladder>>;

#[derive(Default)]
pub struct Ladder {
    interval_start: u64,
    pub has_shim: bool,
    /// Whether the shim is known to miss the subject's allocator, or is not there at all.
    pub is_blind: bool,
    /// The running processes that the shim has joined, and that need no lower rung.
    pub joined: Vec<u32>,
    /// Those that it may yet join. Probes would then count their calls a second time.
    pub pending: Vec<u32>,
    /// Whether to sample a launched program's page faults from its start.
    pub samples_faults_at_launch: bool,
    /// Each process's growth in resident size. It waits here until the heap source compares it with the
    /// heap that the shim saw.
    pub growth: Option<Vec<Growth>>,
    /// Running processes whose page faults are to be sampled from now on.
    pub wants_faults: Vec<u32>,
    /// Whether any rung above resident size is in use, and whether one has data.
    pub has_upper_rung: bool,
    pub has_stacks: bool,
}

/// The most anonymous memory that a process has gained.
pub struct Growth {
    pub pid: u32,
    pub name: String,
    pub bytes: u64,
    pub has_ended: bool,
}

/// A launched program whose allocator the shim will miss.
pub struct Blind {
    pub cause: Blindness,
    /// The allocator to probe instead.
    pub allocator: Option<Allocator>,
}

/// Whether the heap shim is to join the subject's running processes.
pub fn may_join(setup: &Setup) -> bool {
    let is_attached = !matches!(setup.subject, Subject::Launched { .. } | Subject::System);
    is_attached && setup.plan.intrusive && !setup.plan.knobs.probes
}

impl Ladder {
    /// Those of `pids` that the shim has not joined.
    pub fn unjoined(&self, pids: &[u32]) -> Vec<u32> {
        pids.iter().copied().filter(|pid| !self.joined.contains(pid)).collect()
    }

    /// Looks at the subject, and says in the summary what the shim will not see of it.
    pub fn start(setup: &mut Setup) -> (SharedLadder, Option<Blind>) {
        if setup.subject.launched().is_none() {
            if !may_join(setup) {
                let step = match setup.subject {
                    Subject::System => "It joins running processes that are named, with --intrusive.",
                    _ if setup.plan.intrusive => {
                        "It joins a running process unless the knob `probes` is set."
                    }
                    _ => "It joins a running process only with --intrusive.",
                };
                setup.sink.warn_of_detail(format!("{NOT_JOINED} {step}"));
            }
            return (Rc::new(RefCell::new(Self { is_blind: true, ..Self::default() })), None);
        }
        let path = Path::new(OsStr::from_bytes(&setup.plan.program));
        let blind = Blindness::of(path, setup.user.uid).map(|(cause, allocator)| Blind { cause, allocator });
        let mut ladder = Self::default();
        if let Some(Blind { cause, .. }) = &blind {
            ladder.is_blind = true;
            // An exec that raises rights removes the events, so that case waits for its growth.
            ladder.samples_faults_at_launch = !matches!(cause, Blindness::SetId);
            let doubt = if ladder.samples_faults_at_launch { Doubt::Detail } else { Doubt::Totals };
            let text = cause.explain(&path.file_name().unwrap_or_default().to_string_lossy());
            setup.sink.note(Note { doubt, text });
        }
        (Rc::new(RefCell::new(ladder)), blind)
    }

    /// When the interval that figures are now added to began.
    pub fn interval_start(&mut self, sink: &Sink) -> u64 {
        let now = sink.now();
        let interval = (now / 30).clamp(*INTERVAL.start(), *INTERVAL.end());
        // While the link is behind, new calls add to the rows that there are.
        if now >= self.interval_start + interval && !sink.is_congested() {
            self.interval_start = now;
        }
        self.interval_start
    }
}
