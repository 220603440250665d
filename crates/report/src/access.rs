//! `report data`, and the summary's part for it: the data that takes the time, and the lines that threads share.

use farprof_profile::{CacheLine, Key, LineUser, Profile, Query, SharedData, Sharing, Table, Value};
use farprof_wire::Unit;
use farprof_wire::access::*;
use serde::Serialize;
use serde_json::json;

use crate::figures::Figures;
use crate::tables::{TEXT_ROWS, introduce, say_omitted};
use crate::text::{Grid, file_name, shorten};
use crate::units::{counted, percent, quantity};
use crate::{Columns, Format, Output, Result, metric_facts, row_cells};

const SUMMARY_OBJECTS: usize = 6;
const SUMMARY_FINDINGS: usize = 3;
const TEXT_LINES: usize = 10;
const DATA_LINES: usize = 1000;
const TEXT_USERS: usize = 8;
const WIDEST_NAME: usize = 60;

pub struct Data {
    /// By the object. Its one metric is that of the lines too.
    pub objects: Table,
    pub lines: Vec<CacheLine>,
    pub shared: Vec<SharedData>,
}

impl Data {
    pub fn of(profile: &Profile, query: &Query) -> Result<Self> {
        Self::with_lines(profile, query, profile.cache_lines(query)?)
    }

    /// Quicker, since an import has a line for nearly every sample, and few are shared.
    pub fn with_shared_lines(profile: &Profile, query: &Query) -> Result<Self> {
        let mut shared = query.clone();
        shared.set("filter", &format!("{SHARING}!={}", Value::Missing))?;
        Self::with_lines(profile, query, profile.cache_lines(&shared)?)
    }

    fn with_lines(profile: &Profile, query: &Query, lines: Vec<CacheLine>) -> Result<Self> {
        let by_object = Query { group_by: vec![Key::named(DATA_OBJECT)], ..profile.access_query(query)? };
        Ok(Self { objects: profile.table(&by_object)?, shared: profile.shared_data(query, &lines)?, lines })
    }

    fn write_objects(&self, output: &mut Output) -> Result<()> {
        let (metric, total) = (&self.objects.metrics[0], self.objects.totals[0]);
        let mut grid = Grid::new(vec![metric.name.clone(), "%".to_owned()], vec!["Data object".to_owned()]);
        for row in &self.objects.rows {
            let own = row.weights[0].own;
            grid.push(vec![quantity(metric.unit, own), percent(own, total)], vec![row.keys[0].to_string()]);
        }
        writeln!(output.out)?;
        Ok(grid.write(output)?)
    }

    fn write_findings(&self, most: usize, output: &mut Output) -> Result<()> {
        for shared in self.shared.iter().take(most) {
            writeln!(output.out)?;
            output.paragraph("Sharing", &describe_sharing(shared, self.objects.metrics[0].unit))?;
        }
        Ok(())
    }
}

fn place(user: &LineUser) -> Option<String> {
    Some(format!("{}:{}", file_name(user.source_file.as_ref()?), user.source_line?))
}

/// An object, with its field.
fn datum(user: &LineUser) -> String {
    let object = &user.data_object;
    match &user.data_field {
        Some(field) if field.starts_with(object) || object.starts_with("[data of") => field.clone(),
        Some(offset) if offset.starts_with('+') => format!("{object} at {offset}"),
        Some(field) => format!("{field} of {object}"),
        None => object.clone(),
    }
}

/// A finding in words, with what to try.
pub fn describe_sharing(shared: &SharedData, unit: Unit) -> String {
    let [first, second] = shared.users.each_ref().map(|user| {
        format!(
            "{}{} in thread {} {} bytes {}-{} ({})",
            shorten(&user.function, WIDEST_NAME),
            place(user).map_or(String::new(), |place| format!(" at {place}")),
            user.tid,
            if user.writes { "writes" } else { "reads" },
            user.first_byte,
            user.last_byte,
            datum(user),
        )
    });
    let (kind, step) = match shared.sharing {
        Sharing::False => {
            ("False", "Give each its own 64-byte line, by padding or aligning it, or work on a local copy.")
        }
        Sharing::True => (
            "True",
            "Padding will not help: give each thread its own copy and add them up later, or write less often.",
        ),
    };
    let turns =
        if shared.cpus == 1 { " They took turns on one CPU here, and it costs only on several." } else { "" };
    let more = match shared.lines - 1 {
        0 => String::new(),
        more => format!(" and {}", counted(more as u64, "more line")),
    };
    let whole = if unit == Unit::Nanoseconds { "CPU time" } else { "the sampled accesses" };
    let (line, share) = (&shared.cache_line, percent(shared.weight, shared.whole));
    format!("{kind} sharing of {line}{more}, with {share} of {whole}: {first}, and {second}.{turns} {step}")
}

