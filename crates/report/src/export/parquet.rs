//! Parquet: a row for each sample, as one file or as a data set partitioned by host and date.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use farprof_profile::{Key, Profile, Query, SampleView, rfc3339};
use parquet::basic::{Compression, GzipLevel};
use parquet::column::writer::ColumnWriter::{Int32ColumnWriter, Int64ColumnWriter};
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::ColumnPath;
use rustc_hash::{FxHashMap, FxHashSet};

use super::slot;
use crate::{Error, Result};

/// A row group ends at either, which bounds memory to about 100 MB.
const GROUP_ROWS: usize = 1 << 17;
const GROUP_FRAMES: usize = 1 << 21;
const DAY_NS: u64 = 86_400_000_000_000;
const FRAME_KEYS: [Key; 4] = [Key::Function, Key::Module, Key::SourceFile, Key::SourceLine];
/// How Hive, Spark and DuckDB spell a null in a directory's name.
const NO_DATE: &str = "__HIVE_DEFAULT_PARTITION__";

/// A data set has these in its directories' names instead.
const PARTITION_COLUMNS: &str = "optional binary host (STRING); optional int32 date (DATE);";
const COLUMNS: &str = "optional int64 time (TIMESTAMP(MICROS,true)); optional int64 elapsed_ns;
    optional binary process (STRING); optional int64 pid; optional binary thread (STRING); optional int64 tid;
    optional int64 cpu; optional binary function (STRING); optional binary module (STRING);
    optional binary source_file (STRING); optional int64 source_line;
    optional group stack (LIST) { repeated group list { required binary element (STRING); } }";

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        // A closed pipe or a full disk must keep its kind.
        Self::Io(match error {
            ParquetError::External(cause) => cause.downcast().map_or_else(io::Error::other, |cause| *cause),
            other => other.into(),
        })
    }
}

#[derive(Default)]
struct Column {
    numbers: Vec<i64>,
    texts: Vec<ByteArray>,
    /// Zero for a null.
    definitions: Vec<i16>,
    /// Only in a list: zero for its first item.
    repetitions: Vec<i16>,
}

impl Column {
    fn number(&mut self, value: Option<u64>) {
        self.definitions.push(value.is_some().into());
        self.numbers.extend(value.map(|value| i64::try_from(value).unwrap_or(i64::MAX)));
    }

    fn text(&mut self, value: Option<ByteArray>) {
        self.definitions.push(value.is_some().into());
        self.texts.extend(value);
    }
}

struct Table<'a, W: Write + Send> {
    profile: &'a Profile,
    file: SerializedFileWriter<W>,
    has_partition_columns: bool,
    columns: Vec<Column>,
    frames: usize,
    /// Shared, so that a row copies no text.
    texts: FxHashMap<String, ByteArray>,
    functions: Vec<Option<ByteArray>>,
}

/// Names that SQL takes without quotes, each unlike all before it.
fn column_names(taken: &str, names: impl Iterator<Item = String>) -> Vec<String> {
    let mut taken: FxHashSet<String> = taken.split([' ', ';']).map(str::to_owned).collect();
    let plain = |name: String| {
        let mut name = name.to_ascii_lowercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        while !taken.insert(name.clone()) {
            name.push('_');
        }
        name
    };
    names.map(plain).collect()
}

fn unix_ns(profile: &Profile, sample: &SampleView) -> Option<u64> {
    profile.sources[sample.source].started_unix_ns.and(profile.started_unix_ns)?.checked_add(sample.time)
}

