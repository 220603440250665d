//! The longest single waits, and the places in the program that wait the most.

use std::cmp::Reverse;
use std::rc::Rc;

use farprof_wire::metrics::CPU_TIME;
use farprof_wire::threading::{
    AWAIT_TIME, BLOCKING_TIME, IDLE, LOCK_IN_PASSING, NO_STACK, SHORT_WAITS, SINGLE_WAITS, UNKNOWN_HOLDER,
    WAIT_COUNT, WAIT_KIND, WAIT_OBJECT, WAIT_TIME, WAKER,
};
use farprof_wire::{StackEnd, TIME_STEP_NS, ThreadId};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::weights::{add, add_each};
use crate::{Error, Key, Place, Profile, Query, Result, SampleView, Stack, Value, label};

const FRAME_KEYS: [Key; 4] = [Key::Function, Key::Module, Key::SourceFile, Key::SourceLine];

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct WaitFrame {
    pub function: String,
    pub module: String,
    pub source_file: Option<String>,
    pub source_line: Option<u32>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct WaitStack {
    /// Innermost first.
    pub frames: Vec<WaitFrame>,
    /// The first of them that is the program's own.
    pub site: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wait {
    pub begin: u64,
    /// Until the thread ran again.
    pub length: u64,
    /// An index into [`Profile::sources`].
    pub source: usize,
    pub thread: ThreadId,
    pub kind: Value,
    pub object: Value,
    pub waker: Value,
    pub stack: Rc<WaitStack>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct WaitSite {
    #[serde(flatten)]
    pub frame: WaitFrame,
    pub wait_kind: Value,
    pub wait_time: u64,
    pub wait_count: u64,
    /// `None` if that is not known.
    pub idle: Option<bool>,
}

/// A place in the program, where a thread was while others waited for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Holder {
    #[serde(flatten)]
    pub frame: WaitFrame,
    /// Its name.
    pub thread: Value,
    /// Of the others' waits.
    pub wait_kind: Value,
    pub blocking_time: u64,
}

/// A place in the program where asyncio's tasks were suspended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct AwaitSite {
    #[serde(flatten)]
    pub frame: WaitFrame,
    pub await_time: u64,
}

/// The value of each key, the program's own frame, and the sums of the first two metrics.
type SiteSums<const KEYS: usize> = (([Value; KEYS], WaitFrame), [u64; 2]);

impl From<&Place<'_>> for WaitFrame {
    fn from(place: &Place) -> Self {
        Self {
            function: place.function.to_owned(),
            module: place.module.to_owned(),
            source_file: place.file.map(str::to_owned),
            source_line: Some(place.line).filter(|line| *line > 0),
        }
    }
}

pub(crate) fn is_openmp_runtime(module: &str) -> bool {
    ["libgomp", "libomp", "libiomp"].iter().any(|name| module.starts_with(name))
}

/// Whether code is the system's or a language's, through which every program waits alike.
pub(crate) fn is_runtime(function: &str, module: &str) -> bool {
    const MODULES: [&str; 7] = ["[", "libc.", "libc-", "libpthread", "ld-", "libstdc++", "libc++"];
    const PYTHON_MODULES: [&str; 4] = ["threading.py", "queue.py", "selectors.py", "asyncio/"];
    // A Java frame's module is its package.
    const JDK: [&str; 8] = ["libjvm.", "libjava.", "libjli.", "libnio.", "libnet.", "java.", "jdk.", "sun."];
    const FUNCTIONS: [&str; 12] = [
        "__",
        "_start",
        "std::",
        "core::",
        "alloc::",
        "runtime.",
        "pthread_",
        "futex_",
        "lll_",
        "clock_nanosleep",
        "nanosleep",
        "syscall",
    ];
    is_openmp_runtime(module)
        || MODULES.iter().chain(&PYTHON_MODULES).chain(&JDK).any(|name| module.starts_with(name))
        || FUNCTIONS.iter().any(|name| function.trim_start_matches(['<', '&']).starts_with(name))
}

