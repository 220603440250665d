use farprof_capture::Moment;
use farprof_wire::{StackId, ThreadId};
use proptest::prelude::*;

use super::chain::Doing;
use super::history::History;
use super::timeline::{Activity, WrittenStack};
use crate::MILLISECOND;
use crate::waits::cause::WaitKind;
use crate::waits::owners::{Held, Lock, Owner};
use crate::waits::role::Role;
use crate::waits::rows::{Detail, WaitRow};

fn lock(address: u64) -> Lock {
    Lock { pid: 1, address, owner: Owner::Mutex }
}

fn at(tid: u32, milliseconds: u64) -> Moment {
    Moment { time: milliseconds * MILLISECOND, pid: 1, tid, cpu: 0 }
}

fn stack(id: u32) -> WrittenStack {
    WrittenStack { segment: 1, thread: ThreadId(0), id: StackId(id) }
}

/// Threads 1 to 4, which run unless they are said to wait. Times are in milliseconds.
fn running() -> History {
    let mut history = History::default();
    (1..=4).for_each(|tid| history.enter(at(tid, 0), Activity::Running));
    history
}

/// The wait's stack has the number of its thread. `waker` is `None` if wake-ups are not recorded.
fn wait(history: &mut History, tid: u32, [begin, end]: [u64; 2], role: Role, waker: Option<Option<u32>>) {
    history.enter(at(tid, begin), Activity::Blocked);
    resume(history, tid, [begin, end], role, waker);
}

fn resume(history: &mut History, tid: u32, [begin, end]: [u64; 2], role: Role, waker: Option<Option<u32>>) {
    if let Some(waker) = waker {
        history.woken(tid, end * MILLISECOND, waker);
    }
    history.enter(at(tid, end), Activity::Running);
    let (nanoseconds, detail) =
        ((end - begin) * MILLISECOND, Detail { role, ..Detail::bare(WaitKind::Lock) });
    let row = WaitRow { at: at(tid, begin), nanoseconds, count: 1, is_single: true, like: None, detail };
    history.add_wait(&row, Some(stack(tid)));
}

/// The milliseconds of each of `wanted`, and then of all.
fn charged<const N: usize>(history: &mut History, wanted: [Doing; N]) -> ([u64; N], u64) {
    let charges = history.settle().1;
    let sum = |is_wanted: &dyn Fn(Doing) -> bool| {
        let own = charges.iter().filter(|charge| is_wanted(charge.0.doing));
        (own.map(|charge| charge.2).sum::<u64>() + MILLISECOND / 2) / MILLISECOND
    };
    (wanted.map(|wanted| sum(&|doing| doing == wanted)), sum(&|_| true))
}

#[test]
fn a_fellow_victim_is_charged_only_for_its_own_turn() {
    let mut history = running();
    wait(&mut history, 1, [10, 40], Role::Idle, Some(None));
    // Thread 3 has waited longer than thread 2, which passes it the lock.
    wait(&mut history, 2, [20, 40], Role::Lock(lock(8)), Some(Some(1)));
    wait(&mut history, 3, [10, 42], Role::Lock(lock(8)), Some(Some(2)));
    assert_eq!(charged(&mut history, [Doing::Stack(stack(1)), Doing::Running]), ([50, 2], 52));
}

#[test]
fn a_chain_is_followed_through_a_lock_and_a_pipe_to_samples() {
    let mut history = running();
    (10..40).for_each(|time| history.sample(at(1, time), MILLISECOND, stack(9)));
    wait(&mut history, 2, [5, 40], Role::Idle, Some(Some(1)));
    wait(&mut history, 3, [10, 40], Role::Lock(lock(8)), Some(Some(2)));
    wait(&mut history, 4, [20, 40], Role::Lock(lock(16)), Some(Some(3)));
    assert_eq!(charged(&mut history, [Doing::Stack(stack(9))]), ([50], 50));
}

#[test]
fn readings_of_the_owner_serve_without_wakers() {
    let mut history = running();
    history.enter(at(2, 10), Activity::Blocked);
    (12..40).for_each(|time| history.read_owner(lock(8), 2, time * MILLISECOND, Held::By(1)));
    wait(&mut history, 1, [5, 40], Role::Idle, None);
    resume(&mut history, 2, [10, 40], Role::Lock(lock(8)), None);
    wait(&mut history, 3, [100, 110], Role::Lock(lock(8)), None);
    assert_eq!(charged(&mut history, [Doing::Stack(stack(1)), Doing::Unknown]), ([30, 10], 40));
}

#[test]
fn an_idle_wait_is_charged_only_to_a_regular_feeder_that_stayed_busy() {
    let mut history = running();
    wait(&mut history, 2, [0, 10], Role::Idle, Some(Some(1)));
    wait(&mut history, 2, [11, 20], Role::Idle, Some(Some(1)));
    wait(&mut history, 1, [22, 28], Role::Idle, Some(None));
    wait(&mut history, 2, [21, 30], Role::Idle, Some(Some(1)));
    assert_eq!(charged(&mut history, [Doing::Running]), ([9], 9));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn all_the_time_of_waits_for_locks_is_charged(
        steps in prop::collection::vec((1..=4u32, 0..7u32, 0..3u64, 0..30u64), 0..80),
    ) {
        let (mut history, mut time, mut began, mut waited) = (running(), 0, [None; 5], 0);
        for (tid, other, address, pause) in steps {
            time += pause;
            match began[tid as usize].take() {
                Some(begin) if other < 6 => {
                    let waker = (other < 5).then_some((other > 0).then_some(other));
                    resume(&mut history, tid, [begin, time], Role::Lock(lock(address)), waker);
                    waited += time - begin;
                }
                Some(begin) => {
                    history.read_owner(lock(address), tid, time * MILLISECOND, Held::By(pause as u32 % 5));
                    began[tid as usize] = Some(begin);
                }
                None if other < 2 => history.sample(at(tid, time), MILLISECOND, stack(tid)),
                None => {
                    history.enter(at(tid, time), Activity::Blocked);
                    began[tid as usize] = Some(time);
                }
            }
        }
        prop_assert_eq!(charged(&mut history, []).1, waited);
    }
}
