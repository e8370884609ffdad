//! Small models that pool, around one kernel each.

use plimsoll_graph::{
    Activation, AddRow, Attention, Elementwise, Form, Graph, Heads, LayerNorm, Op, Part, PoolMode, Pooling, Precision,
    ProgramKind, RowIndex, Span, Split, TensorId, Weight, WeightType,
};

use crate::sketch::{Sketch, queries};
use crate::{KernelCase, Scale};

const MODES: [PoolMode; 6] =
    [PoolMode::First, PoolMode::Last, PoolMode::Max, PoolMode::Mean, PoolMode::SqrtMean, PoolMode::WeightedMean];

/// Each can be sharded. Its head pools in every way, so that a fault at either end of an input is not averaged away.
pub fn pooling_cases(scale: Scale) -> Vec<KernelCase> {
    let (hidden, width, heads, head_dim) = match scale {
        Scale::Awkward => (37, 150, Heads { queries: 6, kv: 3 }, 22),
        _ => (64, 128, Heads { queries: 2, kv: 2 }, 32),
    };
    let causal = Attention::new(heads, head_dim);
    let both_ways = Attention { both_ways: true, ..causal };
    let case = |name, kernel: &dyn Fn(&mut Sketch, TensorId) -> TensorId| {
        let (mut sketch, x) = Sketch::on(Graph { pools: true, ..Graph::new(53) }, hidden);
        let x = sketch.layer_norm(x, false);
        let out = kernel(&mut sketch, x);
        sketch.graph.begin(ProgramKind::Head);
        let pooled = MODES.map(|mode| sketch.push(Op::Pool(Pooling { mode, precise: false }), &[out]));
        sketch.push(Op::Join, &pooled);
        KernelCase { name, graph: sketch.graph, tolerance: 0.005 }
    };
    let layers = encoder(53, 2, Attention::new(Heads { kv: heads.queries, ..heads }, head_dim), width);
    let int8 = Precision { weights: WeightType::Int8, ..Precision::default() };
    let mut classifier = Sketch { graph: layers.clone() };
    classifier.graph.nodes.pop();
    let pooled =
        classifier.push(Op::Pool(Pooling { mode: PoolMode::First, precise: false }), &[layers.body().result()]);
    let dense = classifier.linear(pooled, hidden, true);
    let dense = classifier.push(Elementwise::Activate(Activation::Tanh), &[dense]);
    classifier.precise(dense, &[Span::replicated(3)]);
    vec![
        case("positions + segments + layer norm", &|s, x| {
            let x = s.add_row(x, 100, RowIndex::Position);
            let x = s.add_row(x, 2, RowIndex::Segment);
            s.layer_norm(x, true)
        }),
        case("activations", &|s, x| {
            let all = [Activation::Gelu, Activation::Relu, Activation::Tanh, Activation::GeluTanh, Activation::Silu];
            let each = all.map(|activation| s.plain_mlp(x, width, activation));
            s.push(Op::Join, &each)
        }),
        case("exact GeGLU", &|s, x| s.mlp(x, width, Activation::Gelu, false)),
        case("attention with no cache", &|s, x| s.attention(x, causal, true)),
        case("attention both ways", &|s, x| s.attention(x, both_ways, true)),
        case("window both ways", &|s, x| {
            let norms = Some([0.0, -0.5].map(|offset| s.norm_of(head_dim, offset)));
            s.attention(x, Attention { window: Some(21), norms, ..both_ways }, false)
        }),
        case("bias by buckets", &|s, x| {
            let (rows, buckets) = (Span::new(heads.queries, Split::Queries(heads)), 2 * Attention::BUCKET_STARTS.len());
            let part = Part { transposed: true, ..Part::new("buckets".into(), vec![buckets, rows.len], rows) };
            let buckets = Some(s.graph.weight(Weight::new(Form::Table, vec![part], Span::replicated(buckets))));
            s.unrotated_attention(x, Attention { buckets, ..both_ways })
        }),
        KernelCase { name: "classifier", graph: classifier.graph, tolerance: 0.02 },
        KernelCase { name: "encoder in int8", graph: layers.clone().with_precision(int8), tolerance: 0.02 },
        KernelCase { name: "encoder", graph: layers, tolerance: 0.005 },
    ]
}

/// The shape of BERT, with mean pooling.
pub fn encoder(vocab: usize, layers: usize, attention: Attention, width: usize) -> Graph {
    let (mut s, x) = Sketch::on(Graph { pools: true, ..Graph::new(vocab) }, queries(attention).len);
    let x = s.add_row(x, 512, RowIndex::Position);
    let mut x = s.layer_norm(x, true);
    for _ in 0..layers {
        let attended = s.unrotated_attention(x, Attention { both_ways: true, ..attention });
        let sum = s.push(Elementwise::Add, &[x, attended]);
        let normed = s.layer_norm(sum, true);
        let mlp = s.plain_mlp(normed, width, Activation::Gelu);
        let sum = s.push(Elementwise::Add, &[normed, mlp]);
        x = s.layer_norm(sum, true);
    }
    s.graph.begin(ProgramKind::Head);
    s.push(Op::Pool(Pooling { mode: PoolMode::Mean, precise: true }), &[x]);
    s.graph
}

impl Sketch {
    pub fn layer_norm(&mut self, x: TensorId, bias: bool) -> TensorId {
        let rows = [Span::replicated(self.graph[x].width)];
        let mut table = || self.graph.weight(Weight { form: Form::Table, ..Weight::vector(self.named(&rows)) });
        let norm = LayerNorm { weight: table(), bias: bias.then(table), eps: 1e-5 };
        self.push(Op::LayerNorm(norm), &[x])
    }

    fn add_row(&mut self, x: TensorId, rows: usize, by: RowIndex) -> TensorId {
        let table = self.table(rows, self.graph[x].width);
        self.push(Op::AddRow(AddRow { table, by }), &[x])
    }

    fn plain_mlp(&mut self, x: TensorId, width: usize, activation: Activation) -> TensorId {
        let hidden = Span::replicated(self.graph[x].width);
        let up = self.project(x, &[Span::even(width)], hidden, true);
        let up = self.push(Elementwise::Activate(activation), &[up]);
        self.project(up, &[hidden], Span::even(width), true)
    }

    pub fn unrotated_attention(&mut self, x: TensorId, attention: Attention) -> TensorId {
        let (hidden, heads) = (Span::replicated(self.graph[x].width), attention.heads);
        let keys = Span::new(heads.kv * attention.head_dim, Split::Keys(heads));
        let qkv = self.project(x, &[queries(attention), keys, keys], hidden, true);
        let mixed = self.push(Op::Attention(attention), &[qkv]);
        self.project(mixed, &[hidden], queries(attention), true)
    }
}
