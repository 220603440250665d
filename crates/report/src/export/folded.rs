//! Folded stacks, as flame graph tools read them: `process;outermost;...;innermost WEIGHT`.

use std::io::Write;

use farprof_profile::{Key, Profile, Query};
use farprof_wire::NO_PROCESS;

use super::slot;
use crate::text::printable;
use crate::{Error, Result};

/// The format has no escapes, so a semicolon becomes a colon.
fn frame(name: &str) -> String {
    if name.trim().is_empty() { "[unknown]".to_owned() } else { printable(name).replace(';', ":") }
}

/// Weights are the query's first metric. Keys of samples add frames after the process's, and keys
/// of frames take the place of functions.
pub fn write_folded(profile: &Profile, query: &Query, out: &mut dyn Write) -> Result<()> {
    let (mut frame_keys, sample_keys): (Vec<_>, Vec<_>) =
        query.keys_or(&[]).into_iter().partition(Key::is_of_frames);
    if frame_keys.is_empty() {
        frame_keys.push(Key::Function);
    } else if frame_keys.contains(&Key::Function) || frame_keys.contains(&Key::Loop) {
        frame_keys.retain(|key| *key != Key::Module || query.group_by.contains(key));
    }
    let mut keys = vec![Key::ProcessName];
    keys.extend(sample_keys.into_iter().filter(|key| !matches!(key, Key::Process | Key::ProcessName)));
    keys.extend(frame_keys.iter().cloned());

    // Each line starts as the one before did, so only its new frames are written into it.
    let (mut line, mut ends, mut labels) = (String::new(), Vec::new(), Vec::<String>::new());
    profile.walk_stacks(&profile.first_metric_only(query), &keys, |visit| {
        if visit.shared_frames == 0 {
            let group = visit.group.iter().map(|value| frame(&value.to_string()));
            line =
                group.skip_while(|name| name == NO_PROCESS).flat_map(|name| [";".to_owned(), name]).collect();
            ends = vec![line.len()];
        }
        ends.truncate(visit.shared_frames + 1);
        line.truncate(ends[visit.shared_frames]);
        for stack in &visit.frames[visit.shared_frames..] {
            let label = slot(&mut labels, stack.place_id());
            if label.is_empty() {
                let values: Vec<_> =
                    frame_keys.iter().map(|key| stack.place().value(key).to_string()).collect();
                *label = frame(&values.join(":"));
            }
            line.extend([";", label]);
            ends.push(line.len());
        }
        Ok::<_, Error>(writeln!(out, "{} {}", &line[1..], visit.values[0])?)
    })
}
