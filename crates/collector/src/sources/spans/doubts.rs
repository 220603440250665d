//! Says which spans were not timed, and why.

use farprof_wire::latency::SpanSpec;
use farprof_wire::{Doubt, Note};

use super::sites::MAX_FUNCTIONS;
use super::{Spans, is_task};
use crate::sink::Sink;

impl Spans {
    /// Marks the counts of the spans that were not all timed since the last call.
    pub(super) fn write_doubts(&mut self, sink: &mut Sink) {
        let (at, estimates) = (self.somewhere(sink), self.windows.estimate());
        self.some_thread = Some(at.0);
        self.writer.list_kinds(at, sink);
        let Some(probes) = &mut self.probes else { return };
        for (kind, spec) in self.specs.iter().enumerate().filter(|(_, spec)| !is_task(spec)) {
            let is_missed = std::mem::take(&mut probes.missed[kind]);
            if is_missed {
                sink.explain(format!(
                    "The count of {spec} is a lower bound: some spans may have come before their probes were set in \
                     a new program, thread or caller, or while records were lost."
                ));
            }
            if is_missed || estimates.is_some() || probes.finder.indirect.contains(&kind) {
                self.writer.write_untimed(
                    kind,
                    estimates.as_ref().map(|estimates| estimates[kind]),
                    at,
                    sink,
                );
            }
        }
        if self.windows.has_closed {
            sink.warn_of_detail(
                "Spans were sampled, since probes on all of them would cost over a tenth of the program's time. Their \
                 counts and percentiles are estimates, and span-time has only the sampled ones. ITT tasks cost far less."
                    .into(),
            );
        }
    }

    /// The cause and the next step, if the span was not found.
    pub(super) fn absence(&self, kind: usize) -> Option<(String, String)> {
        let probes = self.probes.as_ref()?;
        if probes.finder.too_broad.contains(&kind) {
            let cause = format!("{} matches over {MAX_FUNCTIONS} functions in one file", self.specs[kind]);
            return Some((cause, "Name one, or their caller.".to_owned()));
        } else if probes.finder.indirect.contains(&kind) {
            let cause = format!(
                "{} only picks the variant for this processor, and calls go straight there",
                self.specs[kind]
            );
            return Some((cause, "Name the variant that `hotspots` shows, or its caller.".to_owned()));
        } else if probes.found[kind] {
            return None;
        }
        let mut others = probes.finder.other_probes.clone();
        others.sort_unstable();
        others.dedup();
        Some(match &self.specs[kind] {
            SpanSpec::Usdt { provider, begin, .. } => (
                format!("the program has no USDT probe {provider}:{begin}"),
                match others.is_empty() {
                    true => "`readelf --notes FILE` lists a file's probes.".to_owned(),
                    false => format!("It has: {}.", others.join(", ")),
                },
            ),
            SpanSpec::Function(name) | SpanSpec::Between { begin: name, .. } | SpanSpec::Itt(name) => (
                format!("the program has no function {name}"),
                "It needs a symbol or a debug file on the target, and must not be inlined.".to_owned(),
            ),
        })
    }

    pub(super) fn explain_counts(&self, sink: &mut Sink) {
        for (kind, spec) in self.specs.iter().enumerate() {
            let open = self.threads.open_spans().filter(|open| open.0 == kind).count();
            let (count, abandoned) = (self.writer.counts[kind], self.threads.abandoned[kind]);
            let doubt = if self.writer.counts.iter().any(|count| *count > 0) {
                Doubt::Nothing
            } else {
                Doubt::Totals
            };
            if let Some((cause, step)) = self.absence(kind) {
                sink.note(Note { doubt, text: format!("Not timed: {cause}. {step}") });
            } else if count == 0 && abandoned == 0 && open == 0 {
                let hint = if matches!(spec, SpanSpec::Function(_)) {
                    " Calls that were inlined are not seen."
                } else {
                    ""
                };
                sink.note(Note {
                    doubt,
                    text: format!("No span of {spec} began and ended while recording.{hint}"),
                });
            }
            if abandoned > 0 {
                sink.explain(format!(
                    "Left out: {abandoned} of {spec} whose end was not seen, as after an exception, longjmp or exit, or \
                     before a new caller had its probe."
                ));
            }
            if open > 0 {
                sink.explain(format!(
                    "Left out: {open} of {spec} that had not ended when the recording did."
                ));
            }
        }
        if self.threads.has_goroutines {
            sink.explain(
                "A goroutine moves between threads, so the time of a Go function's spans has no stacks."
                    .into(),
            );
        }
    }
}