/// The innermost frame that is the program's own, with its depth, or else the innermost.
pub(crate) fn site_of(stack: Stack) -> (usize, Stack) {
    let is_own = |(_, frame): &(usize, Stack)| {
        let place = frame.place();
        // An inlined template may have no namespace in its name.
        !is_runtime(place.function, place.module)
            && !place.file.is_some_and(|file| file.contains("/include/c++/"))
    };
    stack.outwards().enumerate().find(is_own).unwrap_or((0, stack))
}

fn value_of(sample: &SampleView, key: &str) -> Value {
    label(sample.labels, key).map_or(Value::Missing, Value::from)
}

impl Profile {
    /// An import may have only some of their metrics, and is then read as any other profile.
    pub fn has_waits(&self) -> bool {
        [WAIT_TIME, WAIT_COUNT, CPU_TIME].into_iter().all(|name| self.metric(name).is_some())
    }

    /// The query for the time and the count of waits.
    pub fn waits_query(&self, query: &Query) -> Result<Query> {
        if !self.has_waits() {
            return Err(Error::Query(
                "this result has no waits\nRecord them with `farprof collect threading`.".into(),
            ));
        }
        Ok(Query { metrics: vec![WAIT_TIME.to_owned(), WAIT_COUNT.to_owned()], ..query.clone() })
    }

    /// Up to the query's limit, the longest first, and how many more there are. A wait that was
    /// written in parts is joined again.
    pub fn longest_waits(&self, query: &Query) -> Result<(Vec<Wait>, usize)> {
        let limit = query.row_limit();
        let keep_longest = |waits: &mut Vec<Wait>| {
            waits.sort_by_key(|wait| (Reverse(wait.length), wait.begin, wait.source, wait.thread));
            waits.truncate(limit);
        };
        let (mut waits, mut all) = (Vec::new(), 0);
        let mut last_waits = FxHashMap::<(usize, ThreadId), Wait>::default();
        let mut stacks = FxHashMap::<usize, Rc<WaitStack>>::default();
        self.walk_samples(&self.waits_query(query)?, &FRAME_KEYS, |sample| {
            if sample.series.name != SINGLE_WAITS {
                return Ok::<_, Error>(());
            }
            let (source, thread) = (sample.source, sample.thread_id);
            let adjoins = |last: &&mut Wait| {
                last.begin.saturating_add(last.length).abs_diff(sample.time) <= TIME_STEP_NS
            };
            if let Some(last) =
                last_waits.get_mut(&(source, thread)).filter(|_| sample.values[1] == 0).filter(adjoins)
            {
                last.length = last.length.saturating_add(sample.length);
                if last.waker == Value::Missing {
                    last.waker = value_of(sample, WAKER);
                }
                return Ok(());
            }
            let stack = stacks.entry(sample.stack.id()).or_insert_with(|| {
                let frames = sample.stack.outwards().map(|frame| frame.place().into()).collect();
                Rc::new(WaitStack { frames, site: site_of(sample.stack).0 })
            });
            let [kind, object, waker] = [WAIT_KIND, WAIT_OBJECT, WAKER].map(|key| value_of(sample, key));
            let wait = Wait {
                begin: sample.time,
                length: sample.length,
                source,
                thread,
                kind,
                object,
                waker,
                stack: stack.clone(),
            };
            waits.extend(last_waits.insert((source, thread), wait));
            all += 1;
            if waits.len() > limit.saturating_mul(2) {
                keep_longest(&mut waits);
            }
            Ok(())
        })?;
        waits.extend(last_waits.into_values());
        keep_longest(&mut waits);
        let omitted = all - waits.len();
        Ok((waits, omitted))
    }

