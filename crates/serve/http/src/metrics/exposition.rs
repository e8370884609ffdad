//! The two text formats of `GET /metrics`, and which of them a client gets.

use std::borrow::Cow;

use hyper::header::{ACCEPT, HeaderMap};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposition {
    OpenMetrics,
    /// Prometheus's text format 0.0.4.
    Classic,
}

impl Exposition {
    /// A wildcard counts for the classic format, which every parser reads. A tie goes to OpenMetrics.
    pub fn accepted(headers: &HeaderMap) -> Self {
        let ranges = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
        let ranges: Vec<_> = ranges.flat_map(|list| list.split(',')).collect();
        let quality = |media_type: &str| {
            let qualities = ranges.iter().filter_map(|range| {
                let mut parts = range.split(';').map(str::trim);
                let is_named = parts.next()?.eq_ignore_ascii_case(media_type);
                is_named.then(|| parts.find_map(|part| part.strip_prefix("q=")?.parse().ok()).unwrap_or(1.0))
            });
            qualities.reduce(f32::max)
        };
        let classic = ["text/plain", "text/*", "*/*"].into_iter().find_map(quality);
        if classic > quality("application/openmetrics-text") { Self::Classic } else { Self::OpenMetrics }
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
            Self::Classic => "text/plain; version=0.0.4; charset=utf-8",
        }
    }

    /// The lines of an OpenMetrics page in this format. The classic one has the same samples, but it names a
    /// counter's family with `_total`, and has no units and no end mark.
    pub fn lines(self, page: &str) -> impl Iterator<Item = Cow<'_, str>> {
        let lines = page.split_inclusive('\n');
        let following = lines.clone().skip(1).chain([""]);
        lines.zip(following).filter_map(move |(line, next)| {
            let is_counter = |line: &str| line.starts_with("# TYPE ") && line.ends_with(" counter\n");
            let mut words = line.splitn(4, ' ');
            match (self, [(); 4].map(|()| words.next().unwrap_or_default())) {
                (Self::Classic, ["#", "EOF\n" | "UNIT", ..]) => None,
                (Self::Classic, ["#", kind, name, rest]) if is_counter(if kind == "HELP" { next } else { line }) => {
                    Some(format!("# {kind} {name}_total {rest}").into())
                }
                _ => Some(line.into()),
            }
        })
    }
}
