//! The names that a result of `threading`, or of a program that uses ITT, gives its data.

/// Each sample is one wait, or the next part of the thread's last wait if its count is zero.
pub const SINGLE_WAITS: &str = "waits";
/// Each sample stands for some short waits of one thread.
pub const SHORT_WAITS: &str = "short waits";

pub const WAIT_TIME: &str = "wait-time";
pub const WAIT_COUNT: &str = "wait-count";
/// Others' wait time, under the stacks of the thread that held them up.
pub const BLOCKING_TIME: &str = "blocking-time";
/// Its samples each add up this many nanoseconds of the run.
pub const BLOCKING_SLOT: u64 = 20_000_000;
/// The time that asyncio's tasks were suspended, under their chains of awaits.
pub const AWAIT_TIME: &str = "await-time";

pub const WAIT_KIND: &str = "wait-kind";
pub const WAIT_OBJECT: &str = "wait-object";
pub const WAKER: &str = "waker";
/// `true` if the waiter had no work, and `false` if the wait delayed some.
pub const IDLE: &str = "idle";
/// On CPU time: how many of the subject's threads were running at that moment.
pub const BUSY_CPUS: &str = "busy-cpus";

/// The only frame of a wait whose stack is not known.
pub const NO_STACK: &str = "[wait with no stack]";
pub const NO_STACK_FOR_CPU: &str = "[waiting for a CPU]";
/// The only frames of `blocking-time` that no thread answers for.
pub const UNKNOWN_HOLDER: &str = "[unknown holder]";
pub const LOCK_IN_PASSING: &str = "[lock changing hands]";

/// The innermost ITT task of a sample's thread. Its spans have `task-time` and `task-count`.
pub const TASK: &str = "task";
pub const TASK_TIME: &str = "task-time";
pub const TASK_COUNT: &str = "task-count";
/// The domain of that task.
pub const DOMAIN: &str = "domain";
/// Begins the name of an ITT counter's gauge, and that of its last value.
pub const COUNTER_PREFIX: &str = "itt:";
/// The domain of the ITT frame that a CPU sample's process was in. Its spans have `frame-time` and `frame-count`.
pub const FRAME: &str = "frame";
pub const FRAME_TIME: &str = "frame-time";
pub const FRAME_COUNT: &str = "frame-count";
