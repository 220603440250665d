//! The table of who held the program's threads up, and what they were doing.

use std::io;

use farprof_profile::{Holder, Value};
use farprof_wire::threading::{BLOCKING_TIME, UNKNOWN_HOLDER};

use crate::Output;
use crate::text::Grid;
use crate::units::percent;
use crate::waits::{duration, line_of};

/// `holders` are all of them, of which it lists `limit`.
pub(crate) fn write_holders(holders: &[Holder], limit: usize, output: &mut Output) -> io::Result<()> {
    let total = holders.iter().fold(0, |sum: u64, holder| sum.saturating_add(holder.blocking_time));
    if total == 0 {
        return Ok(());
    }
    let names = ["Held up by", "In thread", "Kind", "Line"].map(str::to_owned).to_vec();
    let mut grid = Grid::new([BLOCKING_TIME, "%"].map(str::to_owned).to_vec(), names);
    for Holder { frame, thread, wait_kind, blocking_time } in holders.iter().take(limit) {
        let thread = if *thread == Value::Missing { String::new() } else { thread.to_string() };
        grid.push(
            vec![duration(*blocking_time), percent(*blocking_time, total)],
            vec![frame.function.clone(), thread, wait_kind.to_string(), line_of(frame).unwrap_or_default()],
        );
    }
    writeln!(output.out)?;
    grid.write(output)?;
    if holders[0].frame.function == UNKNOWN_HOLDER {
        output.paragraph(
            "",
            "Only some locks record their holder. For the others it takes the wakers, which need --sudo.",
        )?;
    }
    Ok(())
}
