//! A checkpoint that exists only as a function of each value's name and place.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use half::{bf16, f16};
use plimsoll_graph::{Code, Graph, Op, Packed, Values, WeightType};

/// Matrices keep their input's scale, and vectors lie near 1, so that every value matters.
pub struct RandomWeights {
    tensors: HashMap<String, (Vec<usize>, WeightType)>,
    /// The delta rule's rates. They spread widely, so that some heads forget at once and some remember whole prompts.
    log_rates: Vec<String>,
}

impl RandomWeights {
    pub fn new(graph: &Graph) -> Self {
        let tensors = graph.weights.iter().flat_map(|weight| {
            weight.tensors().map(|(name, shape)| (name.into_owned(), (shape.to_vec(), weight.stored)))
        });
        let deltas =
            graph.nodes.iter().filter_map(|node| if let Op::Delta(delta) = node.op { Some(delta) } else { None });
        let log_rates = deltas.flat_map(|delta| graph[delta.log_rate].tensors().map(|(name, _)| name.into_owned()));
        Self { tensors: tensors.collect(), log_rates: log_rates.collect() }
    }

    /// As a checkpoint is read, with the last dimension as the columns. A 16-bit value is exact in its type.
    pub fn read(&self, tensor: &str, rows: Range<usize>, columns: Range<usize>, out: Values) -> Result<(), Infallible> {
        let (shape, stored) = &self.tensors[tensor];
        let width = shape[shape.len() - 1];
        assert!(columns.end <= width && rows.end * width <= shape.iter().product(), "a read leaves {tensor}");
        let (middle, reach) = match shape.len() {
            _ if self.log_rates.iter().any(|name| name == tensor) => (-2.5, 4.5),
            1 => (1.0, 0.5),
            _ => (0.0, (3.0 / width as f32).sqrt()),
        };
        let mut hasher = DefaultHasher::new();
        tensor.hash(&mut hasher);
        let seed = hasher.finish();
        let rng = |row: usize, column: usize| fastrand::Rng::with_seed(seed ^ (row * width + column) as u64);
        let places = |step| {
            rows.clone().flat_map({
                let columns = columns.clone();
                move |row| columns.clone().step_by(step).map(move |column| (row, column))
            })
        };
        let packed = if let WeightType::Packed(packed) = *stored { Some(packed) } else { None };
        let group = |packed: Packed, (row, column)| {
            random_group(packed, reach, rng(row, packed.group.map_or(0, |group| column / group * group)).fork())
        };
        let round = |value| match stored {
            WeightType::F16 => f16::from_f32(value).to_f32(),
            _ => bf16::from_f32(value).to_f32(),
        };
        let values = places(1).map(|(row, column)| match packed {
            None => round(middle + reach * (2.0 * rng(row, column).f32() - 1.0)),
            Some(packed) => {
                let (scale, zero) = group(packed, (row, column));
                (packed.code.number(random_code(packed.code, rng(row, column))) - f32::from(zero)) * scale
            }
        });
        match out {
            Values::Bf16(out) => {
                out.iter_mut().zip(values).for_each(|(out, value)| *out = bf16::from_f32(value).to_bits())
            }
            Values::F16(out) => {
                out.iter_mut().zip(values).for_each(|(out, value)| *out = f16::from_f32(value).to_bits())
            }
            Values::F32(out) => out.iter_mut().zip(values).for_each(|(out, value)| *out = value),
            Values::Packed(out) => {
                let packed = packed.expect("only a packed weight is read as one");
                let codes = places(1).map(|(row, column)| random_code(packed.code, rng(row, column)));
                out.codes.iter_mut().zip(codes).for_each(|(out, code)| *out = code);
                let groups = || places(out.group).map(|place| group(packed, place));
                out.scales.iter_mut().zip(groups()).for_each(|(out, (scale, _))| *out = scale);
                out.zeros.iter_mut().zip(groups()).for_each(|(out, (_, zero))| *out = zero);
            }
        }
        Ok(())
    }
}

/// Any but FP8's two NaNs.
fn random_code(code: Code, mut rng: fastrand::Rng) -> u8 {
    let byte = rng.u8(..) >> (8 - code.bits());
    if code == Code::Fp8 && byte % 128 == 127 { 0 } else { byte }
}

/// A scale that gives values the spread of uniform ones within `reach`, and a zero.
fn random_group(packed: Packed, reach: f32, mut rng: fastrand::Rng) -> (f32, u8) {
    let spread = match packed.code {
        Code::Uint4 => 8.0,
        Code::Uint8 => 128.0,
        Code::Fp4 => 5.0,
        Code::Fp8 => 170.0,
    };
    let shift = if packed.zeros { rng.i8(-3..=3) } else { 0 };
    // As in NVFP4, where a scale has three bits of fraction.
    let share = if packed.code == Code::Fp4 { f32::from(rng.u8(8..16)) / 12.0 } else { 0.5 + rng.f32() };
    (reach / spread * share, packed.code.middle().wrapping_add_signed(shift))
}
