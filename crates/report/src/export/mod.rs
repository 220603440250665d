//! Other tools' formats. Each holds names and weights, and never source, code or a program's arguments.

mod firefox;
mod flame_graph;
mod folded;
mod llvm_sample;
mod parquet;
mod pprof;
mod queues;
mod trace;
mod tracks;

pub use self::firefox::write_firefox;
pub use self::flame_graph::{write_diff_flame_graph, write_flame_graph};
pub use self::folded::write_folded;
pub use self::llvm_sample::write_llvm_sample;
pub use self::parquet::{write_parquet, write_parquet_data_set};
pub use self::pprof::write_pprof;
pub use self::trace::write_trace;

use farprof_profile::{Profile, Query, Trust};

/// A sentence for each of the query's metrics that is not exact, for formats that cannot mark a weight.
pub fn caveats(profile: &Profile, query: &Query) -> crate::Result<Vec<String>> {
    let caveat = |(metric, trust): (farprof_wire::Metric, Trust)| {
        let state = match trust {
            Trust::Estimate { .. } => "is estimated",
            Trust::LowerBound => "is in part only a lower bound",
            Trust::Plain | Trust::Uncounted => return None,
        };
        Some(format!("{} {state}: `farprof report hotspots` marks each figure.", metric.name))
    };
    Ok(profile.trust(query)?.into_iter().filter_map(caveat).collect())
}

/// The title, with the caveat of the query's first metric.
fn title_with_caveat(profile: &Profile, query: &Query) -> crate::Result<String> {
    Ok([vec![title(profile)], caveats(profile, &profile.first_metric_only(query))?].concat().join(". "))
}

/// What was profiled and where, in a few words.
fn title(profile: &Profile) -> String {
    match &profile.sources[..] {
        [] => String::new(),
        [one] if one.run.subject == one.run.host => one.run.subject.clone(),
        [one] => format!("{} on {}", one.run.subject, one.run.host),
        [first, ..] => format!("{} in {} recordings", first.run.subject, profile.sources.len()),
    }
}

/// The entry for a dense id, such as a stack's.
fn slot<T: Default>(list: &mut Vec<T>, id: usize) -> &mut T {
    if id >= list.len() {
        list.resize_with(id + 1, T::default);
    }
    &mut list[id]
}
