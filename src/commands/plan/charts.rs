//! The page's charts, as SVG. Colours come from the classes of `page.css`.

use std::fmt::{self, Display, Formatter, Write};
use std::ops::Range;

use plimsoll_planner::{Bytes, RankPlan};

use super::bars::Bar;
use super::capacity::{CURVE_USERS_MAX, Curve};

const WIDTH: f64 = 900.0;
/// Room for the labels of the vertical axis.
const LEFT: f64 = 76.0;
const BAR_PITCH: f64 = 54.0;
/// A part narrower than this has no room for its size.
const LABELLED_WIDTH: f64 = 70.0;

/// Text that stays text in HTML.
pub struct Escaped<'a>(pub &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.0
            .chars()
            .try_for_each(|c| if "&<>\"'".contains(c) { write!(f, "&#{};", c as u32) } else { f.write_char(c) })
    }
}

/// Leaves out the first `start` bytes of each.
pub fn bars(f: &mut Formatter, bars: &[Bar], start: u64) -> fmt::Result {
    let span = Bar::scale(bars) - start as f64;
    let x = |bytes: u64| bytes.saturating_sub(start) as f64 / span * (WIDTH - 2.0);
    open(f, BAR_PITCH * bars.len() as f64, "Each rank's memory")?;
    for (row, bar) in bars.iter().enumerate() {
        let (top, mut end) = (BAR_PITCH * row as f64 + 21.0, 0u64);
        text(f, "", [0.0, top - 8.0], "start", &bar.label)?;
        let (class, verdict) = if bar.fits { ("good", "fits") } else { ("bad", "does not fit") };
        let figures = format!("{verdict}: {} of {}", Bytes(bar.total()), Bytes(bar.limit));
        text(f, class, [WIDTH, top - 8.0], "end", &figures)?;
        rect(f, "track", [0.0, top, x(bar.limit), 26.0], "free")?;
        for &(name, bytes) in &bar.parts {
            let left = x(end);
            end = end.saturating_add(bytes);
            rect(f, name, [left, top, x(end) - left, 26.0], &format!("{name}: {}", Bytes(bytes)))?;
            if x(end) - left >= LABELLED_WIDTH {
                text(f, "inside", [left.midpoint(x(end)), top + 17.5], "middle", &Bytes(bytes).to_string())?;
            }
        }
        line(f, "limit", [x(bar.limit), top - 2.0], [x(bar.limit), top + 28.0])?;
    }
    writeln!(f, "</svg>")
}

/// Each buffer at its offset, for as long as it lives.
pub fn arena(f: &mut Formatter, plan: &RankPlan, nodes: Range<usize>) -> fmt::Result {
    const BOTTOM: f64 = 140.0;
    let (arena, name) = (&plan.activations, |node: usize| plan.graph.nodes[node].output.name.as_str());
    let x = |node: usize| {
        LEFT + (node.clamp(nodes.start, nodes.end) - nodes.start) as f64 / nodes.len() as f64 * (WIDTH - LEFT)
    };
    let y = |bytes: u64| BOTTOM - bytes as f64 / arena.bytes as f64 * (BOTTOM - 10.0);
    open(f, BOTTOM + 26.0, "The arena's buffers over time")?;
    for bytes in [0, arena.bytes / 2, arena.bytes] {
        tick(f, y(bytes), &Bytes(bytes).to_string())?;
    }
    for buffer in arena.buffers.iter().filter(|it| it.bytes > 0 && it.first < nodes.end && it.last >= nodes.start) {
        let (class, regions) = if buffer.scratch { ("scratch", &arena.scratch) } else { ("output", &arena.outputs) };
        let (region, left) = (regions[buffer.first], x(buffer.first));
        // The gaps keep neighbours apart.
        let (width, height) = (x(buffer.last + 1) - left, y(region.offset) - y(region.end()));
        let shape = [left, y(region.end()), (width - 1.0).max(0.7 * width), (height - 1.0).max(0.7 * height)];
        rect(f, class, shape, &format!("{} ({class}): {}", name(buffer.first), Bytes(buffer.bytes)))?;
    }
    text(f, "faint", [LEFT, BOTTOM + 17.0], "start", name(nodes.start))?;
    text(f, "faint", [WIDTH, BOTTOM + 17.0], "end", name(nodes.end - 1))?;
    writeln!(f, "</svg>")
}

/// Both axes are logarithmic.
pub fn curves(f: &mut Formatter, curves: &[Curve]) -> fmt::Result {
    const BOTTOM: f64 = 200.0;
    let bits = || curves.iter().flat_map(|curve| &curve.points).map(|point| point.1.ilog2());
    let (low, high) = (bits().min().unwrap_or(0), bits().max().unwrap_or(0) + 1);
    let x = |users: u64| {
        LEFT + 12.0 + f64::from(users.ilog2()) / f64::from(CURVE_USERS_MAX.ilog2()) * (WIDTH - LEFT - 30.0)
    };
    let y = |tokens: u64| BOTTOM - ((tokens as f64).log2() - f64::from(low)) / f64::from(high - low) * (BOTTOM - 10.0);
    open(f, BOTTOM + 26.0, "Context against users")?;
    for tokens in (low..=high).step_by((high - low) as usize / 7 + 1).map(|bits| 1u64 << bits) {
        tick(f, y(tokens), &tokens.to_string())?;
    }
    for users in (0..=CURVE_USERS_MAX.ilog2()).map(|bits| 1u64 << bits) {
        let label = if users == 1 { "1 user".into() } else { users.to_string() };
        text(f, "faint", [x(users), BOTTOM + 19.0], "middle", &label)?;
    }
    for (index, Curve { points, .. }) in curves.iter().enumerate() {
        let path: Vec<String> = points.iter().map(|point| format!("{:.1},{:.1}", x(point.0), y(point.1))).collect();
        writeln!(f, "<g class='curve{index}'><polyline points='{}'/>", path.join(" "))?;
        for &(users, tokens) in points {
            let (x, y) = (x(users), y(tokens));
            writeln!(f, "<circle cx='{x:.1}' cy='{y:.1}' r='4'><title>{users} × {tokens} tokens</title></circle>")?;
        }
        writeln!(f, "</g>")?;
    }
    writeln!(f, "</svg>")
}

fn open(f: &mut Formatter, height: f64, label: &str) -> fmt::Result {
    writeln!(f, "<svg viewBox='0 0 {WIDTH} {height}' role='img' aria-label='{}'>", Escaped(label))
}

fn tick(f: &mut Formatter, y: f64, label: &str) -> fmt::Result {
    line(f, "", [LEFT, y], [WIDTH, y])?;
    text(f, "faint", [LEFT - 8.0, y + 4.0], "end", label)
}

fn rect(f: &mut Formatter, class: &str, [x, y, width, height]: [f64; 4], title: &str) -> fmt::Result {
    let place = format!("x='{x:.2}' y='{y:.2}' width='{width:.2}' height='{height:.2}'");
    writeln!(f, "<rect class='{class}' {place}><title>{}</title></rect>", Escaped(title))
}

fn line(f: &mut Formatter, class: &str, [x1, y1]: [f64; 2], [x2, y2]: [f64; 2]) -> fmt::Result {
    writeln!(f, "<line class='{class}' x1='{x1:.1}' y1='{y1:.1}' x2='{x2:.1}' y2='{y2:.1}'/>")
}

fn text(f: &mut Formatter, class: &str, [x, y]: [f64; 2], anchor: &str, words: &str) -> fmt::Result {
    writeln!(f, "<text class='{class}' x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{}</text>", Escaped(words))
}
