//! Vision towers: a file for each kind. A tower is built apart, and then joins the finished graph of its text model.

mod gemma4;
mod qwen;
mod siglip;

use std::array::from_fn;

use plimsoll_graph::{
    AddPlace, Attention, Form, Graph, Heads, Media, Op, Part, PatchLayout, PixelScale, PlaceTable, ProgramKind, Rope,
    Span, TensorId, Tower, Weight,
};
use plimsoll_processor::{PixelScaling, Processor};

use crate::blocks::Builder;
use crate::config::{ModelConfig, most};
use crate::{CheckpointHints, Error, Model};

pub(crate) const VISION_TOWER: &str = "vision tower";

/// In the manner of [`most`]: of pixels on a side of a patch, of patches on a side of a token, and of a crop's pixels on a side.
const PATCH_SIZE_MAX: usize = 64;
const MERGE_SIZE_MAX: usize = 32;
const SIDE_MAX: usize = 1 << 14;

/// It takes the whole config, and the decoder's hidden width.
type BuildTower = fn(&ModelConfig, CheckpointHints, usize) -> Result<BuiltTower, Error>;

const TOWERS: &[(&str, BuildTower)] = &[
    ("gemma3", siglip::gemma3),
    ("gemma4", gemma4::build),
    ("idefics3", siglip::idefics3),
    ("qwen3_5", qwen::qwen3_5),
    ("qwen3_5_moe", qwen::qwen3_5),
    ("qwen3_vl", qwen::qwen3_vl),
    ("qwen3_vl_moe", qwen::qwen3_vl),
    ("smolvlm", siglip::idefics3),
];

/// A tower's program, and what it changes in the decoder.
struct BuiltTower {
    graph: Graph,
    /// With three-axis positions: how many frequencies take an image token's row, and how many its column.
    axis_pairs: Option<[usize; 2]>,
    spans: SpanLayers,
    stand_in_token: usize,
}

/// Those in which an image's tokens see one another.
#[derive(Clone, Copy, PartialEq)]
enum SpanLayers {
    None,
    Sliding,
    All,
}

impl Model {
    /// The text model alone, after any drafter and adapters have joined it.
    #[must_use]
    pub fn without_tower(mut self) -> Self {
        if self.graph.tower.is_some() {
            self.skipped_towers.insert(0, VISION_TOWER);
        }
        Self { graph: self.graph.without_tower(), ..self }
    }

    /// Those of the tower that the config's `quantization_config` does not leave out.
    pub fn packable_tower_tensors(&self) -> impl Iterator<Item = &str> {
        let parts = self.graph.tower_weights().iter().filter(|weight| may_pack(weight)).flat_map(|it| &it.parts);
        let has_scheme = |name: &&str| self.quantization.as_ref().is_some_and(|it| it.scheme(name, false).is_some());
        parts.map(|part| part.tensor.as_str()).filter(has_scheme)
    }

    /// A tower that cannot be served leaves the text model as it is, and its fault.
    pub(crate) fn with_tower(mut self, family: &str, config: &ModelConfig, hints: CheckpointHints) -> Self {
        let found = TOWERS.iter().find(|(name, _)| *name == family && self.skipped_towers.contains(&VISION_TOWER));
        let Some((_, build)) = found else { return self };
        let built =
            if hints.findings.lacks_tower { Err(Error::NoTower) } else { build(config, hints, self.stack.hidden) };
        match built.and_then(|built| built.after_processor(config)) {
            Ok(built) => {
                self.skipped_towers.retain(|&tower| tower != VISION_TOWER);
                self.join(built)
            }
            Err(fault) => Self { tower_fault: Some(fault), ..self },
        }
    }

    fn join(mut self, BuiltTower { mut graph, axis_pairs, spans, stand_in_token }: BuiltTower) -> Self {
        let (hidden, body) = (self.stack.hidden, self.graph.body().nodes.clone());
        for node in &mut self.graph.nodes[body] {
            match (&mut node.op, axis_pairs) {
                (Op::Angles(rope), Some(pairs)) => rope.axes = interleaved_axes(rope.frequencies.len(), pairs),
                (Op::Attention(op), _) => {
                    op.sees_spans = spans == SpanLayers::All || (spans == SpanLayers::Sliding && op.window.is_some());
                }
                _ => {}
            }
        }
        let width = graph[graph.programs[0].result()].width;
        graph.tower = graph.tower.map(|tower| Tower {
            width,
            has_three_axes: axis_pairs.is_some(),
            has_spans: spans != SpanLayers::None,
            stand_in_token: stand_in_token.min(self.graph.vocab - 1) as u32,
            ..tower
        });
        // The first features are the embedding, and each of the others is added after one more layer.
        let media = (0..(width / hidden).min(self.stack.layers + 1)).map(|layer| {
            (self.stack.hidden_before(&self.graph, layer), Media { first_column: layer * hidden, adds: layer > 0 })
        });
        let media = Vec::from_iter(media);
        Self { graph: self.graph.with_tower(graph, &media), ..self }
    }
}

impl BuiltTower {
    /// One that changes only the decoder's embeddings.
    fn new(b: Builder) -> Self {
        Self { graph: b.graph, axis_pairs: None, spans: SpanLayers::None, stand_in_token: 0 }
    }

