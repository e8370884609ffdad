//! What the encoders share, and the layers of BERT, which most of them are a variation of.

use plimsoll_graph::{Activation, AddRow, Attention, Form, Graph, Op, Part, PoolMode, ProgramKind, RowIndex, Span};
use plimsoll_graph::{Split, TensorId, Weight, WeightId};
use plimsoll_recipe::HeadLayer;

use crate::blocks::{Builder, Mlp, Projections};
use crate::config::ModelConfig;
use crate::decoder::{read_activation, read_attention};
use crate::pooled::{ClassifierHead, PooledBody};
use crate::stack::{ContextLimits, Defaults, Stack};
use crate::{Error, Model};

/// Heads for other tasks, and buffers that old checkpoints store.
const NEEDLESS: [&str; 9] = [
    "pooler.",
    "cls.",
    "head.",
    "decoder.",
    "classifier.",
    "qa_outputs.",
    "position_ids",
    "token_type_ids",
    "rotary_emb.",
];

/// Layers with a norm after each residual sum.
pub(crate) struct Encoder {
    pub stack: Stack,
    pub names: EncoderNames,
    pub attention: Attention,
    pub mlp: Mlp,
    pub is_gated: bool,
    pub context: usize,
    /// With learned positions: the row of the first.
    pub first_position: Option<usize>,
    pub segments: Option<usize>,
    /// The table of biases by distance, which all the layers share.
    pub buckets: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub(crate) struct EncoderNames {
    /// Before all of these, in a checkpoint that has a head.
    pub prefix: &'static str,
    pub embedding_norm: &'static str,
    pub layers: &'static str,
    /// Inside a layer.
    pub attention: &'static str,
    pub projections: Projections,
    pub norms: [&'static str; 2],
    /// Those of the classifier, on either side of its tanh.
    pub classifier: [&'static str; 2],
}

impl Encoder {
    pub fn build(self) -> PooledBody {
        let Self { stack, names, .. } = &self;
        let (mut b, mut x) = begin(stack, "embeddings.word_embeddings.weight");
        let angles = stack.angles(&mut b, 0);
        let tables = [
            self.segments.map(|rows| ("token_type", RowIndex::Segment, 0, rows)),
            self.first_position.map(|first| ("position", RowIndex::Position, first, self.context)),
        ];
        for (kind, by, first_row, rows) in tables.into_iter().flatten() {
            let (name, shape) = (format!("embeddings.{kind}_embeddings"), vec![first_row + rows, stack.hidden]);
            let part = Part { first_row, ..Part::new(format!("{name}.weight"), shape, Span::replicated(rows)) };
            let table = b.graph.weight(Weight::new(Form::Table, vec![part], Span::replicated(stack.hidden)));
            x = b.graph.push(name, Op::AddRow(AddRow { table, by }), &[x]);
        }
        x = b.layer_norm(names.embedding_norm, x, true);
        let attention =
            Attention { buckets: self.buckets.map(|name| self.bucket_table(&mut b, name)), ..self.attention };
        for index in 0..stack.layers {
            let layer = format!("{}.{index}", names.layers);
            let block = format!("{layer}.{}", names.attention);
            let attended = b.attention(&block, x, angles.first().copied(), attention, names.projections);
            x = b.add(x, attended);
            x = b.layer_norm(&format!("{layer}.{}", names.norms[0]), x, true);
            let mixed = if self.is_gated { b.mlp(&layer, x, self.mlp) } else { b.plain_mlp(&layer, x, self.mlp) };
            x = b.add(x, mixed);
            x = b.layer_norm(&format!("{layer}.{}", names.norms[1]), x, true);
        }
        let [dense, out] = names.classifier;
        let dense = HeadLayer::Dense {
            module: dense.into(),
            width: stack.hidden,
            bias: true,
            activation: Some(Activation::Tanh),
        };
        let classifier = ClassifierHead { mode: PoolMode::First, layers: vec![dense], out, bias: true };
        finish(b, stack, self.context, names.prefix, classifier)
    }

    fn bucket_table(&self, b: &mut Builder, name: &str) -> WeightId {
        let heads = self.attention.heads;
        let (rows, buckets) = (Span::new(heads.queries, Split::Queries(heads)), 2 * Attention::BUCKET_STARTS.len());
        let part = Part { transposed: true, ..Part::new(name.into(), vec![buckets, rows.len], rows) };
        b.graph.weight(Weight::new(Form::Table, vec![part], Span::replicated(buckets)))
    }
}

/// A graph that pools, as far as its tokens' embeddings.
pub(crate) fn begin(stack: &Stack, embedding: &str) -> (Builder, TensorId) {
    let mut b = stack.builder(Graph { pools: true, ..Graph::new(stack.vocab) });
    b.graph.begin(ProgramKind::Body);
    let table = b.token_table(embedding, stack.vocab, stack.vocab);
    let x = stack.embed(&mut b, table);
    (b, x)
}

pub(crate) fn finish(
    b: Builder,
    stack: &Stack,
    context: usize,
    prefix: &'static str,
    classifier: ClassifierHead,
) -> PooledBody {
    let mut model = Model::new(b.graph, stack.clone(), ContextLimits { max: context, short: None }, None);
    model.skipped.extend(NEEDLESS);
    PooledBody { model, prefix, classifier, token_head: None }
}

pub(crate) fn read_both_ways(config: &ModelConfig, hidden: usize, defaults: Defaults) -> Result<Attention, Error> {
    for key in ["is_decoder", "is_causal", "add_cross_attention"] {
        config.require(key, false, "this family is served only as an encoder")?;
    }
    Ok(Attention { both_ways: true, ..read_attention(config, "", hidden, defaults)? })
}

pub(crate) fn read_encoder_activation(config: &ModelConfig, key: &str, default: &str) -> Result<Activation, Error> {
    match config.text(key)?.unwrap_or(default) {
        "gelu" | "gelu_python" => Ok(Activation::Gelu),
        "relu" => Ok(Activation::Relu),
        _ => read_activation(config, key, default)
            .map_err(|_| config.unsupported(key, "the activations that work are gelu, gelu_new, relu and silu")),
    }
}
