//! A sweep as one page, which needs no other file and runs no script.

use std::fmt::{self, Display, Formatter};

use crate::summary::Spread;
use crate::sweep::{Axis, Curve, Sweep, THROUGHPUT, short};

/// The edges of a chart's plot, in its view box.
const LEFT: f64 = 52.0;
const RIGHT: f64 = 352.0;
const TOP: f64 = 22.0;
const BOTTOM: f64 = 240.0;

pub struct SweepPage<'a>(pub &'a Sweep);

impl SweepPage<'_> {
    /// The first words of every page, by which a later run knows that it may replace the file.
    pub const START: &'static str = "<!doctype html><html lang=en><meta name=generator content='plimsoll bench'>";
}

impl Display for SweepPage<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let sweep = self.0;
        writeln!(f, "{}<meta charset=utf-8><meta name=viewport content='width=device-width'>", Self::START)?;
        writeln!(f, "<title>Latency against throughput</title><style>{}</style>", include_str!("page.css"))?;
        if let Some(load) = sweep.runs.first().map(|run| &run.load) {
            writeln!(f, "<h1>{}: latency against throughput</h1>", escaped(&load.model))?;
            write!(f, "<p>{} tokens in and {} out, ", load.input_tokens, load.output_tokens)?;
            if let Some(limit) = sweep.shared_limit() {
                write!(f, "{limit}, ")?;
            }
            writeln!(f, "at temperature {}, from seed {}.", load.sampling.temperature, load.seed)?;
        }
        writeln!(
            f,
            "Each point is one run, marked with its {}. Lower and further right is better.",
            sweep.level_name()
        )?;
        writeln!(f, "<p><b class=median>━ median</b> &ensp; <b class=p99>┅ p99</b></p><main>")?;
        for curve in sweep.curves() {
            chart(f, &curve, sweep.level_name())?;
        }
        writeln!(f, "</main><div class=table><table>")?;
        for (index, row) in sweep.table().iter().enumerate() {
            let tag = if index == 0 { "<th>" } else { "<td>" };
            writeln!(f, "<tr>{tag}{}", row.join(tag))?;
        }
        writeln!(f, "</table></div><p>{}</p>", sweep.legend())?;
        for remark in sweep.remarks() {
            writeln!(f, "<p>{}</p>", escaped(&remark))?;
        }
        writeln!(f, "</html>")
    }
}

fn chart(f: &mut Formatter, Curve { title, points }: &Curve, level_name: &str) -> fmt::Result {
    let across = Axis::over(points.iter().map(|point| point.tokens_per_second));
    let up = Axis::over(points.iter().map(|point| point.ms.p99));
    let (x, y) = (|place| LEFT + place * (RIGHT - LEFT), |place| BOTTOM + place * (TOP - BOTTOM));
    writeln!(f, "<section><h2>{title}, ms</h2><svg viewBox='0 0 380 280' role=img aria-label='{title}'>")?;
    for (place, label) in up.ticks() {
        let y = y(place);
        write!(f, "<line x1='{LEFT}' x2='{RIGHT}' y1='{y:.1}' y2='{y:.1}'/>")?;
        writeln!(f, "<text x='{LEFT}' y='{y:.1}' dx='-6' dy='4' text-anchor=end>{label}</text>")?;
    }
    for (place, label) in across.ticks() {
        writeln!(f, "<text x='{:.1}' y='{BOTTOM}' dy='17' text-anchor=middle>{label}</text>", x(place))?;
    }
    writeln!(f, "<text x='{}' y='{BOTTOM}' dy='35' text-anchor=middle>{THROUGHPUT}</text>", x(0.5))?;
    let p99: fn(Spread) -> f64 = |ms| ms.p99;
    for (name, ms) in [("p99", p99), ("median", |ms| ms.median)] {
        let places = points.iter().map(|it| (x(across.place(it.tokens_per_second)), y(up.place(ms(it.ms)))));
        let line: Vec<_> = places.clone().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        writeln!(f, "<g class={name}><polyline points='{}'/>", line.join(" "))?;
        for (point, (x, y)) in points.iter().zip(places) {
            let (level, ms, rate) = (&point.level, short(ms(point.ms)), short(point.tokens_per_second));
            write!(f, "<circle cx='{x:.1}' cy='{y:.1}' r='3.5'>")?;
            writeln!(f, "<title>{level_name} {level}: {name} {ms} ms at {rate} tokens/s</title></circle>")?;
            if name == "median" {
                writeln!(f, "<text class=level x='{x:.1}' y='{y:.1}' dx='6' dy='-4'>{level}</text>")?;
            }
        }
        writeln!(f, "</g>")?;
    }
    writeln!(f, "</svg></section>")
}

/// For text between tags. A model's name and an error come from the server.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
