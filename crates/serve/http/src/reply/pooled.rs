//! Vectors, classes and scores, from the head's rows.

use std::iter::once;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use plimsoll_recipe::{PooledOutput, ScoreActivation};
use schemars::JsonSchema;
use serde::Serialize;

use super::body::{Out, Pieces, new_id};
use super::deferred::{Deferred, Holes, parts};
use crate::model::ServedModel;
use crate::parse::{PairScoring, PoolShape, Ranking, VectorPacking};
use crate::pooling::PooledRows;
use crate::state::unix_seconds;

/// The values in one fragment. With a multiple of 3, only the last part of base64 is padded.
const PART_VALUES: usize = 192;
/// As in PyTorch, so that a vector of zeros stays one.
const LEAST_LENGTH: f64 = 1e-12;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{T}List")]
pub struct PooledList<T> {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    data: Deferred<Vec<T>>,
    usage: PooledUsage,
}

#[derive(Serialize, JsonSchema)]
struct PooledUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct EmbeddingEntry {
    index: usize,
    object: &'static str,
    embedding: EncodedVector,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum EncodedVector {
    Floats(Deferred<Vec<f32>>),
    Base64(Deferred<String>),
}

#[derive(Serialize, JsonSchema)]
pub struct ClassEntry {
    index: usize,
    label: Option<String>,
    probs: Deferred<Vec<f32>>,
    num_classes: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct ScoreEntry {
    index: usize,
    object: &'static str,
    score: f32,
}

#[derive(Serialize, JsonSchema)]
pub struct RerankReply {
    id: String,
    model: String,
    usage: PooledUsage,
    results: Deferred<Vec<RerankEntry>>,
}

#[derive(Serialize, JsonSchema)]
struct RerankEntry {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<RankedDocument>,
    relevance_score: f32,
}

#[derive(Serialize, JsonSchema)]
struct RankedDocument {
    text: Deferred<String>,
}

pub fn pooled(model: Arc<ServedModel>, pooled: PooledRows) -> Pieces {
    Pieces::new(|out| async move {
        let (rows, writer) = (pooled.rows().enumerate(), PooledWriter { out, model: &model, pooled: &pooled });
        match pooled.shape {
            PoolShape::Vectors { dimensions, normalised, packing } => {
                writer
                    .list("embd-", rows, move |(index, row), holes| {
                        let embedding = vector(&row[..dimensions], normalised, packing, holes);
                        EmbeddingEntry { index, object: "embedding", embedding }
                    })
                    .await;
            }
            PoolShape::Classes(activation) => {
                let labels = match model.text.recipe.as_ref().map(|recipe| &recipe.output) {
                    Some(PooledOutput::Classes { labels, .. }) => &labels[..],
                    _ => &[],
                };
                writer
                    .list("classify-", rows, move |(index, row), holes| {
                        let best = (0..row.len()).rev().max_by(|&one, &other| row[one].total_cmp(&row[other]));
                        let label = best.and_then(|best| labels.get(best)).cloned();
                        let probs = floats(row, activator(activation, row), holes);
                        ClassEntry { index, label, probs, num_classes: row.len() }
                    })
                    .await;
            }
            PoolShape::Scores(scoring, None) => {
                let entry = |(index, score), _: &Holes| ScoreEntry { index, object: "score", score };
                writer.list("score-", scores(&pooled, scoring).await.into_iter(), entry).await;
            }
            PoolShape::Scores(scoring, Some(ranking)) => writer.ranked(scores(&pooled, scoring).await, ranking).await,
        }
    })
}

struct PooledWriter<'a> {
    out: Out,
    model: &'a ServedModel,
    pooled: &'a PooledRows,
}

impl<'a> PooledWriter<'a> {
    async fn list<S, T: Serialize>(
        &self,
        prefix: &str,
        sources: impl Iterator<Item = S> + 'a,
        entry: impl Fn(S, &Holes<'a>) -> T + 'a,
    ) {
        let build = |holes: &Holes<'a>| PooledList {
            id: new_id(prefix),
            object: "list",
            created: unix_seconds(),
            model: self.model.name().to_owned(),
            data: holes.nested(sources, move |source, holes| Some(entry(source, holes))),
            usage: self.usage(),
        };
        self.out.json(build).await;
    }

