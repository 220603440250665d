//! What `memory-access` found: the cache lines that are hot or shared, and who uses which of their bytes.

mod names;

use std::cmp::Reverse;

use farprof_wire::access::*;
use farprof_wire::metrics::CPU_TIME;
use rustc_hash::FxHashMap;
use serde::Serialize;

pub(crate) use self::names::allocator_of;
use crate::weights::add;
use crate::{Error, Filter, Key, Profile, Query, Result, Value, is_library};

/// Sharing is a finding from this share of the run, and from so many sampled accesses.
const NOTABLE: f64 = 0.01;
const LEAST_SHARED_COUNT: u64 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Sharing {
    /// The threads use different bytes.
    False,
    True,
}

/// Weights are in the metric of [`Profile::access_query`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct CacheLine {
    pub cache_line: String,
    pub host: String,
    pub pid: u64,
    pub weight: u64,
    /// The kind that most of its shared accesses have.
    pub sharing: Option<Sharing>,
    pub shared_weight: u64,
    pub shared_count: u64,
    /// On how many CPUs it was sampled. Threads that take turns on one do not pass the line back and forth.
    pub cpus: u32,
    /// Heaviest first.
    pub users: Vec<LineUser>,
}

/// One thread's accesses to some bytes of a line, from one place in the code.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct LineUser {
    pub weight: u64,
    pub shared_count: u64,
    pub tid: u64,
    pub thread: String,
    pub writes: bool,
    pub first_byte: u8,
    pub last_byte: u8,
    pub data_object: String,
    pub data_field: Option<String>,
    /// The innermost function that is no standard library's.
    pub function: String,
    pub source_file: Option<String>,
    pub source_line: Option<u32>,
}

/// The lines of one object that are shared in one way.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct SharedData {
    pub sharing: Sharing,
    pub weight: u64,
    /// What that is a share of: all CPU time, or all of the sampled accesses' weight.
    pub whole: u64,
    pub lines: usize,
    /// The heaviest of them, with a writer and the thread that it most contends with.
    pub cache_line: String,
    pub cpus: u32,
    pub users: [LineUser; 2],
}

impl CacheLine {
    fn rivals(&self) -> Option<[&LineUser; 2]> {
        let (sharing, shared) = (self.sharing?, || self.users.iter().filter(|user| user.shared_count > 0));
        shared().filter(|user| user.writes).find_map(|writer| {
            let fits = |other: &&LineUser| {
                let overlaps = other.first_byte <= writer.last_byte && writer.first_byte <= other.last_byte;
                other.tid != writer.tid && overlaps == (sharing == Sharing::True)
            };
            Some([writer, shared().filter(fits).min_by_key(|other| !other.writes)?])
        })
    }
}

fn number(value: &Value) -> u64 {
    if let Value::Number(number) = value { *number } else { 0 }
}

impl Profile {
    pub fn has_accesses(&self) -> bool {
        self.metric(SHARED_COUNT).is_some() && self.label_keys.iter().any(|key| key == DATA_OBJECT)
    }

    /// The query's samples, by the first of its metrics that accesses have, or else by their best.
    pub fn access_query(&self, query: &Query) -> Result<Query> {
        let default = self.metrics.first().map(|metric| &*metric.name);
        let asked = query.metrics.iter().map(String::as_str).take(1).chain(default).chain([ACCESS_COUNT]);
        let is_fit = |name: &&str| {
            [ACCESS_TIME, ACCESS_LATENCY, ACCESS_COUNT].contains(name) && self.metric(name).is_some()
        };
        let metric =
            asked.chain([ACCESS_TIME]).find(is_fit).filter(|_| self.has_accesses()).ok_or_else(|| {
                let text = "this result does not say which data was touched\n\
                        Record with `farprof collect memory-access`, or import a recording of `perf mem`.";
                Error::Query(text.to_owned())
            })?;
        Ok(Query { metrics: vec![metric.to_owned()], group_by: Vec::new(), ..query.clone() })
    }

