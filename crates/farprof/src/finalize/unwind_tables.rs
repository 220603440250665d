//! Sends a target the unwind tables that only the host has, while it records.

use std::sync::mpsc;

use farprof_session::Link;
use farprof_wire::MAX_CHUNK_BYTES;
use farprof_wire::collector::TablesWanted;
use farprof_wire::session::ToSupervisor;

use super::PlaceOptions;

/// A target that asks faster than the host can search goes unanswered.
const QUEUED: usize = 4096;

/// Searches on a thread, since listing a large directory must not hold up the recording.
pub struct TableSender(mpsc::SyncSender<(TablesWanted, Link<ToSupervisor>)>);

impl TableSender {
    pub fn start(places: PlaceOptions) -> Self {
        let (sender, queue) = mpsc::sync_channel::<(TablesWanted, Link<ToSupervisor>)>(QUEUED);
        std::thread::spawn(move || {
            let places = places.host_places();
            for (TablesWanted { module, path, identity }, link) in queue {
                let found = farprof_symbols::debug_frame(&identity, &path, &places);
                if let Some(debug_frame) = found.filter(|bytes| bytes.len() <= MAX_CHUNK_BYTES) {
                    link.send(ToSupervisor::Tables { module, debug_frame });
                }
            }
        });
        Self(sender)
    }

    pub fn answer(&self, wanted: TablesWanted, link: &Link<ToSupervisor>) {
        let _ = self.0.try_send((wanted, link.clone()));
    }
}
