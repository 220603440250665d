//! The keys that belong to a sample rather than to its frames: thread, CPU, host and labels.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};

use farprof_wire::access::DATA_OBJECT;
use farprof_wire::hpc::RANK;
use farprof_wire::latency::SPAN;
use farprof_wire::{Column, Field, ThreadId, UNKNOWN_CPU};
use rustc_hash::FxHashMap;

use crate::select::Batch;
use crate::shape::Numbering;
use crate::{Filter, Key, Result, Source, Value, pattern};

/// The value that a sample's labels give to `key`.
pub fn label<'a>(labels: &'a [(String, String)], key: &str) -> Option<&'a str> {
    labels.iter().find(|label| label.0 == key).map(|label| label.1.as_str())
}

#[derive(Clone, Copy)]
pub(crate) struct SampleContext<'a> {
    source: &'a Source,
    thread: ThreadId,
    cpu: u32,
    labels: &'a [(String, String)],
}

impl SampleContext<'_> {
    fn value(&self, key: &Key) -> Value {
        let thread = self.source.thread(self.thread);
        match key {
            Key::Thread | Key::ThreadName => thread.thread.into(),
            Key::Tid => Value::Number(thread.tid.into()),
            Key::Process | Key::ProcessName => thread.process.into(),
            Key::Pid => Value::Number(thread.pid.into()),
            Key::Cpu if self.cpu != UNKNOWN_CPU => Value::Number(self.cpu.into()),
            Key::Host => self.source.run.host.as_str().into(),
            Key::Label(key) => {
                let label = label(self.labels, key);
                // Rank 10 comes after rank 9.
                let number = label.filter(|_| key == RANK).and_then(|label| label.parse().ok());
                number.map(Value::Number).or(label.map(Value::from)).unwrap_or(Value::Missing)
            }
            _ => Value::Missing,
        }
    }

    /// What a filter on `key` may name it by. A thread or process answers to its name and to its id, a span to its
    /// name without its kind, and a block to the function that allocated it.
    fn names(&self, key: &Key) -> [Option<String>; 2] {
        let name = self.value(key).to_string();
        let other = match key {
            Key::Thread => Some(self.value(&Key::Tid).to_string()),
            Key::Process => Some(self.value(&Key::Pid).to_string()),
            _ if key.name() == DATA_OBJECT => crate::access::allocator_of(&name).map(str::to_owned),
            _ if key.name() == SPAN => name.split_once(':').map(|(_, own)| own.to_owned()),
            _ => None,
        };
        [Some(name), other]
    }

    /// Says whether a filter matches. A page of lanes has dozens on one key, so the last key's names are kept.
    pub fn matcher(self) -> impl Fn(&Filter) -> bool {
        let last = RefCell::new(None::<(Key, [Option<String>; 2])>);
        move |filter| {
            let mut last = last.borrow_mut();
            last.take_if(|last| last.0 != filter.key);
            let (_, names) = last.get_or_insert_with(|| (filter.key.clone(), self.names(&filter.key)));
            names.iter().flatten().any(|name| pattern::matches(&filter.value, name))
        }
    }
}

/// Works something out once for each distinct thread, CPU and labels of a segment, unpacking only
/// those of the three that its keys depend on.
pub(crate) struct Memo<T> {
    needed: [bool; 3],
    segment: usize,
    known: FxHashMap<[u32; 3], T>,
}

impl<T: Copy> Memo<T> {
    pub fn new<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Self {
        let mut needed = [false; 3];
        for key in keys {
            match key {
                Key::Host => {}
                Key::Cpu => needed[1] = true,
                Key::Label(_) => needed[2] = true,
                _ => needed[0] = true,
            }
        }
        Self { needed, segment: 0, known: FxHashMap::default() }
    }

    pub fn of_batch(&mut self, batch: &mut Batch, work_out: impl Fn(SampleContext) -> T) -> Result<Vec<T>> {
        let segment = batch.segment;
        if std::mem::replace(&mut self.segment, segment.index) != segment.index {
            self.known.clear();
        }
        let mut column = |index: usize, field| match self.needed[index] {
            true => batch.column(field),
            false => Ok(Arc::new(Column::Constant(0))),
        };
        let columns = [column(0, Field::Thread)?, column(1, Field::Cpu)?, column(2, Field::Labels)?];
        let source = &batch.profile.sources[segment.source];
        let mut answers = Vec::with_capacity(batch.len());
        while answers.len() < batch.len() {
            let row = answers.len();
            let ids @ [thread, cpu, labels] = columns.each_ref().map(|column| column.get(row) as u32);
            let answer = *self.known.entry(ids).or_insert_with(|| {
                let labels = batch.labels(labels.into());
                work_out(SampleContext { source, thread: ThreadId(thread), cpu, labels })
            });
            // Samples are stored by thread, so runs are long.
            let mut end = batch.len();
            for column in columns.iter().rev() {
                if let Column::Varying(ids) = &**column {
                    end = row + ids[row..end].iter().take(4096).take_while(|id| **id == ids[row]).count();
                }
            }
            answers.resize(end, answer);
        }
        Ok(answers)
    }
}

/// Numbers the combinations of values that samples have for some keys.
pub(crate) struct Groups {
    pub keys: Vec<Key>,
    numbering: Mutex<Numbering<Vec<Value>>>,
}

impl Groups {
    /// Keys of frames are left out.
    pub fn new(keys: &[Key]) -> Self {
        Self {
            keys: keys.iter().filter(|key| !key.is_of_frames()).cloned().collect(),
            numbering: Mutex::default(),
        }
    }

    pub fn of_batch(&self, memo: &mut Memo<u32>, batch: &mut Batch) -> Result<Vec<u32>> {
        memo.of_batch(batch, |sample| {
            let values = self.keys.iter().map(|key| sample.value(key)).collect();
            self.numbering.lock().expect("no panic holds this lock").id(values)
        })
    }

    /// Gives a group the next number.
    pub fn reserve(&self, values: Vec<Value>) {
        self.numbering.lock().expect("no panic holds this lock").id(values);
    }

    /// The values of each group.
    pub fn into_values(self) -> Vec<Vec<Value>> {
        self.numbering.into_inner().expect("no panic holds this lock").values
    }
}
