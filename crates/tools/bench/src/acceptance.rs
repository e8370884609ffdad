//! How a server's drafts fared, from the counters of speculative decoding that vLLM puts on `/metrics`.

use serde::Serialize;

/// Since the server started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DraftCounters {
    drafts: u64,
    draft_tokens: u64,
    accepted_tokens: u64,
}

/// Of all the server's drafts during a run, whoever sent their requests.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Acceptance {
    pub drafts: u64,
    pub draft_tokens: u64,
    pub accepted_tokens: u64,
    /// Of the draft tokens, from 0 to 1.
    pub accepted_share: f64,
    /// The mean of a sequence's steps that had a draft: the accepted tokens, and the one that any step gives.
    pub tokens_per_step: f64,
}

impl DraftCounters {
    /// From a page in Prometheus's text format, if it has them.
    pub fn read(page: &str) -> Option<Self> {
        Some(Self {
            drafts: total(page, "vllm:spec_decode_num_drafts_total")?,
            draft_tokens: total(page, "vllm:spec_decode_num_draft_tokens_total")?,
            accepted_tokens: total(page, "vllm:spec_decode_num_accepted_tokens_total")?,
        })
    }

    /// `None` if there has been no draft since, or the counters have started again.
    pub fn since(self, before: Self) -> Option<Acceptance> {
        let drafts = self.drafts.checked_sub(before.drafts)?;
        let draft_tokens = self.draft_tokens.checked_sub(before.draft_tokens)?;
        let accepted_tokens = self.accepted_tokens.checked_sub(before.accepted_tokens)?;
        (drafts > 0 && draft_tokens > 0 && accepted_tokens <= draft_tokens).then(|| Acceptance {
            drafts,
            draft_tokens,
            accepted_tokens,
            accepted_share: accepted_tokens as f64 / draft_tokens as f64,
            tokens_per_step: 1.0 + accepted_tokens as f64 / drafts as f64,
        })
    }
}

/// Over a counter's series, of which vLLM has one for each engine.
fn total(page: &str, name: &str) -> Option<u64> {
    let value = |line: &str| {
        let rest = line.strip_prefix(name).filter(|rest| rest.starts_with(['{', ' ']))?;
        // A label may hold blanks and braces, and a time may follow the value.
        rest.rsplit('}').next()?.split_whitespace().next()?.parse::<f64>().ok()
    };
    page.lines().filter_map(value).map(|value| value as u64).reduce(u64::saturating_add)
}
