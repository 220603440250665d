//! The names that a result gives the polls of a DPDK program.

/// Calls of `rte_eth_rx_burst`, and what they returned. Both are scaled up from windows of the run.
pub const POLLS: &str = "polls";
pub const PACKETS: &str = "packets";

/// `PORT:QUEUE`.
pub const RX_QUEUE: &str = "rx-queue";
/// How many packets a poll returned. The largest class is [`LARGEST_BURST`] followed by `+`.
pub const BURST_SIZE: &str = "burst-size";
pub const LARGEST_BURST: usize = 65;

/// A figure of `performance-snapshot`, which only a DPDK program has.
pub const EMPTY_POLLS: &str = "empty-polls";
