//! Samples of one series, stored by column.

use crate::columns::{Cursor, PackedColumn, put_column, put_number, put_step};
use crate::{FormatError, LabelsId, SeriesId, StackId, ThreadId};

pub const MAX_BLOCK_SAMPLES: usize = 1 << 16;
pub const MAX_SERIES_METRICS: usize = 16;
/// Times are stored to the microsecond: finer jitter would cost a byte a sample.
pub const TIME_STEP_NS: u64 = 1000;
pub const UNKNOWN_CPU: u32 = u32::MAX;

/// All of a sample but its values.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Sample {
    pub time: u64,
    pub thread: ThreadId,
    pub cpu: u32,
    pub stack: StackId,
    pub labels: LabelsId,
    /// How many outer frames were read from the live process, after the sample was taken.
    pub inferred_frames: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Field {
    Time,
    Thread,
    Cpu,
    Stack,
    Labels,
    InferredFrames,
    /// The value of the series's nth metric.
    Value(usize),
}

const FIXED_FIELDS: [Field; 6] =
    [Field::Time, Field::Thread, Field::Cpu, Field::Stack, Field::Labels, Field::InferredFrames];

/// One field of every sample in a block.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Column {
    Constant(u64),
    Varying(Vec<u64>),
}

impl Column {
    #[inline]
    pub fn get(&self, index: usize) -> u64 {
        match self {
            Self::Constant(value) => *value,
            Self::Varying(values) => values[index],
        }
    }
}

/// How a column's numbers are written.
#[derive(Clone, Copy)]
enum Coding {
    Constant,
    Plain,
    /// As the step from the one before, less the column's usual step, which comes first.
    Steps,
    /// As twice the step from a base. One more than that makes the number the base: the id of a
    /// thread's new stack is just above that of its last new one.
    FromBase,
}

impl Coding {
    const ALL: [Self; 4] = [Self::Constant, Self::Plain, Self::Steps, Self::FromBase];
}

/// The samples of one series that wait to be written.
#[derive(Default)]
pub(crate) struct PendingSamples {
    pub samples: Vec<Sample>,
    /// Each sample's values, one sample after another.
    pub values: Vec<u64>,
}

impl PendingSamples {
    /// Encodes the samples and forgets them. There must be at least one.
    pub fn take(&mut self, series: SeriesId, first_new: StackId) -> Vec<u8> {
        let metrics = self.values.len() / self.samples.len();
        // One thread's samples are evenly spaced, and share a CPU and labels.
        let mut order: Vec<usize> = (0..self.samples.len()).collect();
        order.sort_by_key(|&index| self.samples[index].thread);

        let mut out = Vec::new();
        for number in [series.0 as usize, order.len(), metrics] {
            put_number(&mut out, number as u64);
        }
        let mut numbers = Vec::with_capacity(order.len());
        for field in FIXED_FIELDS.into_iter().chain((0..metrics).map(Field::Value)) {
            numbers.clear();
            numbers.extend(order.iter().map(|&index| {
                let sample = &self.samples[index];
                match field {
                    Field::Time => sample.time / TIME_STEP_NS,
                    Field::Thread => sample.thread.0.into(),
                    Field::Cpu => sample.cpu.into(),
                    Field::Stack => sample.stack.0.into(),
                    Field::Labels => sample.labels.0.into(),
                    Field::InferredFrames => sample.inferred_frames.into(),
                    Field::Value(metric) => self.values[index * metrics + metric],
                }
            }));
            put_numbers(&mut out, field, &numbers, first_new.0.into());
        }
        self.samples.clear();
        self.values.clear();
        out
    }
}