impl<'a, W: Write + Send> Table<'a, W> {
    fn new(profile: &'a Profile, query: &Query, has_partition_columns: bool, out: W) -> Result<Self> {
        let metrics = profile.metrics_of(query)?;
        let labels = profile.label_keys.iter().map(|key| format!("label_{key}"));
        let names = metrics.iter().map(|metric| metric.name.clone()).chain(labels);
        let mut schema = format!("{}{COLUMNS}", if has_partition_columns { PARTITION_COLUMNS } else { "" });
        for (index, name) in column_names(&format!("{PARTITION_COLUMNS}{COLUMNS}"), names).iter().enumerate()
        {
            schema += &match index < metrics.len() {
                true => format!("optional int64 {name};"),
                false => format!("optional binary {name} (STRING);"),
            };
        }
        let schema = parse_message_type(&format!("message sample {{ {schema} }}"))?;
        let columns = schema.get_fields().iter().map(|_| Column::default()).collect();
        // Snappy would need native code in Spark, which fails to load where musl is installed.
        let properties =
            WriterProperties::builder().set_compression(Compression::GZIP(GzipLevel::try_new(2)?));
        // No query can use the least and greatest frame, and finding them compares every one.
        let frames = ColumnPath::new(["stack", "list", "element"].map(String::from).into());
        let properties = properties.set_column_statistics_enabled(frames, EnabledStatistics::None).build();
        let mut file = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties))?;
        for caveat in super::caveats(profile, query)? {
            file.append_key_value_metadata(KeyValue::new("caveat".to_owned(), caveat));
        }
        let (frames, texts, functions) = Default::default();
        Ok(Self { profile, file, has_partition_columns, columns, frames, texts, functions })
    }

    fn add(&mut self, sample: &SampleView) -> Result<()> {
        let mut text = |text: &str| {
            let known = self.texts.get(text).cloned();
            known.or_else(|| {
                Some(self.texts.entry(text.to_owned()).or_insert(text.as_bytes().to_vec().into()).clone())
            })
        };
        let mut columns = self.columns.iter_mut();
        let mut next = || columns.next().expect("the schema has a column for each value");
        let (source, unix_ns) = (&self.profile.sources[sample.source], unix_ns(self.profile, sample));
        if self.has_partition_columns {
            next().text(text(&source.run.host));
            next().number(unix_ns.map(|time| time / DAY_NS));
        }
        next().number(unix_ns.map(|time| time / 1000));
        next().number(Some(sample.time.saturating_sub(source.offset)));
        next().text(text(sample.thread.process));
        next().number(Some(sample.thread.pid.into()));
        next().text(text(sample.thread.thread));
        next().number(Some(sample.thread.tid.into()));
        next().number(sample.cpu.map(u64::from));
        let leaf = sample.stack.place();
        next().text(text(leaf.function));
        next().text(text(leaf.module));
        next().text(leaf.file.and_then(&mut text));
        next().number((leaf.line > 0).then_some(leaf.line.into()));

        let (stack, functions) = (next(), &mut self.functions);
        let first = stack.texts.len();
        stack.texts.extend(sample.stack.outwards().map(|frame| {
            let name = || frame.place().function.as_bytes().to_vec().into();
            slot(functions, frame.place_id()).get_or_insert_with(name).clone()
        }));
        stack.texts[first..].reverse();
        self.frames = stack.texts.len();
        stack.definitions.resize(self.frames, 2);
        stack.repetitions.push(0);
        stack.repetitions.resize(self.frames, 1);

        sample.values.iter().for_each(|value| next().number(Some(*value)));
        for key in &self.profile.label_keys {
            next().text(farprof_profile::label(sample.labels, key).and_then(&mut text));
        }
        if self.frames >= GROUP_FRAMES || self.columns[0].definitions.len() >= GROUP_ROWS {
            self.end_group()?;
        }
        Ok(())
    }

    fn end_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        for column in self.columns.iter_mut().map(std::mem::take) {
            let mut writer = group.next_column()?.expect("the columns are the schema's");
            let definitions = Some(&column.definitions[..]);
            match writer.untyped() {
                Int64ColumnWriter(numbers) => numbers.write_batch(&column.numbers, definitions, None),
                Int32ColumnWriter(dates) => {
                    let days: Vec<_> = column.numbers.iter().map(|day| *day as i32).collect();
                    dates.write_batch(&days, definitions, None)
                }
                _ => {
                    let repetitions = Some(&column.repetitions[..]).filter(|levels| !levels.is_empty());
                    writer.typed::<ByteArrayType>().write_batch(&column.texts, definitions, repetitions)
                }
            }?;
            writer.close()?;
        }
        self.frames = 0;
        Ok(group.close().map(drop)?)
    }

    fn finish(mut self) -> Result<()> {
        if self.frames > 0 {
            self.end_group()?;
        }
        Ok(self.file.close().map(drop)?)
    }
}

pub fn write_parquet(profile: &Profile, query: &Query, out: &mut (dyn Write + Send)) -> Result<()> {
    let mut table = Table::new(profile, query, true, out)?;
    profile.walk_samples(query, &FRAME_KEYS, |sample| table.add(sample))?;
    table.finish()
}

/// A name that is the recording's own, and stays as it grows, so that exporting it again does not count it twice.
fn partition_file(profile: &Profile, sample: &SampleView) -> PathBuf {
    let source = &profile.sources[sample.source];
    let escape = |byte: u8| match byte {
        b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b'-' | b'_' | b'.' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let host: String = source.run.host.bytes().map(escape).collect();
    let date = unix_ns(profile, sample).map_or(NO_DATE.to_owned(), |time| rfc3339(time)[..10].to_owned());
    let name = match source.started_unix_ns {
        Some(start) => {
            format!("{start}-{}", profile.parts[sample.part].window.begin.saturating_sub(source.offset))
        }
        None => {
            let mut crc = flate2::Crc::new();
            profile.files[source.file].chunks().for_each(|chunk| crc.update(chunk.unchecked_payload()));
            format!("{:08x}", crc.sum())
        }
    };
    format!("host={host}/date={date}/{name}.parquet").into()
}

/// Adds a file for each recording and day. They all appear at the end. Gives their number.
pub fn write_parquet_data_set(profile: &Profile, query: &Query, directory: &Path) -> Result<usize> {
    let (mut open, mut written) = (BTreeMap::<(usize, Option<u64>), Table<_>>::new(), Vec::new());
    profile.walk_samples(query, &FRAME_KEYS, |sample| {
        while let Some(earlier) = open.first_entry().filter(|entry| entry.key().0 != sample.part) {
            earlier.remove().finish()?;
        }
        match open.entry((sample.part, unix_ns(profile, sample).map(|time| time / DAY_NS))) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                std::fs::create_dir_all(directory)?;
                // Readers pass over a name that starts with a dot.
                let (file, temporary) = tempfile::NamedTempFile::new_in(directory)?.into_parts();
                written.push((temporary, directory.join(partition_file(profile, sample))));
                new.insert(Table::new(profile, query, false, file)?)
            }
        }
        .add(sample)
    })?;
    open.into_values().try_for_each(Table::finish)?;
    let count = written.len();
    for (temporary, path) in written {
        std::fs::create_dir_all(path.parent().unwrap_or(directory))?;
        temporary.persist(path).map_err(io::Error::from)?;
    }
    Ok(count)
}
