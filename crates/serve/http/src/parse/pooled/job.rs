//! A checked request to a model that pools, while its inputs are tokenised.

use std::time::{Duration, Instant};

use plimsoll_recipe::ScoreActivation;
use plimsoll_request::{PoolInput, PoolRequest};

use super::cutter::{Cutter, QueryTokens, Tokenised, Truncation};
use super::fields::EmbedDtype;
use super::judging::PairPrompt;
use super::list::InputList;
use crate::budget::POOLED_INPUT_BYTES;
use crate::parse::sampling::check_ids;
use crate::text::TokenFrame;
use crate::{ApiError, Limits, Text};

/// The structures and small allocations that come with a job.
const JOB_BYTES: usize = 2048;

pub struct PoolWork {
    pub request: PoolRequest,
    pub shape: PoolShape,
    /// For a reply that repeats them.
    pub documents: Vec<Box<str>>,
    pending: Option<PendingInputs>,
}

/// What the reply makes of the rows.
#[derive(Clone, Copy)]
pub enum PoolShape {
    Vectors { dimensions: usize, normalised: bool, packing: Option<VectorPacking> },
    Classes(ScoreActivation),
    Scores(PairScoring, Option<Ranking>),
}

/// A vector's bytes, for base64.
#[derive(Clone, Copy)]
pub struct VectorPacking {
    pub(super) dtype: EmbedDtype,
    pub(super) is_big_endian: bool,
}

#[derive(Clone, Copy)]
pub enum PairScoring {
    /// Each row is a pair's: a logit, or one for and one against.
    Logit(ScoreActivation),
    /// The rows of this many queries come before the documents'.
    Cosine { queries: usize, dimensions: usize },
}

#[derive(Clone, Copy)]
pub struct Ranking {
    pub top: usize,
    pub with_documents: bool,
}

pub struct PendingInputs {
    pub sources: InputSources,
    pub truncation: Truncation,
}

pub enum InputSources {
    /// Each item of each list is an input. Of each list's inputs, `skipped` tokens are left out of the pool.
    Apart {
        lists: Vec<InputList>,
        frame: TokenFrame,
        skipped: Vec<usize>,
    },
    /// Each document is one with its query, or with the only query.
    Paired {
        lists: [InputList; 2],
        frame: TokenFrame,
        query: Option<QueryTokens>,
    },
    Prompted {
        lists: [InputList; 2],
        prompt: PairPrompt,
    },
}

impl VectorPacking {
    pub fn push(self, value: f32, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        match self.dtype {
            EmbedDtype::Float32 => bytes.extend(value.to_le_bytes()),
            EmbedDtype::Float16 => bytes.extend(half::f16::from_f32(value).to_le_bytes()),
            EmbedDtype::Bfloat16 => bytes.extend(half::bf16::from_f32(value).to_le_bytes()),
        }
        if self.is_big_endian {
            bytes[start..].reverse();
        }
    }
}

impl PoolWork {
    pub(super) fn new(shape: PoolShape, pending: Option<PendingInputs>) -> Self {
        Self { request: PoolRequest::default(), shape, documents: Vec::new(), pending }
    }

    pub fn is_tokenised(&self) -> bool {
        self.pending.is_none()
    }

    /// The most that it takes from now until its reply has been sent, here and in the engine.
    pub fn reserved_bytes(&self, limits: &Limits) -> usize {
        let row = POOLED_INPUT_BYTES + size_of::<f32>() * limits.pooled_width.unwrap_or(0);
        let Some(pending) = &self.pending else {
            let documents: usize = self.documents.iter().map(|document| document.len()).sum();
            return JOB_BYTES + self.request.engine_bytes() + row * self.request.inputs.len() + documents;
        };
        let sources = &pending.sources;
        let documents = if self.keeps_documents() { sources.lists()[1].json_bytes() } else { 0 };
        let prompts = match sources {
            InputSources::Prompted { prompt, .. } => prompt.heap_bytes(),
            _ => sources.lists().iter().map(|list| list.prompt.len()).sum(),
        };
        // A query's tokens are kept too.
        let tokens = size_of::<u32>() * (pending.tokens_max(limits) + pending.truncation.tokens_max);
        2 * JOB_BYTES + tokens + (row + size_of::<PoolInput>()) * sources.count() + documents + prompts
    }

