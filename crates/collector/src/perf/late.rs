//! Events that a source opens during the run, once it knows the address that they watch.

use std::io;

use farprof_sys::perf::{Attr, Event, Watch};

use super::rings::SAMPLE_RING;
use super::{EventId, PerfStream};

impl PerfStream {
    /// Opens `attr` on a thread and on all that the thread starts. Its records go to the rings of samples,
    /// as those of `event`. Gives each CPU's event, with the kernel's id for it.
    pub fn open_inherited(
        &mut self,
        EventId(event): EventId,
        mut attr: Attr,
        tid: u32,
    ) -> io::Result<Vec<(u64, Event)>> {
        attr.set_inherit(1);
        let mut opened = Vec::new();
        for cpu in &self.rings.cpus {
            let own = Event::open(&attr, Watch::Thread(tid), Some(cpu.cpu))?;
            own.write_to(&cpu.rings[SAMPLE_RING])?;
            opened.push((own.id()?, own));
        }
        self.followed.numbers_by_id.extend(opened.iter().map(|(id, _)| (*id, event)));
        Ok(opened)
    }

    /// For an event of [`Self::open_inherited`] that has been closed.
    pub fn forget_id(&mut self, id: u64) {
        self.followed.numbers_by_id.remove(&id);
    }
}
