//! Writes counts as samples, and marks those that may have missed calls as lower bounds.

use std::sync::Arc;

use farprof_capture::LoadedModule;
use farprof_wire::{
    Frame, Metric, ModuleId, Role, Sample, Series, SeriesId, StackEnd, ThreadId, UNKNOWN_CPU, Unit, metrics,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::MILLISECOND;
use crate::functions::NamedFunctions;
use crate::sink::Sink;

pub struct CountWriter {
    series: SeriesId,
    names: Arc<NamedFunctions>,
    /// The counted functions that were asked for, each with its name's place.
    named: FxHashMap<Frame, usize>,
    /// The functions that have a count or a lower bound.
    written: FxHashSet<Frame>,
    /// The modules that some process ran without counting, with their paths.
    missed: FxHashMap<ModuleId, String>,
    /// What counting has cost the subject.
    pub cost_ns: u64,
}

impl CountWriter {
    pub fn new(names: Arc<NamedFunctions>, sink: &mut Sink) -> Self {
        let calls = Metric { role: Role::Sparse, ..Metric::new(metrics::CALLS, Unit::Count) };
        let series =
            Series { name: "calls".to_owned(), metrics: vec![calls.clone(), calls.floor()], spans: false };
        let (named, written, missed) = Default::default();
        Self { series: sink.add_series(series), names, named, written, missed, cost_ns: 0 }
    }

    pub fn expect(&mut self, frame: Frame, asked: usize) {
        self.named.insert(frame, asked);
    }

    pub fn write(
        &mut self,
        thread: ThreadId,
        frame: Frame,
        calls: u64,
        is_lower_bound: bool,
        sink: &mut Sink,
    ) {
        if calls == 0 && !is_lower_bound {
            return;
        }
        self.written.insert(frame);
        let values = [calls, (is_lower_bound || self.missed.contains_key(&frame.module)).into()];
        let time = sink.now();
        let stack = sink.push_frame(StackEnd::Entry.root(), frame);
        sink.write_total(
            self.series,
            Sample { time, thread, cpu: UNKNOWN_CPU, stack, ..Sample::default() },
            &values,
        );
    }

    /// Process `pid` runs `module` uncounted, so its counts from other processes are only a part.
    pub fn miss(&mut self, pid: u32, module: &LoadedModule, sink: &mut Sink) {
        if self.missed.insert(module.id, module.definition.path.clone()).is_none() {
            let frames: Vec<_> =
                self.written.iter().filter(|frame| frame.module == module.id).copied().collect();
            for frame in frames {
                self.write(sink.any_thread(pid), frame, 0, true, sink);
            }
        }
    }

    pub fn finish(&self, sink: &mut Sink) {
        for (asked, (name, is_found)) in self.names.all().enumerate() {
            let mut frames =
                self.named.iter().filter(|named| *named.1 == asked).map(|named| named.0).peekable();
            if !is_found {
                sink.warn(format!(
                    "`{name}` was not counted: no symbol table on the target has such a function. It may be misspelt, \
                     inlined everywhere or stripped. Take its name from `farprof report hotspots --no-inline`."
                ));
            } else if frames.peek().is_some()
                && frames
                    .all(|frame| !self.written.contains(frame) && !self.missed.contains_key(&frame.module))
            {
                sink.explain(format!("{name} was never called."));
            }
        }
        let counted: FxHashSet<_> = self.written.iter().map(|frame| frame.module).collect();
        let partial = self.missed.iter().filter(|missed| counted.contains(missed.0));
        let mut partial: Vec<_> = partial.filter_map(|(_, path)| path.rsplit('/').next()).collect();
        partial.sort_unstable();
        if !partial.is_empty() {
            sink.explain(format!(
                "Calls in {} are lower bounds: a process ran that code unpatched.",
                partial.join(", ")
            ));
        }
        if let cost @ 1.. = self.cost_ns / MILLISECOND {
            sink.explain(format!("Counting calls took up to {cost} ms of the counted functions' CPU time."));
        }
    }
}