    /// The processor only resizes, so the tower does its scaling too, before any of its own.
    fn after_processor(mut self, config: &ModelConfig) -> Result<Self, Error> {
        let processor = Processor::of(config.json()).map_err(|error| Error::Processor(error.to_string()))?;
        let PixelScaling { scale, offset } = processor.ok_or(Error::NoTower)?.scaling();
        if let Some(Tower { pixels: PixelScale { factors, offsets }, .. }) = &mut self.graph.tower {
            *offsets = from_fn(|channel| offset[channel] * factors[channel] + offsets[channel]);
            *factors = from_fn(|channel| scale[channel] * factors[channel]);
        }
        Ok(self)
    }
}

/// No tool quantises a convolution or a bare parameter.
pub(crate) fn may_pack(weight: &Weight) -> bool {
    weight.form == Form::Matrix && weight.parts.iter().all(|part| part.shape.len() == 2 && !part.transposed)
}

/// Time, row and column take the frequencies in turn. Time takes the turns of an axis that has had its share.
fn interleaved_axes(pairs: usize, [rows, columns]: [usize; 2]) -> Vec<u8> {
    (0..pairs).map(|pair| if pair / 3 < [0, rows, columns][pair % 3] { (pair % 3) as u8 } else { 0 }).collect()
}

/// The sizes that every tower has.
#[derive(Clone, Copy)]
struct TowerShape {
    hidden: usize,
    eps: f64,
    patch_size: usize,
    merge_size: usize,
}

impl TowerShape {
    /// A graph, as far as its projected patches.
    fn begin(self, module: &str, layout: PatchLayout, shape: Vec<usize>, bias: bool) -> (Builder, TensorId) {
        let Self { hidden, eps, patch_size, merge_size } = self;
        let tower = Tower {
            patch_size,
            merge_size,
            width: 0,
            has_three_axes: false,
            has_spans: false,
            stand_in_token: 0,
            pixels: PixelScale { factors: [1.0; 3], offsets: [0.0; 3] },
            weights: 0,
        };
        let mut b = Builder::new(Graph { tower: Some(tower), ..Graph::new(0) }, hidden, eps, 0.0);
        b.graph.begin(ProgramKind::Tower);
        let (pixels, rows) = (b.graph.push("patches", Op::Patches(layout), &[]), Span::replicated(hidden));
        let part = Part::new(format!("{module}.weight"), shape, rows);
        let weight = Weight::new(Form::Matrix, vec![part], Span::replicated(layout.width(patch_size)));
        let x = b.linear(module.into(), pixels, weight, bias.then(|| vec![(format!("{module}.bias"), rows)]));
        (b, x)
    }
}

fn add_place(b: &mut Builder, tensor: String, by: PlaceTable, x: TensorId) -> TensorId {
    let hidden = b.graph[x].width;
    let shape = if let PlaceTable::Axes { len } = by { vec![2, len, hidden] } else { vec![by.rows(), hidden] };
    let part = Part::new(tensor.clone(), shape, Span::replicated(by.rows()));
    let table = b.graph.weight(Weight::new(Form::Table, vec![part], Span::replicated(hidden)));
    b.graph.push(tensor, Op::AddPlace(AddPlace { table, by }), &[x])
}

/// Where the heads divide the hidden width among them.
fn read_plain_attention(vision: &ModelConfig, key: &str, default: usize, hidden: usize) -> Result<Attention, Error> {
    let heads = vision.size(key, default, most::HEADS)?;
    if !hidden.is_multiple_of(2 * heads) || hidden / heads > most::HEAD_DIM {
        let expected = format!("a count that cuts the width of {hidden} into even heads of at most {}", most::HEAD_DIM);
        return Err(vision.invalid(key, &expected));
    }
    Ok(Attention { both_ways: true, ..Attention::new(Heads { queries: heads, kv: heads }, hidden / heads) })
}

/// Half of a head's pairs rotate with each of `axes`, at the same frequencies. `size_key` is what sets the head's size.
fn read_axial_rope(
    vision: &ModelConfig,
    head_dim: usize,
    size_key: &str,
    theta: f64,
    axes: [u8; 2],
) -> Result<Rope, Error> {
    if !head_dim.is_multiple_of(4) {
        return Err(
            vision.invalid(size_key, &format!("such that 4 divides a head's size (it works out as {head_dim})"))
        );
    }
    let parameters = vision.section("rope_parameters")?;
    // Checkpoints from before transformers named this type call it the default.
    if parameters.text("rope_type")?.is_some_and(|kind| !["axial", "default"].contains(&kind)) {
        return Err(parameters.unsupported("rope_type", "a tower's RoPE type must be axial"));
    }
    let theta = parameters.positive("rope_theta", vision.positive("rope_theta", theta)?)?;
    parameters.refuse_unread()?;
    vision.refuse("rope_scaling", "a tower's rotations cannot be scaled")?;
    let each = head_dim / 4;
    let frequencies = (0..2 * each).map(|pair| theta.powf(-((pair % each) as f64) / each as f64) as f32).collect();
    Ok(Rope { frequencies, magnitude: 1.0, ahead: 0, axes: (0..2 * each).map(|pair| axes[pair / each]).collect() })
}

fn require_rgb(vision: &ModelConfig, key: &str) -> Result<(), Error> {
    if vision.index(key, 3)? == 3 { Ok(()) } else { Err(vision.unsupported(key, "a tower must take RGB pictures")) }
}
