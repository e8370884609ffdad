//! The blocks that families share. Each names its weights as checkpoints do, and says how they divide among ranks.

use plimsoll_graph::{
    Activation, Attention, Conv, EXPERT, Elementwise, Experts, Factor, Form, Graph, GroupNorm, LayerNorm, Linear, Norm,
    Op, Part, Route, Span, Split, TensorId, Weight, WeightId,
};

/// A graph under construction, with what all of its blocks share.
pub(crate) struct Builder {
    pub graph: Graph,
    hidden: usize,
    eps: f32,
    /// Added to every norm's weights.
    norm_offset: f32,
}

/// How a checkpoint stores projections that are computed as one.
#[derive(Clone, Copy)]
pub(crate) enum Stored {
    Apart(&'static [&'static str]),
    /// In one tensor, one after the other.
    Stacked(&'static str),
    /// In one tensor, a row of each in turn.
    Interleaved(&'static str),
    /// In one tensor, each one's rows for the first of this many heads, then for the second, and so on.
    ByHead(&'static str, usize),
}

/// A block's projections from the hidden state and back to it. A bias has its weight's name, with `bias` for `weight`.
#[derive(Clone, Copy)]
pub(crate) struct Projections {
    pub up: Stored,
    pub down: &'static str,
    pub up_bias: bool,
    pub down_bias: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Mlp {
    pub projections: Projections,
    pub width: usize,
    pub activation: Activation,
}

impl Projections {
    pub const ATTENTION: Self =
        Self::new(Stored::Apart(&["q_proj.weight", "k_proj.weight", "v_proj.weight"]), "o_proj.weight");
    pub const MLP: Self = Self::new(Stored::Apart(&["gate_proj.weight", "up_proj.weight"]), "down_proj.weight");

    pub const fn new(up: Stored, down: &'static str) -> Self {
        Self { up, down, up_bias: false, down_bias: false }
    }

    pub const fn biased(self, bias: bool) -> Self {
        Self { up_bias: bias, down_bias: bias, ..self }
    }
}

impl Builder {
    pub fn new(graph: Graph, hidden: usize, eps: f64, norm_offset: f32) -> Self {
        Self { graph, hidden, eps: eps as f32, norm_offset }
    }

    /// As [`Graph::begin_drafter`], for features that are made of blocks.
    pub fn begin_drafter(&mut self, vocab: usize, features: impl FnOnce(&mut Self) -> TensorId) -> TensorId {
        let Self { hidden, eps, norm_offset, .. } = *self;
        self.graph.begin_drafter(vocab, |graph| {
            let mut b = Self { graph: std::mem::replace(graph, Graph::new(vocab)), hidden, eps, norm_offset };
            let features = features(&mut b);
            *graph = b.graph;
            features
        })
    }

    /// The embedding, or an untied head. The checkpoint's tensor may have more rows than there are tokens.
    pub fn token_table(&mut self, tensor: &str, stored_rows: usize, tokens: usize) -> WeightId {
        let part = Part::new(tensor.into(), vec![stored_rows, self.hidden], Span::even(tokens));
        self.graph.weight(Weight::new(Form::Matrix, vec![part], Span::replicated(self.hidden)))
    }

    pub fn norm(&mut self, name: &str, x: TensorId) -> TensorId {
        let norm = self.norm_of(name, self.graph[x].width);
        self.graph.push(name, Op::Norm(norm), &[x])
    }

    pub fn layer_norm(&mut self, name: &str, x: TensorId, bias: bool) -> TensorId {
        self.layer_norm_with(name, x, bias, self.eps)
    }

    pub fn layer_norm_with(&mut self, name: &str, x: TensorId, bias: bool, eps: f32) -> TensorId {
        let shape = [self.graph[x].width];
        let weight = self.table(format!("{name}.weight"), &shape);
        let bias = bias.then(|| self.table(format!("{name}.bias"), &shape));
        self.graph.push(name, Op::LayerNorm(LayerNorm { weight, bias, eps }), &[x])
    }

    /// The norms of each query head and each key head.
    pub fn head_norms(&mut self, block: &str, head_dim: usize) -> [Norm; 2] {
        ["q_norm", "k_norm"].map(|name| self.norm_of(&format!("{block}.{name}"), head_dim))
    }

    pub fn add(&mut self, a: TensorId, b: TensorId) -> TensorId {
        self.graph.push(format!("{}.sum", self.graph[b].name), Elementwise::Add, &[a, b])
    }

    pub fn scale(&mut self, x: TensorId, factor: Factor) -> TensorId {
        if factor == Factor::Constant(1.0) {
            return x;
        }
        self.graph.push(format!("{}.scaled", self.graph[x].name), Elementwise::Scale(factor), &[x])
    }

    /// A small tensor of one or two dimensions, which every rank keeps unrounded.
    pub fn table(&mut self, name: String, shape: &[usize]) -> WeightId {
        let part = Part::new(name, shape.to_vec(), Span::replicated(shape[0]));
        self.graph.weight(Weight::new(Form::Table, vec![part], Span::replicated(shape.get(1).copied().unwrap_or(1))))
    }

    /// Convolves the columns that follow `skipped`, with a tensor of `taps` taps for each stretch of channels.
    pub fn conv(&mut self, x: TensorId, skipped: Span, channels: &[(String, Span)], taps: usize) -> TensorId {
        let parts = channels.iter().map(|(name, rows)| Part::new(name.clone(), vec![rows.len, 1, taps], *rows));
        let taps = self.graph.weight(Weight::new(Form::Taps, parts.collect(), Span::replicated(taps)));
        self.graph.push(
            format!("{}.conv", self.graph[x].name),
            Op::Conv(Conv { skipped, is_added: true, ..Conv::new(taps, None) }),
            &[x],
        )
    }

    pub fn attention(
        &mut self,
        name: &str,
        x: TensorId,
        angles: impl Into<Option<TensorId>>,
        op: Attention,
        stored: Projections,
    ) -> TensorId {
        let qkv = self.column_parallel(name, "qkv", x, &head_spans(op)[..=op.given()], stored);
        let mixed = self.graph.push(name, Op::Attention(op), &Vec::from_iter([qkv].into_iter().chain(angles.into())));
        self.row_parallel(name, mixed, head_spans(op)[0], stored)
    }

    /// The same, where one norm takes all the query heads together, and another all the key heads.
    pub fn attention_normed_across_heads(
        &mut self,
        name: &str,
        x: TensorId,
        angles: TensorId,
        op: Attention,
        stored: Projections,
    ) -> TensorId {
        let spans = head_spans(op);
        let qkv = self.column_parallel(name, "qkv", x, &spans, stored);
        let qkv = self.group_norm(name, qkv, &[("q_norm", spans[0]), ("k_norm", spans[1])], 1);
        let mixed = self.graph.push(name, Op::Attention(op), &[qkv, angles]);
        self.row_parallel(name, mixed, spans[0], stored)
    }

    /// Over the first columns, with one or two of a block's modules that each have this many groups.
    pub fn group_norm(&mut self, block: &str, x: TensorId, modules: &[(&str, Span)], groups: usize) -> TensorId {
        let parts = modules.iter().map(|&(name, rows)| (format!("{block}.{name}.weight"), rows));
        let weight = self.graph.weight(Weight::vector(parts));
        let norm = GroupNorm::new(&self.graph, weight, groups, self.eps);
        self.graph.push(format!("{block}.normed"), Op::GroupNorm(norm), &[x])
    }

    pub fn mlp(&mut self, name: &str, x: TensorId, mlp: Mlp) -> TensorId {
        let width = Span::even(mlp.width);
        let both = self.column_parallel(name, "gate_up", x, &[width; 2], mlp.projections);
        let gated = self.graph.push(format!("{name}.gated"), Op::Gate(mlp.activation), &[both]);
        self.row_parallel(name, gated, width, mlp.projections)
    }

    /// One with no gate.
    pub fn plain_mlp(&mut self, name: &str, x: TensorId, mlp: Mlp) -> TensorId {
        let width = Span::even(mlp.width);
        let up = self.column_parallel(name, "up", x, &[width], mlp.projections);
        let activated = self.graph.push(format!("{name}.activated"), Elementwise::Activate(mlp.activation), &[up]);
        self.row_parallel(name, activated, width, mlp.projections)
    }

    /// `name` is the router's weight, which has a row for each routed and shared expert.
    pub fn route(&mut self, name: &str, x: TensorId, routed: usize, route: Route, bias: Option<WeightId>) -> TensorId {
        let rows = Span::replicated(routed + route.shared);
        let weight =
            self.graph.weight(Weight::matrix([(format!("{name}.weight"), rows)], Span::replicated(self.hidden)));
        let logits = self.graph.push(name, Op::Linear(Linear { precise: true, ..Linear::new(weight, bias) }), &[x]);
        self.graph.push(format!("{name}.picks"), Op::Route(route), &[logits])
    }

    /// `count` experts, named by `picks` of the route. Each rank has a slice of every expert's width.
    pub fn experts(
        &mut self,
        name: &str,
        [x, route]: [TensorId; 2],
        mlp: Mlp,
        count: usize,
        picks: std::ops::Range<usize>,
    ) -> TensorId {
        let op = self.experts_of(name, mlp, count, picks);
        self.graph.push(name, Op::Experts(op), &[x, route])
    }

    /// The operator alone, for a family that adds to it.
    pub fn experts_of(&mut self, name: &str, mlp: Mlp, count: usize, picks: std::ops::Range<usize>) -> Experts {
        let [gate_up, down] = self.expert_weights(name, mlp, count, self.hidden, true);
        Experts::new(gate_up, down, mlp.activation, picks)
    }

    /// Up and down, for experts that take and give rows of `hidden` values.
    pub fn expert_weights(
        &mut self,
        name: &str,
        mlp: Mlp,
        count: usize,
        hidden: usize,
        is_gated: bool,
    ) -> [WeightId; 2] {
        let (width, hidden) = (Span::even(mlp.width), Span::replicated(hidden));
        let mut weight = |form, stored, rows: &[Span], columns: Span| {
            let mut parts = parts(name, stored, rows, columns.len);
            parts.iter_mut().filter(|part| !part.tensor.contains(EXPERT)).for_each(|part| part.shape.insert(0, count));
            self.graph.weight(Weight { experts: count, ..Weight::new(form, parts, columns) })
        };
        let up = match is_gated {
            true => weight(Form::GatedMatrix, mlp.projections.up, &[width; 2], hidden),
            false => weight(Form::Matrix, mlp.projections.up, &[width], hidden),
        };
        [up, weight(Form::Matrix, Stored::Stacked(mlp.projections.down), &[hidden], width)]
    }

    /// A block's projections of the hidden state as one, each rank computing its own outputs.
    pub fn column_parallel(
        &mut self,
        block: &str,
        name: &str,
        x: TensorId,
        rows: &[Span],
        stored: Projections,
    ) -> TensorId {
        let columns = Span::replicated(self.graph[x].width);
        let parts = parts(block, stored.up, rows, columns.len);
        let biases = parts.iter().map(|part| Part { tensor: bias_of(part), shape: vec![part.shape[0]], ..*part });
        let bias = stored.up_bias.then(|| Weight::new(Form::Vector, biases.collect(), Span::replicated(1)));
        let weight = self.graph.weight(Weight::new(Form::Matrix, parts, columns));
        let bias = bias.map(|bias| self.graph.weight(bias));
        self.graph.push(format!("{block}.{name}"), Op::Linear(Linear::new(weight, bias)), &[x])
    }

    /// A projection of the hidden state from any parts, with no bias.
    pub fn project(&mut self, name: String, x: TensorId, parts: Vec<Part>, precise: bool) -> TensorId {
        let weight = self.graph.weight(Weight::new(Form::Matrix, parts, Span::replicated(self.hidden)));
        self.graph.push(name, Op::Linear(Linear { precise, ..Linear::new(weight, None) }), &[x])
    }

    /// A projection of any tensor, from a module of its own.
    pub fn module(&mut self, name: &str, x: TensorId, rows: Span, bias: bool) -> TensorId {
        let weight = Weight::matrix([(format!("{name}.weight"), rows)], Span::replicated(self.graph[x].width));
        self.linear(name.into(), x, weight, bias.then(|| vec![(format!("{name}.bias"), rows)]))
    }

    /// Back to the hidden width, each rank summing over its own inputs.
    pub fn row_parallel(&mut self, block: &str, x: TensorId, columns: Span, stored: Projections) -> TensorId {
        let parts = parts(block, Stored::Stacked(stored.down), &[Span::replicated(self.hidden)], columns.len);
        let bias = stored.down_bias.then(|| vec![(bias_of(&parts[0]), Span::new(self.hidden, Split::FirstRank))]);
        self.linear(format!("{block}.out"), x, Weight::new(Form::Matrix, parts, columns), bias)
    }

    pub fn linear(&mut self, name: String, x: TensorId, weight: Weight, bias: Option<Vec<(String, Span)>>) -> TensorId {
        let weight = self.graph.weight(weight);
        let bias = bias.map(|parts| self.graph.weight(Weight::vector(parts)));
        self.graph.push(name, Op::Linear(Linear::new(weight, bias)), &[x])
    }

    pub fn norm_of(&mut self, name: &str, width: usize) -> Norm {
        let weight = self.graph.weight(Weight::vector([(format!("{name}.weight"), Span::replicated(width))]));
        Norm { weight, eps: self.eps, offset: self.norm_offset }
    }
}

/// The widths of the queries, the keys and the values.
pub(crate) fn head_spans(Attention { heads, head_dim, .. }: Attention) -> [Span; 3] {
    let keys = Span::new(heads.kv * head_dim, Split::Keys(heads));
    [Span::new(heads.queries * head_dim, Split::Queries(heads)), keys, keys]
}

pub(crate) fn parts(block: &str, stored: Stored, spans: &[Span], columns: usize) -> Vec<Part> {
    let rows_of = |spans: &[Span]| spans.iter().map(|span| span.len).sum();
    let part = |(index, &rows): (usize, &Span)| {
        let (name, stored_rows, first_row, row_step) = match stored {
            Stored::Apart(names) => (names[index], rows.len, 0, 1),
            Stored::Stacked(name) => (name, rows_of(spans), rows_of(&spans[..index]), 1),
            Stored::Interleaved(name) => (name, rows_of(spans), index, spans.len()),
            Stored::ByHead(name, heads) => {
                (name, rows_of(spans), rows_of(&spans[..index]) / heads, rows_of(spans) / heads)
            }
        };
        let run = if let Stored::ByHead(_, heads) = stored { rows.len / heads } else { 1 };
        Part { first_row, run, row_step, ..Part::new(format!("{block}.{name}"), vec![stored_rows, columns], rows) }
    };
    spans.iter().enumerate().map(part).collect()
}

fn bias_of(part: &Part) -> String {
    format!("{}bias", part.tensor.trim_end_matches("weight"))
}