    /// The time of the short waits that were given the stacks of others like them, and of the waits
    /// that have no stack or no callers. Waits for a CPU that have no stack are in neither.
    pub fn doubted_wait_time(&self, query: &Query) -> Result<(u64, u64)> {
        let (mut estimated, mut unknown) = (0, 0);
        self.walk_samples(&self.waits_query(query)?, &FRAME_KEYS, |sample| {
            match sample.end {
                StackEnd::Unstated if sample.stack.place().function != NO_STACK => {}
                StackEnd::Unstated | StackEnd::NotUnwound => add(&mut unknown, sample.values[0]),
                _ if sample.series.name == SHORT_WAITS => add(&mut estimated, sample.values[0]),
                _ => {}
            }
            Ok::<_, Error>(())
        })?;
        Ok((estimated, unknown))
    }

    /// Waits by their kind and by the program's own line that led to them, the most time first.
    pub fn wait_sites(&self, query: &Query) -> Result<Vec<WaitSite>> {
        let sums = self.sums_by_site(&self.waits_query(query)?, [WAIT_KIND, IDLE])?;
        let site = |(([wait_kind, idle], frame), [wait_time, wait_count]): SiteSums<2>| WaitSite {
            frame,
            wait_kind,
            wait_time,
            wait_count,
            idle: idle.to_string().parse().ok(),
        };
        Ok(sums.into_iter().map(site).collect())
    }

    /// Who held up the waits that delayed work, the most time first.
    pub fn holders(&self, query: &Query) -> Result<Vec<Holder>> {
        if self.metric(BLOCKING_TIME).is_none() || !self.keys().contains(&IDLE) {
            return Ok(Vec::new());
        }
        let mut query = Query { metrics: vec![BLOCKING_TIME.to_owned()], ..query.clone() };
        if query.filters.iter().all(|filter| filter.key.name() != IDLE) {
            query.set("filter", &format!("{IDLE}=false"))?;
        }
        let holder = |(([thread, wait_kind], frame), [blocking_time, _]): SiteSums<2>| Holder {
            thread: if [UNKNOWN_HOLDER, LOCK_IN_PASSING].contains(&&*frame.function) {
                Value::Missing
            } else {
                thread
            },
            frame,
            wait_kind,
            blocking_time,
        };
        Ok(self.sums_by_site(&query, [Key::ThreadName.name(), WAIT_KIND])?.into_iter().map(holder).collect())
    }

    /// The most time first.
    pub fn await_sites(&self, query: &Query) -> Result<Vec<AwaitSite>> {
        if self.metric(AWAIT_TIME).is_none() {
            return Ok(Vec::new());
        }
        let sums = self.sums_by_site(&Query { metrics: vec![AWAIT_TIME.to_owned()], ..query.clone() }, [])?;
        Ok(sums.into_iter().map(|((_, frame), [await_time, _])| AwaitSite { frame, await_time }).collect())
    }

    /// The most weight first. A key that the profile lacks has no value.
    fn sums_by_site<const KEYS: usize>(
        &self,
        query: &Query,
        names: [&str; KEYS],
    ) -> Result<Vec<SiteSums<KEYS>>> {
        let known = self.keys();
        let keys = names.iter().filter(|name| known.contains(name)).map(|name| Key::named(name));
        let mut sums = FxHashMap::<([Value; KEYS], WaitFrame), [u64; 2]>::default();
        self.walk_stacks(query, &keys.chain(FRAME_KEYS).collect::<Vec<_>>(), |weighed| {
            let mut group = weighed.group.iter().cloned();
            let values = names
                .map(|name| known.contains(&name).then(|| group.next()).flatten().unwrap_or(Value::Missing));
            add_each(
                sums.entry((values, site_of(weighed.stack).1.place().into())).or_default(),
                weighed.values,
            );
            Ok::<_, Error>(())
        })?;
        let mut sums: Vec<_> = sums.into_iter().collect();
        sums.sort_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        Ok(sums)
    }
}
