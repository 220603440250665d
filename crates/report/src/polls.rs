//! The part of the summary that only a DPDK program has.

use std::io;

use farprof_profile::QueuePolls;

use crate::Output;
use crate::text::Grid;
use crate::units::{count, counted, percent};

const LISTED_QUEUES: usize = 16;
const LISTED_SIZES: usize = 4;

pub(crate) fn write_polls(queues: &[QueuePolls], output: &mut Output) -> io::Result<()> {
    let Some(first) = queues.first() else { return Ok(()) };
    let is_one_process = queues.iter().all(|queue| (&queue.host, &queue.pid) == (&first.host, &first.pid));
    let numbers = ["Polls", "Empty", "Packets", "Mean burst"].map(str::to_owned).to_vec();
    let mut grid = Grid::new(numbers, ["Port:queue", "Sizes of bursts"].map(str::to_owned).to_vec());
    for queue in queues.iter().take(LISTED_QUEUES) {
        let full = queue.polls.saturating_sub(queue.empty_polls);
        let mean =
            if full > 0 { format!("{:.1}", queue.packets as f64 / full as f64) } else { String::new() };
        let sizes = queue.bursts.iter().take(LISTED_SIZES);
        let sizes: Vec<_> =
            sizes.map(|size| format!("{} ({})", size.burst_size, percent(size.polls, full))).collect();
        let owner =
            if is_one_process { String::new() } else { format!(" of pid {} on {}", queue.pid, queue.host) };
        let [polls, packets] = [queue.polls, queue.packets].map(|sum| format!("~{}", count(sum)));
        grid.push(
            vec![polls, percent(queue.empty_polls, queue.polls), packets, mean],
            vec![format!("{}{owner}", queue.rx_queue), sizes.join(", ")],
        );
    }
    writeln!(output.out)?;
    grid.write(output)?;
    if let more @ 1.. = queues.len().saturating_sub(LISTED_QUEUES) {
        let text = format!(
            "… and {}. --group-by rx-queue,burst-size shows all.",
            counted(more as u64, "more queue")
        );
        output.paragraph("", &text)?;
    }
    output.paragraph("Polling", "A polling thread runs even with no packets, so its empty polls show its load, and its CPU time does not.")
}
