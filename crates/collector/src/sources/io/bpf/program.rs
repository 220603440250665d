//! What all the BPF programs are made of: scratch memory, the test of whom to follow, and the counting.

use std::io;

use farprof_sys::bpf::{Btf, Code, Helper, Label, Map, MapKind, Value, Variable};
use farprof_wire::io::LATENCIES;

use super::super::rows::{BYTES, COUNT, TIME};
use super::maps::*;
use crate::budget::overhead::Allowance;

/// Where things lie in a program's scratch memory, in words. The stack is too small for them.
pub mod scratch {
    /// Never written.
    pub const ZEROS: usize = 0;
    pub const RECORD: usize = 24;
    /// Counts the calls that move no data.
    pub const OTHER_CALLS: usize = 39;
    pub const ACCOUNT: usize = 40;
    pub const REGISTERS: usize = 48;
    pub const STACK: usize = 88;
    /// A path's last part may run 256 bytes past an offset of 511.
    pub const NAME: usize = 152;
    pub const WORDS: usize = 256;
}

/// Once a key has calls that were only counted, one in this many may have its stack taken.
const DRAW: i64 = 16;
const CURRENT_CPU: i64 = 0xffff_ffff;
/// An odd number with no pattern: 2^64 over the golden ratio.
const SCRAMBLER: i64 = 0x9e37_79b9_7f4a_7c15_u64 as i64;

/// What one program is written with.
pub struct Program<'a> {
    pub maps: &'a Maps,
    btf: &'a Btf,
    /// The kernel never runs one program twice at once on a CPU, so each has its own.
    _memory: Map,
    scratch: Value,
}

impl<'a> Program<'a> {
    pub fn begin(code: &mut Code, maps: &'a Maps, btf: &'a Btf) -> io::Result<Self> {
        let memory = Map::new(MapKind::ArrayForEachCpu, 0, scratch::WORDS, 1)?;
        let first = code.variable(0);
        let scratch = code.lookup(&memory, first);
        code.exit_if(scratch.is(0));
        Ok(Self { maps, btf, _memory: memory, scratch: code.pin(scratch) })
    }

    /// As [`Btf::offset`], for each path.
    pub fn offsets<const N: usize>(&self, paths: [&str; N]) -> io::Result<[i64; N]> {
        let mut offsets = [0; N];
        for (offset, path) in offsets.iter_mut().zip(paths) {
            *offset =
                self.btf.offset(path).ok_or_else(|| io::Error::other(format!("the kernel has no {path}")))?;
        }
        Ok(offsets)
    }

    /// The address of a part of the scratch memory.
    pub fn at(&self, word: usize) -> Value {
        self.scratch.clone() + 8 * word as i64
    }

    pub fn record(&self) -> Value {
        self.at(scratch::RECORD)
    }

    pub fn control(&self, word: usize) -> Value {
        Value::contents(&self.maps.control).word(word)
    }

    pub fn count_overflow(&self, code: &mut Code) {
        code.add(Value::contents(&self.maps.status), status::OVERFLOWS, 1);
    }

    /// Zero, [`RECORDED`] or [`AWAITS_EXEC`], for the process of `task`.
    pub fn standing(&self, code: &mut Code, task: Variable) -> Variable {
        let standing = code.variable(self.control(control::FOLLOWS_ALL));
        code.block(|code, end| {
            let pid = code.variable(task >> 32);
            let found = code.lookup(&self.maps.followed, pid);
            code.jump_if(found.is(0), end);
            code.set(standing, found.word(0));
        });
        standing
    }

    /// Starts a record with no sums. It has the object and the site of `key`, which points to one.
    pub fn start_record(&self, code: &mut Code, task: Variable, key: Value, kind: Value) {
        code.store(self.record(), key::TASK, task);
        for word in [key::OBJECT, key::PLACE, key::CALLERS] {
            code.store(self.record(), word, key.clone().word(word));
        }
        code.store(self.record(), key::KIND, kind);
        (record::SUMS..record::WORDS).for_each(|word| code.store(self.record(), word, 0));
    }

    pub fn set_sum(&self, code: &mut Code, metric: usize, value: impl Into<Value>) {
        code.store(self.record(), record::SUMS + metric, value);
    }

    /// Makes the record one call that has taken since `start`, and gives its key the class of that latency.
    pub fn set_latency(&self, code: &mut Code, start: Value, now: Variable) {
        code.block(|code, _| {
            let time = code.variable(now - start);
            let class = class_of(time, LATENCIES[1..].iter().map(|(least, _)| *least));
            code.store(self.record(), key::KIND, (class << 8) | self.record().word(key::KIND));
            self.set_sum(code, COUNT, 1);
            self.set_sum(code, TIME, time);
        });
    }

    /// Adds the record to the sums of its key.
    pub fn count(&self, code: &mut Code) {
        self.count_unless(code, |_, _, _| {});
    }

