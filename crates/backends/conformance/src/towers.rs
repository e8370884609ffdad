//! Small models with a tower, in the shapes of the families that have one.

use plimsoll_graph::{
    Activation, AddPlace, Attention, Elementwise, Form, Graph, Heads, Linear, Media, Merge, Op, Part, PatchLayout,
    PatchMean, PixelScale, PlaceTable, ProgramKind, Rope, Span, Split, TensorId, Tower, Weight,
};

use crate::sketch::{Sketch, queries};
use crate::{KernelCase, Scale};

const VOCAB: usize = 53;

/// Of the tower, and of the decoder.
#[derive(Clone, Copy)]
struct TowerSizes {
    hidden: usize,
    width: usize,
    attention: Attention,
    patch_size: usize,
    decoder_head_dim: usize,
}

/// Each can be sharded, and runs on an [`crate::ImageScript`].
pub fn tower_cases(scale: Scale) -> Vec<KernelCase> {
    let (hidden, width, heads, head_dim, patch_size, decoder_head_dim) = match scale {
        Scale::Awkward => (37, 70, Heads { queries: 3, kv: 3 }, 20, 3, 22),
        // Qwen's and SigLIP's towers have heads of 72.
        _ => (64, 128, Heads { queries: 2, kv: 2 }, 72, 4, 32),
    };
    let sizes = TowerSizes { hidden, width, attention: Attention::new(heads, head_dim), patch_size, decoder_head_dim };
    let case = |name, graph| KernelCase { name, graph, tolerance: 0.01 };
    vec![
        case("tower that folds patches", sizes.folding()),
        case("tower with axes and deep features", sizes.deep()),
        case("tower with clamps and spans", sizes.clamped()),
    ]
}

impl TowerSizes {
    /// As Idefics3.
    fn folding(self) -> Graph {
        let (mut s, x) = self.begin(self.tower(2), PatchLayout::Planar { frames: 1 }, PlaceTable::Grid { side: 6 });
        let normed = s.layer_norm(x, true);
        let attended = s.unrotated_attention(normed, Attention { both_ways: true, ..self.attention });
        let x = s.push(Elementwise::Add, &[x, attended]);
        let x = s.push(Op::Merge(Merge::Concatenate), &[x]);
        s.linear(x, self.hidden, false);
        let (mut s, x) = self.decoder(s);
        let attended = s.attention(x, self.decoder_attention(), false);
        let x = s.push(Elementwise::Add, &[x, attended]);
        s.head(x)
    }

    /// As Qwen3-VL.
    fn deep(self) -> Graph {
        let tower = Tower { width: 2 * self.hidden, has_three_axes: true, ..self.tower(2) };
        let (mut s, x) = self.begin(tower, PatchLayout::Planar { frames: 2 }, PlaceTable::Grid { side: 5 });
        let pairs = self.attention.head_dim / 2;
        let axes = (0..pairs).map(|pair| if pair < pairs / 2 { 1 } else { 2 }).collect();
        let attended = s.attention_by_axes(x, Attention { both_ways: true, ..self.attention }, axes, None);
        let features = [s.push(Elementwise::Add, &[x, attended]), x].map(|x| {
            let x = s.push(Op::Merge(Merge::Concatenate), &[x]);
            let up = s.project(x, &[Span::even(self.width)], s.whole(x), true);
            let up = s.push(Elementwise::Activate(Activation::Gelu), &[up]);
            s.project(up, &[Span::replicated(self.hidden)], Span::even(self.width), true)
        });
        s.push(Op::Join, &features);
        let ((mut s, x), op) = (self.decoder(s), self.decoder_attention());
        let x = s.push(Op::Media(Media { first_column: self.hidden, adds: true }), &[x]);
        let x = s.norm(x);
        let attended = s.attention_by_axes(x, op, (0..op.head_dim / 2).map(|pair| (pair % 3) as u8).collect(), None);
        let x = s.push(Elementwise::Add, &[x, attended]);
        s.head(x)
    }

