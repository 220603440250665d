//! Why two sides' totals may not be compared.

use std::collections::BTreeSet;

use farprof_wire::ProgramEnd;

use super::Comparison;
use crate::{Result, Source, Trust};

/// Recordings that were stopped by the clock compare only when their lengths are this close.
const LENGTH_TOLERANCE: f64 = 0.1;

impl Comparison<'_> {
    pub(super) fn obstacles(&self) -> Result<Vec<String>> {
        let (mut obstacles, mut methods, mut lengths) = (Vec::new(), BTreeSet::new(), Vec::new());
        let (mut ran_to_end, mut stopped) = (false, false);
        for (side, scales) in self.sides.iter().zip(&self.scales) {
            for (run, scale) in side.runs.iter().zip(scales) {
                obstacles.extend(run.warnings());
                let path = |source: &Source| run.files[source.file].path.display();
                for source in &run.sources {
                    methods.extend(
                        source
                            .method
                            .iter()
                            .map(|method| format!("{} by {}", source.run.analysis.name(), method.name)),
                    );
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
                        None => {}
                    }
                }
                let empty = run.sources.first().filter(|_| scale.whole == 0.0);
                obstacles
                    .extend(empty.map(|source| format!("{} has no {}.", path(source), self.metric.name)));
                if run.trust(&side.query).is_ok_and(|trust| trust[0].1 == Trust::LowerBound) {
                    obstacles.push(format!("Part of {} is only a lower bound.", self.metric.name));
                }
                lengths.push(run.window(&side.query)?.length() as f64 / 1e9);
            }
        }
        if methods.len() > 1 {
            obstacles
                .push(format!("They were taken in different ways: {}.", Vec::from_iter(methods).join(", ")));
        }
        let has_windows = self.sides.iter().all(|side| side.query.time_filter.is_some());
        let (shortest, longest) = lengths
            .iter()
            .fold((f64::MAX, 0_f64), |(low, high), length| (low.min(*length), high.max(*length)));
        if stopped && ran_to_end && !has_windows {
            obstacles
                .push("The program ran to its end in some of them, and was stopped in others.".to_owned());
        } else if stopped && !has_windows && longest > shortest * (1.0 + LENGTH_TOLERANCE) {
            obstacles.push(format!(
                "They were stopped after different times, from {shortest:.1} s to {longest:.1} s."
            ));
        }
        let mut seen = BTreeSet::new();
        obstacles.retain(|obstacle| seen.insert(obstacle.clone()));
        Ok(obstacles)
    }
}
