//! What a recording may cost the target: in time, and in memory that cannot be swapped out.

pub mod overhead;
pub mod pinned;