/// Its weight, and how it is shared.
pub fn describe_line(line: &CacheLine, unit: Unit, total: u64) -> String {
    let sharing = match line.sharing {
        Some(Sharing::False) => "false sharing",
        Some(Sharing::True) => "true sharing",
        None => "not shared",
    };
    let shared = if line.sharing.is_some() {
        format!(" for {}", quantity(unit, line.shared_weight))
    } else {
        String::new()
    };
    format!(
        "{}, {}, in pid {}: {sharing}{shared}",
        quantity(unit, line.weight),
        percent(line.weight, total),
        line.pid
    )
}

/// Its weight, bytes, kind of access, data, thread, function and line.
pub fn line_user_cells(user: &LineUser, unit: Unit) -> [String; 7] {
    [
        quantity(unit, user.weight),
        format!("{}-{}", user.first_byte, user.last_byte),
        if user.writes { WRITE } else { READ }.to_owned(),
        datum(user),
        format!("{} ({})", user.thread, user.tid),
        user.function.clone(),
        place(user).unwrap_or_default(),
    ]
}

pub fn write_data(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let mut data = Data::of(profile, &output.limited(query, TEXT_ROWS))?;
    let usual = if output.format == Format::Text { TEXT_LINES } else { DATA_LINES };
    let most = query.limit.map_or(usual, |limit| if limit == 0 { usize::MAX } else { limit });
    let omitted = data.lines.len().saturating_sub(most);
    data.lines.truncate(most);
    let Table { keys, metrics, totals, rows, .. } = &data.objects;
    if output.format != Format::Text {
        let mut facts = metric_facts(metrics, totals, &[]);
        (facts["sharing"], facts["cache-lines"]) = (json!(data.shared), json!(data.lines));
        facts["omitted-cache-lines"] = json!(omitted);
        return Ok(output.rows(
            facts,
            &Columns::default().keys(keys).metrics(metrics),
            rows.iter().map(row_cells),
        )?);
    }
    if !introduce(output, query, metrics, totals, &[])? {
        return Ok(());
    }
    data.write_objects(output)?;
    say_omitted(output, data.objects.omitted)?;
    data.write_findings(usize::MAX, output)?;
    let unit = metrics[0].unit;
    for line in &data.lines {
        writeln!(output.out)?;
        output.heading(&format!("{}: {}", line.cache_line, describe_line(line, unit, totals[0])))?;
        let names = ["Access", "Data", "Thread", "Function", "Line"].map(str::to_owned);
        let mut grid = Grid::new(vec![metrics[0].name.clone(), "Bytes".to_owned()], names.into());
        let most = if query.limit == Some(0) { usize::MAX } else { TEXT_USERS };
        for user in line.users.iter().take(most) {
            let [weight, bytes, names @ ..] = line_user_cells(user, unit);
            grid.push(vec![weight, bytes], names.into());
        }
        grid.write(output)?;
        say_omitted(output, line.users.len().saturating_sub(most))?;
    }
    if omitted > 0 {
        writeln!(output.out)?;
        output.paragraph(
            "",
            &format!("… and {}. --limit 0 shows all.", counted(omitted as u64, "more cache line")),
        )?;
    }
    Ok(())
}

/// The summary's part.
#[derive(Serialize)]
pub(crate) struct Accesses {
    #[serde(skip)]
    data: Data,
    objects: Figures,
    levels: Figures,
    sharing: Vec<SharedData>,
}

impl Accesses {
    pub fn of(profile: &Profile, query: &Query) -> Result<Option<Self>> {
        if !profile.has_accesses() {
            return Ok(None);
        }
        let query =
            &Query { limit: Some(SUMMARY_OBJECTS), sort: None, find: None, ..profile.access_query(query)? };
        let data = Data::with_shared_lines(profile, query)?;
        Ok(Some(Self {
            objects: Figures::of(profile, query, &[DATA_OBJECT], &[&query.metrics[0]])?
                .keep_leading(SUMMARY_OBJECTS),
            levels: Figures::of(profile, query, &[MEMORY_LEVEL], &[ACCESS_LATENCY, ACCESS_COUNT])?,
            sharing: data.shared.clone(),
            data,
        }))
    }

    pub fn write(&self, output: &mut Output) -> Result<()> {
        if self.data.objects.rows.is_empty() {
            return Ok(());
        }
        self.data.write_objects(output)?;
        self.levels.write(output, &["Memory level"])?;
        self.data.write_findings(SUMMARY_FINDINGS, output)
    }
}
