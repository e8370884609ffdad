//! A summary, for the terminal.

use std::fmt::{self, Display, Formatter};

use crate::acceptance::Acceptance;
use crate::load::Load;
use crate::summary::{Failed, Spread, Summary};

/// Messages that carry a request's id are all different.
const FAILURES_SHOWN: usize = 5;

impl Display for Load {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self { model, requests, clients, input_tokens, output_tokens, seed, .. } = self;
        write!(f, "{}: {requests} requests, ", model.escape_debug())?;
        match self.request_rate {
            Some(rate) if clients >= requests => write!(f, "{rate} a second, "),
            Some(rate) => write!(f, "{rate} a second and at most {clients} at a time, "),
            None => write!(f, "{} at a time, ", clients.min(requests)),
        }?;
        write!(f, "{input_tokens} tokens in and {output_tokens} out (--seed {seed})")
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "{} completed and {} failed in {:.2} s", self.completed, self.failed, self.duration_seconds)?;
        for Failed { requests, why } in self.failures.iter().take(FAILURES_SHOWN) {
            writeln!(f, "  {requests} × {why}")?;
        }
        if self.failures.len() > FAILURES_SHOWN {
            writeln!(f, "  and {} more reasons, which --json lists", self.failures.len() - FAILURES_SHOWN)?;
        }
        if self.completed == 0 {
            return Ok(());
        }
        writeln!(f, "\n{:<24}{:>12}{:>12}", "Throughput", "total", "per second")?;
        let counts = [
            ("requests", Some((self.completed, self.requests_per_second))),
            ("input tokens", self.input_tokens.zip(self.input_tokens_per_second)),
            ("output tokens", Some((self.output_tokens, self.output_tokens_per_second))),
        ];
        for (name, count) in counts {
            count.map_or(Ok(()), |(total, rate)| writeln!(f, "  {name:<22}{total:>12}{rate:>12.2}"))?;
        }
        writeln!(f, "\n{:<24}{:>12}{:>12}{:>10}", "Latency, ms", "median", "p99", "samples")?;
        let spreads = [
            ("to the first token", self.first_token_ms),
            ("per output token", self.per_output_token_ms),
            ("between chunks", self.between_chunks_ms),
            ("whole request", self.request_ms),
        ];
        for (name, spread) in spreads {
            if let Some(Spread { median, p99, samples }) = spread {
                writeln!(f, "  {name:<22}{median:>12.2}{p99:>12.2}{samples:>10}")?;
            }
        }
        if let Some(Acceptance { drafts, draft_tokens, accepted_share, tokens_per_step, .. }) = self.speculation {
            writeln!(f, "\nSpeculation")?;
            writeln!(f, "  {:<22}{:>11.1}% of {draft_tokens}", "draft tokens accepted", 100.0 * accepted_share)?;
            writeln!(f, "  {:<22}{tokens_per_step:>12.2} in {drafts} steps with a draft", "tokens per step")?;
        }
        self.caveats.iter().try_for_each(|caveat| writeln!(f, "\n{caveat}"))
    }
}