fn put_numbers(out: &mut Vec<u8>, field: Field, numbers: &[u64], first_new_stack: u64) {
    let coding = match field {
        _ if numbers.iter().all(|number| *number == numbers[0]) => Coding::Constant,
        Field::Time | Field::Thread => Coding::Steps,
        Field::Stack => Coding::FromBase,
        _ => Coding::Plain,
    };
    let mut column = Vec::new();
    match coding {
        Coding::Constant => put_number(&mut column, numbers[0]),
        Coding::Plain => numbers.iter().for_each(|number| put_number(&mut column, *number)),
        Coding::Steps => {
            let mut steps: Vec<u64> = numbers.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();
            let usual = *steps.select_nth_unstable((numbers.len() - 1) / 2).1;
            put_number(&mut column, usual);
            for (before, number) in [0].iter().chain(numbers).zip(numbers) {
                put_step(&mut column, before.wrapping_add(usual), *number);
            }
        }
        Coding::FromBase => {
            let mut base = 0;
            for (index, &number) in numbers.iter().enumerate() {
                let next_new = numbers[index + 1..].iter().take(4).find(|next| **next >= first_new_stack);
                let is_nearer = next_new.is_some_and(|next| next.abs_diff(number) < next.abs_diff(base));
                let rebase = is_nearer || index == 0;
                put_step(&mut column, 2 * base, 2 * number + u64::from(rebase));
                base = if rebase { number } else { base };
            }
        }
    }
    put_number(out, coding as u64);
    put_column(out, &column);
}

/// A chunk of samples, in no set order. Each column is unpacked only when asked for.
///
/// The ids in it are not checked against the segment's definitions.
pub struct SampleBlock<'a> {
    pub series: SeriesId,
    pub samples: usize,
    columns: Vec<(Coding, PackedColumn<'a>)>,
}

impl<'a> SampleBlock<'a> {
    pub fn parse(payload: &'a [u8]) -> Result<Self, FormatError> {
        const MALFORMED: FormatError = FormatError::Malformed("samples");
        let mut cursor = Cursor(payload);
        let series = SeriesId(cursor.small_number()?);
        let (samples, metrics) = (cursor.small_number()? as usize, cursor.small_number()? as usize);
        if samples > MAX_BLOCK_SAMPLES || metrics > MAX_SERIES_METRICS {
            return Err(MALFORMED);
        }
        let columns = (0..FIXED_FIELDS.len() + metrics).map(|_| {
            let coding = *Coding::ALL.get(cursor.small_number()? as usize).ok_or(MALFORMED)?;
            Ok((coding, cursor.packed_column()?))
        });
        Ok(Self { series, samples, columns: columns.collect::<Result<_, _>>()? })
    }

    pub fn column(&self, field: Field) -> Result<Column, FormatError> {
        let index = match field {
            Field::Value(metric) => Some(FIXED_FIELDS.len() + metric),
            fixed => FIXED_FIELDS.iter().position(|field| *field == fixed),
        };
        let (coding, packed) =
            index.and_then(|index| self.columns.get(index)).ok_or(FormatError::Malformed("samples"))?;
        let bytes = packed.unpack()?;
        let mut cursor = Cursor(&bytes);
        let scale = if field == Field::Time { TIME_STEP_NS } else { 1 };
        let usual = match coding {
            Coding::Constant => return Ok(Column::Constant(cursor.number()?.saturating_mul(scale))),
            Coding::Steps => cursor.number()?,
            Coding::Plain | Coding::FromBase => 0,
        };
        let mut values = Vec::with_capacity(self.samples);
        let mut base: u64 = 0;
        for _ in 0..self.samples {
            let number = match coding {
                Coding::Steps => {
                    base = cursor.step(base.wrapping_add(usual))?;
                    base
                }
                Coding::FromBase => {
                    let doubled = cursor.step(base << 1)?;
                    base = if doubled & 1 == 1 { doubled >> 1 } else { base };
                    doubled >> 1
                }
                Coding::Plain | Coding::Constant => cursor.number()?,
            };
            values.push(number.saturating_mul(scale));
        }
        Ok(Column::Varying(values))
    }
}
