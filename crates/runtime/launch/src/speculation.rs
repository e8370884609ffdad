//! What drafts tokens for a model, and what the user is told of it.

use std::fmt::Display;

use plimsoll_engine::DraftOptions;
use plimsoll_families::{CheckpointHints, DrafterFormat, Error, Findings, Model};
use plimsoll_graph::Graph;
use plimsoll_hub::Source;
use plimsoll_request::limits::DRAFT_TOKENS;
use plimsoll_weights::Tensors;
use serde_json::Value;

use crate::failure::Failure;

/// The longest drafts, unless the operator says. Each token of a drafter's costs a pass, and an n-gram's costs nothing.
pub(crate) const NGRAM_TOKENS: usize = 8;
const DRAFT_MODEL_TOKENS: usize = 5;
const DRAFTING_LAYER_TOKENS: usize = 3;

#[derive(Default)]
pub struct Speculation {
    pub source: DraftSource,
    /// The longest draft that the operator asked for.
    pub tokens: Option<usize>,
    pub options: DraftOptions,
}

#[derive(Default)]
pub enum DraftSource {
    /// The operator has not said. The CPU then drafts n-grams if its plan has room for that, and cards do not draft.
    #[default]
    Default,
    Off,
    Ngrams,
    /// The drafting layers of the model's own checkpoint.
    OwnLayers,
    Checkpoint(Box<DraftCheckpoint>),
}

pub struct DraftCheckpoint {
    pub name: String,
    pub source: Source,
    pub config: Value,
    pub kind: DrafterFormat,
    /// Once its weights have been inspected.
    pub findings: Option<Findings>,
}

impl Speculation {
    /// Plain decoding, with a warning. No answer depends on drafts, so those that cannot be had stop no server.
    pub fn lacking(cause: impl Display) -> Self {
        tracing::warn!("decoding without speculation, since {cause}");
        Self { source: DraftSource::Off, ..Self::default() }
    }

    /// For a model that pools.
    pub(crate) fn idle() -> Self {
        tracing::warn!("--speculative-config is ignored, since this model generates no tokens");
        Self { source: DraftSource::Off, ..Self::default() }
    }

    /// Plain decoding, for a drafter with a fault.
    pub fn without(drafter: &str, fault: impl Into<Failure>) -> Self {
        Self::lacking(format!("the drafter {drafter:?} cannot be used: {}", fault.into().message()))
    }

    /// What takes the place of this one, once its drafter has shown a fault.
    pub(crate) fn failed(&self, fault: impl Into<Failure>) -> Self {
        match self.checkpoint() {
            Some(drafter) => Self::without(&drafter.name, fault),
            None => Self::lacking(format!("the MTP layers cannot be used: {}", fault.into().message())),
        }
    }

    pub fn checkpoint(&self) -> Option<&DraftCheckpoint> {
        if let DraftSource::Checkpoint(checkpoint) = &self.source { Some(checkpoint) } else { None }
    }

    /// On any device.
    pub(crate) fn draft_tokens(&self) -> usize {
        let usual = match &self.source {
            DraftSource::Default | DraftSource::Off => return 0,
            DraftSource::Ngrams => NGRAM_TOKENS,
            DraftSource::Checkpoint(checkpoint) if checkpoint.kind == DrafterFormat::Model => DRAFT_MODEL_TOKENS,
            DraftSource::OwnLayers | DraftSource::Checkpoint(_) => DRAFTING_LAYER_TOKENS,
        };
        self.tokens.unwrap_or(usual).min(DRAFT_TOKENS)
    }

    /// For a plan whose drafts have this many tokens.
    pub(crate) fn note(&self, model: &Model, tokens: usize) -> Option<String> {
        let drafter = match &self.source {
            _ if tokens == 0 => return None,
            DraftSource::Checkpoint(checkpoint) => {
                let kind = match checkpoint.kind {
                    DrafterFormat::Model => "model",
                    DrafterFormat::Eagle3 => "EAGLE-3 head",
                    DrafterFormat::Assistant => "assistant",
                };
                format!("The {kind} {} drafts", checkpoint.name.escape_debug())
            }
            _ => match model.drafting_layers() {
                None => "N-grams of the context draft".into(),
                Some(1) => "The checkpoint's MTP layer drafts".into(),
                Some(layers) => format!("The first of the checkpoint's {layers} MTP layers drafts at every depth,"),
            },
        };
        let plural = if tokens == 1 { "" } else { "s" };
        let capped =
            if self.tokens.is_some_and(|asked| asked > tokens) { ", the most that Plimsoll verifies" } else { "" };
        Some(format!("{drafter} up to {tokens} token{plural} a step{capped}."))
    }

    /// All that the ranks of a job must agree on, but for the drafter's config. Its path may differ between hosts.
    pub(crate) fn identity(&self) -> String {
        let source = match &self.source {
            DraftSource::Default => return "not set".into(),
            DraftSource::Off => return "off".into(),
            DraftSource::Ngrams => "n-grams".into(),
            DraftSource::OwnLayers => "MTP".into(),
            DraftSource::Checkpoint(checkpoint) => format!("{:?}", checkpoint.kind),
        };
        format!("{source}, {} tokens, {:?}", self.draft_tokens(), self.options)
    }
}

impl DraftCheckpoint {
    /// As [`Model::add_drafter`]. It is built for its own context, since it may draft badly past that but not differ
    /// from the plan.
    pub(crate) fn add_to(&self, model: &mut Model, has: &dyn Fn(&str) -> bool) -> Result<Model, Error> {
        let hints = CheckpointHints { has, findings: self.findings.unwrap_or_default(), ..CheckpointHints::default() };
        model.add_drafter(self.kind, &self.config, hints)
    }

    /// Adds it to the model, and gives its tensors and its map of tokens. It may have tensors that nothing reads, since no
    /// answer depends on it.
    pub(crate) fn open(&self, model: &mut Model, planned: &Graph) -> Result<(Tensors, Option<Vec<u32>>), Failure> {
        let weights = self.source.weights()?;
        let own =
            self.add_to(model, &|name| plimsoll_weights::has(&weights, name))?.keeping_types(planned.drafter_weights());
        let token_map = own.token_offsets.map(|offsets| plimsoll_weights::token_map(&weights, offsets, planned.vocab));
        Ok((Tensors::open(weights, &own)?, token_map.transpose()?))
    }

    /// The one fault of a drafter that stops a start.
    pub fn refusal(&self, other_vocabulary: impl Display) -> Failure {
        let (name, cure) = (&self.name, "use a drafter that has the model's tokenizer");
        Failure::BadInput(format!("the drafter {name:?} of --speculative-config has {other_vocabulary}; {cure}"))
    }
}