    /// As Gemma 4, with a layer that has spans and no window, as Gemma 3 does.
    fn clamped(self) -> Graph {
        let tower = Tower { has_spans: true, ..self.tower(3) };
        let (mut s, x) = self.begin(tower, PatchLayout::Interleaved, PlaceTable::Axes { len: 20 });
        let Attention { head_dim, .. } = self.attention;
        let norms = Some([0.0, -0.5].map(|offset| s.norm_of(head_dim, offset)));
        let op = Attention { both_ways: true, norms, value_norm: Some(1e-5), ..self.attention };
        let axes = (0..head_dim / 2).map(|pair| if pair < head_dim / 4 { 2 } else { 1 }).collect();
        let clamped = s.clamp(x);
        let attended = s.attention_by_axes(clamped, op, axes, Some(head_dim));
        let attended = s.clamp(attended);
        let x = s.push(Elementwise::Add, &[x, attended]);
        let rows = [Span::replicated(self.hidden)];
        let tables = [(); 2].map(|()| s.graph.weight(Weight { form: Form::Table, ..Weight::vector(s.named(&rows)) }));
        let full = PatchMean { factor: 4.0, standardise: Some(tables), norm: Some(1e-5) };
        let means = [full, PatchMean { factor: 1.0, standardise: None, norm: None }];
        let means = means.map(|mean| s.push(Op::Merge(Merge::Mean(mean)), &[x]));
        let x = s.push(Elementwise::Add, &means);
        s.linear(x, self.hidden, false);
        let (mut s, mut x) = self.decoder(s);
        for (window, sees_spans) in [(Some(9), true), (None, false), (None, true)] {
            let normed = s.norm(x);
            let attended = s.attention(normed, Attention { window, sees_spans, ..self.decoder_attention() }, false);
            x = s.push(Elementwise::Add, &[x, attended]);
        }
        s.head(x)
    }

    fn tower(self, merge_size: usize) -> Tower {
        Tower {
            patch_size: self.patch_size,
            merge_size,
            width: self.hidden,
            has_three_axes: false,
            has_spans: false,
            stand_in_token: 7,
            pixels: PixelScale { factors: [0.012, 0.014, 0.01], offsets: [-1.5, -1.9, -1.2] },
            weights: 0,
        }
    }

    fn decoder_attention(self) -> Attention {
        let queries = self.attention.heads.queries;
        Attention::new(Heads { queries: 2 * queries, kv: queries }, self.decoder_head_dim)
    }

    /// A tower, as far as its embedded patches.
    fn begin(self, tower: Tower, layout: PatchLayout, by: PlaceTable) -> (Sketch, TensorId) {
        let mut s = Sketch { graph: Graph { tower: Some(tower), ..Graph::new(VOCAB) } };
        s.graph.begin(ProgramKind::Tower);
        let (x, rows) = (s.push(Op::Patches(layout), &[]), Span::replicated(self.hidden));
        let mut weight = Weight::matrix(s.named(&[rows]), s.whole(x));
        if let PatchLayout::Planar { frames } = layout {
            weight.parts[0].shape = vec![self.hidden, 3, frames, self.patch_size, self.patch_size];
        }
        let weight = s.graph.weight(weight);
        let x = s.push(Op::Linear(Linear::new(weight, None)), &[x]);
        let table = s.table(by.rows(), self.hidden);
        let x = s.push(Op::AddPlace(AddPlace { table, by }), &[x]);
        (s, x)
    }

    /// Ends the tower, and gives the decoder's embedded tokens.
    fn decoder(self, Sketch { mut graph }: Sketch) -> (Sketch, TensorId) {
        graph.end_tower();
        let (mut s, x) = Sketch::on(graph, self.hidden);
        let x = s.push(Op::Media(Media { first_column: 0, adds: false }), &[x]);
        (s, x)
    }
}

impl Sketch {
    fn clamp(&mut self, x: TensorId) -> TensorId {
        let bounds = ["min", "max"].map(|end| {
            let part = Part::new(format!("w{}.{end}", self.graph.weights.len()), Vec::new(), Span::replicated(1));
            self.graph.weight(Weight::new(Form::Table, vec![part], Span::replicated(1)))
        });
        self.push(Elementwise::Clamp(bounds), &[x])
    }

    fn attention_by_axes(
        &mut self,
        x: TensorId,
        op: Attention,
        axes: Vec<u8>,
        swapped_quarters: Option<usize>,
    ) -> TensorId {
        let frequencies = (0..axes.len()).map(|pair| 0.9f32.powi(pair as i32)).collect();
        let angles = self.push(Op::Angles(Rope { frequencies, magnitude: 1.0, ahead: 0, axes }), &[]);
        let keys = Span::new(op.heads.kv * op.head_dim, Split::Keys(op.heads));
        let weight = self.matrix(&[queries(op), keys, keys], self.whole(x));
        self.graph.weights[weight.0].parts[..2].iter_mut().for_each(|part| part.swapped_quarters = swapped_quarters);
        let qkv = self.push(Op::Linear(Linear::new(weight, None)), &[x]);
        let mixed = self.push(Op::Attention(op), &[qkv, angles]);
        self.project(mixed, &[self.whole(x)], queries(op), true)
    }
}
