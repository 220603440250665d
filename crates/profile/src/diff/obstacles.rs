//! Why two sides' totals may not be compared.

use std::collections::BTreeSet;

use farprof_wire::metrics::CALLS;
use farprof_wire::{Doubt, Note, ProgramEnd, Unit};

use super::noise::depends_on_speed;
use super::{Comparison, Side, name_of};
use crate::{Filter, Key, Profile, Query, Result, Source, Trust, Weight, Window};

/// Recordings that were stopped by the clock compare only when their lengths are this close.
const LENGTH_TOLERANCE: f64 = 0.1;
/// Lost records are ignored up to this share of the samples compared, which is far below any noise.
const LOSS_TOLERANCE: f64 = 0.001;

/// An import does not say how its program ended. Any other recording that does not was attached, and stopped.
fn is_imported(source: &Source) -> bool {
    let tool = source.method.as_ref().and_then(|method| method.name.split(' ').next());
    matches!(tool, Some("perf" | "pprof" | "folded"))
}

/// Doubt about callers, names and labels touches a total only if they select its samples.
fn undermines(note: &Note, query: &Query) -> bool {
    let is_of_detail = |filter: &Filter| filter.key.is_of_frames() || matches!(filter.key, Key::Label(_));
    match note.doubt {
        Doubt::Nothing => false,
        Doubt::Totals => true,
        Doubt::Detail => query.function.is_some() || query.filters.iter().any(is_of_detail),
    }
}

impl Comparison<'_> {
    /// How a source was recorded, in every respect that changes the total that is compared.
    fn way_of(&self, run: &Profile, source: &Source, window: Window) -> Option<String> {
        let method = source.method.as_ref()?;
        let mut way = format!("{} by {}", source.run.analysis.name(), method.name);
        // Unseen kernel time is `[unsampled]`, which only a whole total of time includes.
        let selects = |side: &Side| side.query.function.is_some() || !side.query.filters.is_empty();
        let is_whole_time = self.metric.unit == Unit::Nanoseconds && !self.sides.iter().any(selects);
        if method.is_user_mode_only() && !is_whole_time {
            way += " without the kernel";
        }
        if let Some(cpus) = method.cpus() {
            way += &format!(" on CPUs {cpus}");
        }
        if depends_on_speed(&self.metric) && run.metrics.iter().any(|metric| metric.name == CALLS) {
            way += " with call counts";
        }
        if source.paused_time(window) > 0 {
            way += " with pauses";
        }
        Some(way)
    }

    /// The warnings that are no obstacles, but hold for the rows.
    pub(super) fn doubts_of_rows(&self) -> BTreeSet<String> {
        let mut doubts = BTreeSet::new();
        for side in &self.sides {
            let notes = side.runs.iter().flat_map(|run| &run.sources).flat_map(|source| &source.notes);
            for note in notes.filter(|note| note.limits_trust() && !undermines(note, &side.query)) {
                doubts.insert(note.text.clone());
            }
        }
        doubts
    }

    pub(super) fn find_obstacles(&self) -> Result<Vec<String>> {
        let (mut obstacles, mut methods, mut lengths) = (Vec::new(), BTreeSet::new(), Vec::new());
        let (mut ran_to_end, mut stopped) = (false, false);
        let (mut totals, mut window_is_cut) = (self.totals.iter(), false);
        if self.sides.iter().flat_map(|side| &side.runs).any(|run| run.is_node(&self.metric.name)) {
            obstacles.push(format!(
                "{} is worked out from the samples of several events, so it is noisier than is shown. \
                 `farprof report uarch` gives each side's error.",
                self.metric.name
            ));
        }
        for (side, scales) in self.sides.iter().zip(&self.scales) {
            for ((run, scale), total) in side.runs.iter().zip(scales).zip(&mut totals) {
                obstacles.extend(run.warnings());
                let window = run.window(&side.query)?;
                let lost: f64 = run
                    .sources
                    .iter()
                    .flat_map(|source| source.losses.values())
                    .map(|lost| *lost as f64)
                    .sum();
                if lost > 0.0
                    && (scale.sample == 0.0 || lost * scale.sample > LOSS_TOLERANCE * total.total as f64)
                {
                    obstacles.push(format!(
                        "{} lost samples or other records ({lost}). A lower --frequency loses less.",
                        name_of(run)
                    ));
                }
                let path = |source: &Source| run.files[source.file].path.display();
                for source in &run.sources {
                    methods.extend(self.way_of(run, source, window));
                    let doubts = source.notes.iter().filter(|note| undermines(note, &side.query));
                    obstacles.extend(doubts.map(|note| format!("{}: {}", path(source), note.text)));
                    let has_ended = source.program_end == Some(ProgramEnd::Exited(0));
                    if source.lacks_early_segments && has_ended && side.query.time_filter.is_none() {
                        obstacles.push(format!("{} holds only the last part of its run.", path(source)));
                    }
                    if source.never_started() {
                        obstacles.push(format!("{} has nothing from {}.", path(source), source.run.host));
                    }
                    if source.is_filtered_copy {
                        obstacles
                            .push(format!("{} is a filtered copy. Give the filter to `diff`.", path(source)));
                    }
                    match source.program_end {
                        Some(ProgramEnd::Exited(0)) => ran_to_end = true,
                        Some(ProgramEnd::Stopped) => stopped = true,
                        Some(failed) => obstacles.push(format!(
                            "The program failed in {}: {}.",
                            path(source),
                            crate::describe_end(failed)
                        )),
                        None => stopped |= !is_imported(source),
                    }
                }
                let empty = run.sources.first().filter(|_| scale.whole == 0.0);
                obstacles
                    .extend(empty.map(|source| format!("{} has no {}.", path(source), self.metric.name)));
                if total.trust == Trust::LowerBound {
                    obstacles.push(format!("Part of {} is only a lower bound.", self.metric.name));
                }
                window_is_cut |= window.end == run.extent.end;
                let paused = run.sources.iter().map(|source| source.paused_time(window)).max().unwrap_or(0);
                lengths.push(window.length().saturating_sub(paused) as f64 / 1e9);
            }
        }
        let (before, after) = self.totals.split_at(self.scales[0].len());
        let has_weight = |side: &[Weight]| side.iter().any(|weight| weight.total > 0);
        if self.sides[1].query.is_filtered() && has_weight(before) && !has_weight(after) {
            let text =
                "The filters match nothing after the change. A function may have been renamed or inlined.";
            obstacles.push(text.to_owned());
        }
        if methods.len() > 1 {
            obstacles
                .push(format!("They were taken in different ways: {}.", Vec::from_iter(methods).join("; ")));
        }
        let has_windows = self.sides.iter().all(|side| side.query.time_filter.is_some());
        let (shortest, longest) = lengths
            .iter()
            .fold((f64::MAX, 0_f64), |(low, high), length| (low.min(*length), high.max(*length)));
        if stopped && ran_to_end && !has_windows {
            obstacles
                .push("The program ran to its end in some of them, and was stopped in others.".to_owned());
        } else if stopped && (!has_windows || window_is_cut) && longest > shortest * (1.0 + LENGTH_TOLERANCE)
        {
            obstacles.push(format!(
                "They were stopped after different times, from {shortest:.1} s to {longest:.1} s."
            ));
        }
        let mut seen = BTreeSet::new();
        obstacles.retain(|obstacle| seen.insert(obstacle.clone()));
        Ok(obstacles)
    }
}