    /// Shared lines first, each kind by its weight.
    pub fn cache_lines(&self, query: &Query) -> Result<Vec<CacheLine>> {
        let mut query = Query { limit: None, sort: None, ..self.access_query(query)? };
        query.metrics.push(SHARED_COUNT.to_owned());
        let key = Key::named(CACHE_LINE);
        query.filters.push(Filter { key, value: Value::Missing.to_string(), negated: true, narrows: false });
        let of_line = [CACHE_LINE, "host", "pid"];
        let of_user = ["tid", "thread-name", ACCESS, LINE_BYTES, DATA_OBJECT, DATA_FIELD, SHARING];
        let keys = of_line.into_iter().chain(of_user).map(Key::named).chain(crate::sites::SITE_KEYS);

        // Each line, with its users' weights and counts, and how many of its accesses were truly shared.
        let mut lines = FxHashMap::<Vec<Value>, (CacheLine, FxHashMap<LineUser, [u64; 2]>, u64)>::default();
        self.walk_stacks(&query, &Vec::from_iter(keys), |weighed| {
            let (id, rest) = weighed.group.split_at(of_line.len());
            let ([tid, thread, access, bytes, object, field, sharing], &[weight, count]) =
                (rest, weighed.values)
            else {
                return Ok(());
            };
            let own = weighed.stack.outwards().find(|frame| !is_library(frame.place()));
            let (place, bytes) = (own.unwrap_or(weighed.stack).place(), bytes.to_string());
            let byte = |text: Option<&str>| {
                text.and_then(|text| text.parse().ok()).filter(|byte| u64::from(*byte) < LINE_SIZE)
            };
            let user = LineUser {
                tid: number(tid),
                thread: thread.to_string(),
                writes: *access == WRITE.into(),
                first_byte: byte(bytes.split('-').next()).unwrap_or(0),
                last_byte: byte(bytes.split('-').nth(1)).unwrap_or(0),
                data_object: object.to_string(),
                data_field: (*field != Value::Missing).then(|| field.to_string()),
                function: place.function.to_owned(),
                source_file: place.file.map(str::to_owned),
                source_line: Some(place.line).filter(|line| *line > 0),
                ..LineUser::default()
            };
            let (line, users, truly_shared) = lines.entry(id.to_vec()).or_default();
            crate::weights::add_each(users.entry(user).or_default(), &[weight, count]);
            add(&mut line.weight, weight);
            add(&mut line.shared_weight, if count > 0 { weight } else { 0 });
            add(&mut line.shared_count, count);
            add(truly_shared, if *sharing == "true".into() { count } else { 0 });
            Ok::<_, Error>(())
        })?;
        let by_cpu = of_line.into_iter().map(Key::named).chain([Key::Cpu]).collect();
        for row in
            self.table_by(&query, by_cpu)?.rows.iter().filter(|row| row.keys[of_line.len()] != Value::Missing)
        {
            lines.entry(row.keys[..of_line.len()].to_vec()).and_modify(|line| line.0.cpus += 1);
        }

        let mut lines = Vec::from_iter(lines.into_iter().map(|(id, (line, users, truly_shared))| {
            let weighed = |(user, [weight, shared_count]): (LineUser, [u64; 2])| LineUser {
                weight,
                shared_count,
                ..user
            };
            let mut users = Vec::from_iter(users.into_iter().map(weighed));
            users.sort_unstable_by(|a, b| b.cmp(a));
            let kind = if truly_shared > line.shared_count / 2 { Sharing::True } else { Sharing::False };
            let (cache_line, host, pid) = (id[0].to_string(), id[1].to_string(), number(&id[2]));
            CacheLine {
                cache_line,
                host,
                pid,
                users,
                sharing: (line.shared_count > 0).then_some(kind),
                ..line
            }
        }));
        lines.sort_by_cached_key(|line| {
            (Reverse((line.shared_weight, line.weight)), line.cache_line.clone(), line.host.clone(), line.pid)
        });
        Ok(lines)
    }

    /// The sharing among `lines` that is worth the user's attention, heaviest first.
    pub fn shared_data(&self, query: &Query, lines: &[CacheLine]) -> Result<Vec<SharedData>> {
        let mut query = Query { limit: None, sort: None, ..self.access_query(query)? };
        if query.metrics[0] == ACCESS_TIME && self.metric(CPU_TIME).is_some() {
            query.metrics.push(CPU_TIME.to_owned());
        }
        // A filter on data would leave no CPU time.
        query.filters.retain(|filter| {
            !KEYS.iter().chain(&[MEMORY_LEVEL, SNOOP, TLB]).any(|key| *key == filter.key.name())
        });
        let whole = self.table_by(&query, Vec::new())?.totals.into_iter().max().unwrap_or(0);
        let mut found = FxHashMap::<_, (SharedData, u64)>::default();
        for line in lines {
            let Some((sharing, users)) = line.sharing.zip(line.rivals()) else { continue };
            let (data, count) =
                found.entry((&users[0].data_object, sharing == Sharing::True)).or_insert_with(|| {
                    let (cache_line, cpus, users) =
                        (line.cache_line.clone(), line.cpus, users.map(LineUser::clone));
                    (SharedData { sharing, weight: 0, whole, lines: 0, cache_line, cpus, users }, 0)
                });
            add(&mut data.weight, line.shared_weight);
            add(count, line.shared_count);
            data.lines += 1;
        }
        let is_notable = |(data, count): &(SharedData, u64)| {
            *count >= LEAST_SHARED_COUNT && data.weight as f64 >= NOTABLE * whole as f64
        };
        let mut found = Vec::from_iter(found.into_values().filter(is_notable).map(|found| found.0));
        found.sort_by_cached_key(|data| (Reverse(data.weight), data.cache_line.clone()));
        Ok(found)
    }
}
