//! Notices when the processes that were attached to are idle beside children that they already had, as a
//! database's postmaster is. It only gives a note.

use std::cmp::Reverse;

use anyhow::Result;
use farprof_sys::{clock, procfs};
use farprof_wire::collector::Subject;

use crate::processes::descendants::existing_descendants;
use crate::processes::title::title_of;
use crate::source::{Context, End, Setup, Source};
use crate::{MILLISECOND, SECOND};

const LISTED: usize = 4;
/// Less CPU time than this is not worth a note.
const NOTABLE: u64 = 20 * MILLISECOND;

/// One process, and its CPU time when it was first and last read.
struct Account {
    pid: u32,
    name: String,
    first: u64,
    last: u64,
}

impl Account {
    fn open(pid: u32) -> Option<Self> {
        let first = clock::process_cpu(pid)?;
        Some(Self { pid, name: String::new(), first, last: first })
    }

    fn used(&self) -> u64 {
        self.last.saturating_sub(self.first)
    }
}

#[derive(Default)]
pub struct BusyChildren {
    parents: Vec<Account>,
    children: Vec<Account>,
}

impl BusyChildren {
    pub fn start(setup: &Setup) -> Option<Self> {
        let leaves_out =
            matches!(setup.subject, Subject::Pids(_) | Subject::ProcessName(_)) && !setup.plan.children;
        leaves_out.then(Self::default)
    }
}

impl Source for BusyChildren {
    fn attach(&mut self, pids: &[u32], _cx: &mut Context) -> Result<()> {
        self.parents.extend(pids.iter().copied().filter_map(Account::open));
        self.children.extend(existing_descendants(pids).into_iter().filter_map(Account::open));
        Ok(())
    }

    /// A child may end before the recording does.
    fn tick(&mut self, _cx: &mut Context) {
        for account in self.parents.iter_mut().chain(&mut self.children) {
            account.last = clock::process_cpu(account.pid).unwrap_or(0).max(account.last);
        }
        for child in self.children.iter_mut().filter(|child| child.name.is_empty() && child.used() > 0) {
            let name = title_of(child.pid).or_else(|| procfs::thread_name(child.pid, child.pid));
            child.name = name.unwrap_or_default();
        }
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.tick(cx);
        let [own, others] =
            [&self.parents, &self.children].map(|all| all.iter().map(Account::used).sum::<u64>());
        if others < NOTABLE.max(own) {
            return;
        }
        self.children.retain(|child| child.used() > 0);
        self.children.sort_by_key(|child| Reverse(child.used()));
        let seconds = |time: u64| format!("{:.2} s", time as f64 / SECOND as f64);
        let describe =
            |child: &Account| format!("{} (pid {}, {})", child.name, child.pid, seconds(child.used()));
        let mut listed = self.children.iter().take(LISTED).map(describe).collect::<Vec<_>>().join(", ");
        if self.children.len() > LISTED {
            listed += &format!(" and {} more", self.children.len() - LISTED);
        }
        cx.sink.explain(format!(
            "Children that were already running are not in this result, and used {} of CPU time: {listed}. \
             Add --children to record them.",
            seconds(others)
        ));
    }
}