    /// The same, but it may send the record with the thread's stack instead.
    pub fn count_or_send(&self, code: &mut Code, now: Variable, stack_pointer: Value) {
        // An interpreter makes all its calls from one place. A rare large one must not get the stack of small ones.
        code.block(|code, _| {
            let bytes = code.variable(self.record().word(record::SUMS + BYTES));
            let class = class_of(bytes, (2..=12).map(|power| 4_u64.pow(power)));
            code.store(self.record(), key::KIND, (class << 16) | self.record().word(key::KIND));
        });
        self.count_unless(code, |code, sums, sent| {
            code.block(|code, not_sent| {
                code.when(sums.is_not(0), |code| {
                    code.store(self.record(), record::IS_DRAWN, 1);
                    let random = code.call(Helper::Random, []);
                    code.jump_if((random & (DRAW - 1)).is_not(0), not_sent);
                });
                let site = code.variable(0);
                (0..key::WORDS).for_each(|word| mix(code, site, self.record().word(word)));
                let (known, is_repeat) = (code.lookup(&self.maps.sites, site), code.variable(0));
                code.when(known.is_not(0), |code| code.set(is_repeat, 1));
                for (kind, allowance) in
                    [Allowance::FIRST_IO_STACKS, Allowance::IO_STACKS].into_iter().enumerate()
                {
                    code.when(is_repeat.is(kind as i64), |code| {
                        self.send_stack(code, kind, allowance, now, stack_pointer.clone(), not_sent);
                    });
                }
                code.run(
                    Helper::Update,
                    [(&self.maps.sites).into(), site.address(), site.address(), 0.into()],
                );
                code.jump(sent);
            });
            // It was only there for its stack.
            code.jump_if(self.record().word(record::SUMS + COUNT).is(0), sent);
        });
    }

    fn send_stack(
        &self,
        code: &mut Code,
        kind: usize,
        allowance: Allowance,
        now: Variable,
        sp: Value,
        failed: Label,
    ) {
        let (interval, burst) = allowance.as_times();
        let status = || Value::contents(&self.maps.status);
        // CPUs may race for it, which costs a few stacks more.
        let whole_at = code.variable(status().word(status::ALLOWANCES + kind));
        code.jump_if(whole_at.exceeds(now + burst as i64), failed);
        // perf's copy ends where the memory does.
        let [beyond] = code.array([0.into()]);
        let status_of_read =
            code.call(Helper::ReadUser, [beyond.address(), 8.into(), sp + i64::from(SHALLOW_STACK_BYTES)]);
        let outcome = self.send(code, (status_of_read >> 63) + 2 * kind as i64);
        code.jump_if(outcome.is_not(0), failed);
        code.when(now.exceeds(whole_at), |code| code.set(whole_at, now));
        code.store(status(), status::ALLOWANCES + kind, whole_at + interval as i64);
    }

    /// Sends the record through one of this CPU's perf events. It gives zero if it fitted.
    pub fn send(&self, code: &mut Code, output: Value) -> Variable {
        let cpu = code.call(Helper::Cpu, []);
        let (index, bytes) = ((cpu * OUTPUTS_A_CPU as i64 + output) & CURRENT_CPU, 8 * record::WORDS as i64);
        let arguments =
            [code.context.into(), (&self.maps.outputs).into(), index, self.record(), bytes.into()];
        code.call(Helper::PerfOutput, arguments)
    }

    /// `first` gets the key's sums or zero, and a label that skips the counting.
    fn count_unless(&self, code: &mut Code, first: impl FnOnce(&mut Code, Variable, Label)) {
        code.block(|code, end| {
            code.jump_if(self.control(control::IS_PAUSED).is_not(0), end);
            let [choice, table, sums] = code.array([self.control(control::TABLE), 0.into(), 0.into()]);
            // The kernel inlines a look-up only if its call always has the same map.
            code.block(|code, chosen| {
                let look_in = |code: &mut Code, map: &Map| {
                    code.set(table, map);
                    let found = code.call(Helper::Lookup, [map.into(), self.record()]);
                    code.set(sums, found);
                };
                code.when(choice.is(0), |code| {
                    look_in(code, &self.maps.sums[0]);
                    code.jump(chosen);
                });
                look_in(code, &self.maps.sums[1]);
            });
            first(code, sums, end);
            let add_to = |code: &mut Code, sums: Value| {
                (0..4).for_each(|metric| {
                    code.add(sums.clone(), metric, self.record().word(record::SUMS + metric))
                });
            };
            code.when(sums.is(0), |code| {
                const IF_ABSENT: i64 = 1;
                code.run(
                    Helper::Update,
                    [table.into(), self.record(), self.at(scratch::ZEROS), IF_ABSENT.into()],
                );
                let new = code.call(Helper::Lookup, [table.into(), self.record()]);
                code.when(new.is(0), |code| {
                    self.count_overflow(code);
                    code.jump_if((self.record().word(key::KIND) >> 32).is_not(0), end);
                    add_to(code, Value::contents(&self.maps.status) + 8 * status::LEFT_OUT as i64);
                    code.jump(end);
                });
                code.set(sums, new);
            });
            add_to(code, sums.into());
        });
    }
}

/// How many of the `limits` a value reaches. Sign bits count them without a branch for the verifier to follow.
fn class_of(value: Variable, limits: impl Iterator<Item = u64>) -> Value {
    limits.fold(Value::from(0), |class, limit| class + ((Value::from(limit as i64 - 1) - value) >> 63))
}

/// Adds a word to a hash.
pub fn mix(code: &mut Code, hash: Variable, word: impl Into<Value>) {
    code.set(hash, (hash ^ word) * SCRAMBLER);
    code.set(hash, (hash >> 32) ^ hash);
}
