//! What the summary adds for call counts and derived columns.

use farprof_profile::derived::Derived;
use farprof_profile::{Key, Profile, Query, Row, Summary, Trust};
use farprof_wire::Role;

use crate::cells::{derived_text, marked};
use crate::tables::{key_cells, key_headings};
use crate::text::Grid;
use crate::{Output, Result};

const KEYS: [Key; 2] = [Key::Function, Key::Module];
const COUNTED_FUNCTIONS: usize = 16;

#[derive(Default)]
pub(crate) struct Extras {
    derived: Vec<Derived>,
    /// The place of a metric that only some functions have. Its columns then get a table of their own.
    sparse: Option<usize>,
    rows: Vec<Row>,
}

impl Extras {
    /// Only a result that has any pays for the table of all functions.
    pub fn of(profile: &Profile, query: &Query, summary: &Summary) -> Result<Self> {
        let derived = Derived::all_of(&summary.metrics);
        let sparse = (1..summary.metrics.len()).find(|place| summary.metrics[*place].role == Role::Sparse);
        if derived.is_empty() && sparse.is_none() {
            return Ok(Self::default());
        }
        let query = Query { limit: None, sort: Some("total".to_owned()), ..query.clone() };
        Ok(Self { derived, sparse, rows: profile.table_by(&query, KEYS.into())?.rows })
    }

    fn headings(&self) -> impl Iterator<Item = String> {
        self.derived.iter().map(|column| column.name.clone())
    }

    fn cells(&self, row: Option<&Row>) -> impl Iterator<Item = String> {
        self.derived
            .iter()
            .map(move |column| row.and_then(|row| derived_text(column, &row.weights)).unwrap_or_default())
    }

    /// For the table of hot functions.
    pub fn hot_headings(&self) -> Vec<String> {
        self.headings().filter(|_| self.sparse.is_none()).collect()
    }

    pub fn hot_cells(&self, function: &str, module: &str) -> Vec<String> {
        let keys = [function.into(), module.into()];
        self.cells(self.rows.iter().find(|row| row.keys == keys)).filter(|_| self.sparse.is_none()).collect()
    }

    /// A counted function need not be among the hot ones: its time may be in what it inlines or calls.
    pub fn write_counted(&self, output: &mut Output, summary: &Summary) -> Result<()> {
        let Some(sparse) = self.sparse else { return Ok(()) };
        let counted: Vec<_> =
            self.rows.iter().filter(|row| row.weights[sparse].trust != Trust::Uncounted).collect();
        if counted.is_empty() {
            return Ok(());
        }
        let metrics = &summary.metrics;
        let headings = [format!("total {}", metrics[0].name), metrics[sparse].name.clone()];
        let mut grid = Grid::new(headings.into_iter().chain(self.headings()).collect(), key_headings(&KEYS));
        for row in counted.iter().take(COUNTED_FUNCTIONS) {
            let numbers = [0, sparse].map(|place| marked(metrics[place].unit, &row.weights[place], true));
            grid.push(numbers.into_iter().chain(self.cells(Some(row))).collect(), key_cells(&row.keys));
        }
        writeln!(output.out)?;
        grid.write(output)?;
        let omitted = counted.len().saturating_sub(COUNTED_FUNCTIONS);
        if omitted > 0 {
            output.paragraph(
                "",
                &format!(
                    "… and {omitted} more: see `farprof report hotspots --metric {}`.",
                    metrics[sparse].name
                ),
            )?;
        }
        Ok(())
    }
}