    /// Goes on for about `time`, and by at least one input. After an error, it can go on from the same input.
    pub fn tokenise(&mut self, body: &[u8], text: &Text, limits: &Limits, time: Duration) -> Result<(), ApiError> {
        let (start, keeps_documents) = (Instant::now(), self.keeps_documents());
        let Some(pending) = &mut self.pending else { return Ok(()) };
        let (count, tokens_max, request) = (pending.sources.count(), pending.tokens_max(limits), &mut self.request);
        let cutter = Cutter { text, limits, truncation: pending.truncation };
        // Growing by doubling would pass the lease.
        request.tokens.reserve_exact(tokens_max - request.tokens.len());
        request.inputs.reserve_exact(count - request.inputs.len());
        while request.inputs.len() < count {
            let input = pending.sources.tokenise(&cutter, request.inputs.len(), body)?;
            if request.tokens.len() + input.ids.len() > tokens_max {
                return Err(ApiError::bad_request(format_args!(
                    "the inputs have over {tokens_max} tokens in all (--max-body-bytes / 4); send them in parts"
                )));
            }
            push(request, &input);
            if request.inputs.len() < count && start.elapsed() > time {
                return Ok(());
            }
        }
        request.tokens.shrink_to_fit();
        if keeps_documents {
            let list = &pending.sources.lists()[1];
            self.documents.reserve_exact(list.len());
            for index in 0..list.len() {
                self.documents.push(list.text(index, body)?.into());
            }
        }
        self.pending = None;
        Ok(())
    }

    fn keeps_documents(&self) -> bool {
        matches!(self.shape, PoolShape::Scores(_, Some(Ranking { with_documents: true, .. })))
    }
}

pub fn push(request: &mut PoolRequest, input: &Tokenised) {
    let start = request.tokens.len() as u32;
    request.tokens.extend(&input.ids);
    request.inputs.push(PoolInput {
        tokens: start..request.tokens.len() as u32,
        second_tokens: input.second_tokens as u32,
        skipped_tokens: input.skipped_tokens as u32,
    });
}

/// A tokenizer may know tokens that the model lacks, and a text may have nothing that the tokenizer keeps.
pub fn check(input: &Tokenised, limits: &Limits, label: &str) -> Result<(), ApiError> {
    if input.ids.len() <= input.skipped_tokens {
        return Err(ApiError::field(label, "has no token to pool; send more text"));
    }
    check_ids(label, &input.ids, limits.vocab)
}

impl PendingInputs {
    fn tokens_max(&self, limits: &Limits) -> usize {
        limits.pooled_tokens().min(self.sources.count() * self.truncation.tokens_max)
    }
}

impl InputSources {
    fn lists(&self) -> &[InputList] {
        match self {
            Self::Apart { lists, .. } => lists,
            Self::Paired { lists, .. } | Self::Prompted { lists, .. } => lists,
        }
    }

    fn count(&self) -> usize {
        match self {
            Self::Apart { lists, .. } => lists.iter().map(InputList::len).sum(),
            Self::Paired { lists, .. } | Self::Prompted { lists, .. } => lists[1].len(),
        }
    }

    fn tokenise(&mut self, cutter: &Cutter, index: usize, body: &[u8]) -> Result<Tokenised, ApiError> {
        let (list, index, input) = match self {
            Self::Apart { lists, frame, skipped } => {
                let (which, index) = index.checked_sub(lists[0].len()).map_or((0, index), |rest| (1, rest));
                let list = &lists[which];
                let input = match list.ids(index, body).filter(|_| lists.len() == 1) {
                    Some(ids) => cutter.ids(list, index, &ids?)?,
                    None => {
                        let mut written = list.text(index, body)?;
                        written.insert_str(0, &list.prompt);
                        let input = cutter.single(frame, (&written, None), list.tokens_max, || list.label(index))?;
                        Tokenised { skipped_tokens: skipped[which], ..input }
                    }
                };
                (list, index, input)
            }
            Self::Paired { lists: [queries, documents], frame, query } => {
                let query = match query {
                    Some(only) if queries.len() == 1 => only,
                    _ => query.insert(cutter.query(queries, index, &queries.text(index, body)?)?),
                };
                (&*documents, index, cutter.pair(frame, query, (documents, index), &documents.text(index, body)?)?)
            }
            Self::Prompted { lists: [queries, documents], prompt } => {
                let pair = [(&*queries, index % queries.len()), (&*documents, index)];
                (&*documents, index, prompt.tokenise(cutter, pair, body)?)
            }
        };
        check(&input, cutter.limits, &list.label(index)).map(|()| input)
    }
}
