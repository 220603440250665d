//! The names that a result of `threading`, or of a program that uses ITT, gives its data.

/// Each sample is one wait, or the next part of the thread's last wait if its count is zero.
pub const SINGLE_WAITS: &str = "waits";
/// Each sample stands for some short waits of one thread.
pub const SHORT_WAITS: &str = "short waits";

pub const WAIT_TIME: &str = "wait-time";
pub const WAIT_COUNT: &str = "wait-count";

pub const WAIT_KIND: &str = "wait-kind";
pub const WAIT_OBJECT: &str = "wait-object";
pub const WAKER: &str = "waker";
/// On CPU time: how many of the subject's threads were running at that moment.
pub const BUSY_CPUS: &str = "busy-cpus";

/// The only frame of a wait whose stack is not known.
pub const NO_STACK: &str = "[wait with no stack]";
pub const NO_STACK_FOR_CPU: &str = "[waiting for a CPU]";

/// The innermost ITT task of a sample's thread. Its spans have `task-time` and `task-count`.
pub const TASK: &str = "task";
pub const TASK_TIME: &str = "task-time";
/// The domain of an ITT frame. Its spans have `frame-time` and `frame-count`.
pub const FRAME: &str = "frame";
