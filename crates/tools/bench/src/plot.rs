//! A sweep, for the terminal.

use std::fmt::{self, Display, Formatter};

use crate::sweep::{Axis, Curve, Sweep, THROUGHPUT};

const COLUMNS: usize = 60;
const ROWS_MAX: usize = 12;
const MARGIN: usize = 9;
/// For a label to the right of the last column.
const OVERHANG: usize = 8;

impl Display for Sweep {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let table = self.table();
        for row in &table {
            for (column, cell) in row.iter().enumerate() {
                let width = table.iter().map(|row| row[column].len()).max().unwrap_or(0);
                write!(f, "{}{cell:>width$}", if column == 0 { "" } else { "  " })?;
            }
            writeln!(f)?;
        }
        writeln!(f, "{}", self.legend())?;
        // The whole request follows from the other two.
        for curve in self.curves().iter().take(2) {
            writeln!(f, "\n{}, median in ms, at each {}", curve.title, self.level_name())?;
            plot(f, curve)?;
        }
        self.remarks().iter().try_for_each(|remark| writeln!(f, "\n{remark}"))
    }
}

fn plot(f: &mut Formatter, Curve { points, .. }: &Curve) -> fmt::Result {
    let across = Axis::over(points.iter().map(|point| point.tokens_per_second));
    let up = Axis::over(points.iter().map(|point| point.ms.median));
    let steps = up.ticks().count() - 1;
    let rows = ROWS_MAX / steps * steps;
    let cell = |place: f64, cells: usize| (place * cells as f64).round() as usize;
    let cells = points.iter().map(|point| {
        (cell(up.place(point.ms.median), rows), cell(across.place(point.tokens_per_second), COLUMNS), &point.level)
    });
    let mut grid = vec![[' '; COLUMNS + OVERHANG]; rows + 1];
    for (row, column, _) in cells.clone() {
        grid[row][column] = '●';
    }
    for (row, column, level) in cells {
        // A label goes to the right or to the left, and never over another or against it.
        let (right, left) = (column + 1, column.saturating_sub(level.len() + 1));
        let is_free = |start| grid[row].get(start..=start + level.len()).is_some_and(|it| it.iter().all(|&c| c == ' '));
        if let Some(start) = is_free(right).then_some(right).or(is_free(left).then_some(left + 1)) {
            grid[row][start..].iter_mut().zip(level.chars()).for_each(|(cell, digit)| *cell = digit);
        }
    }
    for (row, cells) in grid.iter().enumerate().rev() {
        let tick = up.ticks().find(|(place, _)| cell(*place, rows) == row);
        let (label, edge) = tick.map_or((String::new(), '│'), |(_, label)| (label, '┤'));
        writeln!(f, "{label:>MARGIN$} {edge}{}", String::from_iter(cells).trim_end())?;
    }
    let (mut edge, mut labels) = (['─'; COLUMNS + 1], String::new());
    for (place, label) in across.ticks() {
        edge[cell(place, COLUMNS)] = '┬';
        labels = format!("{labels:0$}{label}", MARGIN + 2 + cell(place, COLUMNS) - label.len() / 2);
    }
    writeln!(f, "{:MARGIN$} └{}\n{labels}\n{THROUGHPUT:>2$}", "", String::from_iter(edge), MARGIN + 3 + COLUMNS)
}