    /// Of documents with the same score, the earlier comes first.
    async fn ranked(&self, mut scores: Vec<(usize, f32)>, ranking: Ranking) {
        scores.sort_by(|one, other| other.1.total_cmp(&one.1));
        let documents = &self.pooled.documents;
        let entry = move |(index, relevance_score): (usize, f32), holes: &Holes<'a>| {
            let document = documents.get(index).map(|text| RankedDocument { text: holes.text(parts(text)) });
            Some(RerankEntry { index, document, relevance_score })
        };
        let build = |holes: &Holes<'a>| RerankReply {
            id: new_id("rerank-"),
            model: self.model.name().to_owned(),
            usage: self.usage(),
            results: holes.nested(scores.into_iter().take(ranking.top), entry),
        };
        self.out.json(build).await;
    }

    fn usage(&self) -> PooledUsage {
        PooledUsage { prompt_tokens: self.pooled.prompt_tokens, total_tokens: self.pooled.prompt_tokens }
    }
}

fn vector<'a>(row: &'a [f32], normalised: bool, packing: Option<VectorPacking>, holes: &Holes<'a>) -> EncodedVector {
    let scale = if normalised { 1.0 / length(row) } else { 1.0 };
    let scaled = move |value| (f64::from(value) * scale) as f32;
    let Some(packing) = packing else { return EncodedVector::Floats(floats(row, scaled, holes)) };
    let encoded = row.chunks(PART_VALUES).map(move |part| {
        let mut bytes = Vec::with_capacity(size_of_val(part));
        for &value in part {
            packing.push(scaled(value), &mut bytes);
        }
        STANDARD.encode(bytes)
    });
    EncodedVector::Base64(holes.json(once("\"".to_owned()).chain(encoded).chain(once("\"".to_owned()))))
}

/// Each has the fewest digits that read back as the same `f32`.
fn floats<'a>(row: &'a [f32], change: impl Fn(f32) -> f32 + 'a, holes: &Holes<'a>) -> Deferred<Vec<f32>> {
    let written = row.chunks(PART_VALUES).enumerate().map(move |(index, part)| {
        let values = Vec::from_iter(part.iter().map(|&value| change(value)));
        let mut json = serde_json::to_string(&values).expect("numbers can be written");
        json.pop();
        if index > 0 {
            json.replace_range(..1, ",");
        }
        json
    });
    holes.json(written.chain(once("]".to_owned())))
}

/// What becomes of each logit of `row`.
fn activator(activation: ScoreActivation, row: &[f32]) -> impl Fn(f32) -> f32 + use<> {
    let largest = f64::from(row.iter().copied().fold(f32::MIN, f32::max));
    let weight = move |logit: f32| (f64::from(logit) - largest).exp();
    let total: f64 = row.iter().copied().map(weight).sum();
    move |logit| match activation {
        ScoreActivation::Identity => logit,
        ScoreActivation::Sigmoid => (1.0 / (1.0 + f64::from(-logit).exp())) as f32,
        ScoreActivation::Softmax => (weight(logit) / total) as f32,
    }
}

/// Each pair's index and score.
async fn scores(pooled: &PooledRows, scoring: PairScoring) -> Vec<(usize, f32)> {
    let queries = if let PairScoring::Cosine { queries, .. } = scoring { queries } else { 0 };
    let mut scores = Vec::with_capacity(pooled.rows().len() - queries);
    for (index, row) in pooled.rows().skip(queries).enumerate() {
        let score = match scoring {
            PairScoring::Logit(activation) => {
                let logit = row[0] - row.get(1).unwrap_or(&0.0);
                activator(activation, &[logit])(logit)
            }
            PairScoring::Cosine { dimensions, .. } => {
                let query = pooled.rows().nth(index % queries).expect("the queries come first");
                let [query, document] = [&query[..dimensions], &row[..dimensions]];
                (dot(query, document) / (length(query) * length(document))) as f32
            }
        };
        scores.push((index, score));
        // All connections share this thread.
        tokio::task::coop::consume_budget().await;
    }
    scores
}

fn length(row: &[f32]) -> f64 {
    dot(row, row).sqrt().max(LEAST_LENGTH)
}

fn dot(one: &[f32], other: &[f32]) -> f64 {
    one.iter().zip(other).map(|(&one, &other)| f64::from(one) * f64::from(other)).sum()
}
