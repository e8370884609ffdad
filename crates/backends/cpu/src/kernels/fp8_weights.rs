//! A checkpoint's FP8 weights. They are widened to F16, or to BF16 where there are instructions for it. Both hold each
//! exactly, and activations are treated as for weights of that type.
//!
//! A strip is a sequence of groups, each with a scale for each lane in F16 and then its runs. A group's products are summed
//! first and scaled once. Where a row has only one scale, the strip has just its runs.

use std::marker::PhantomData;
use std::ops::Range;

use plimsoll_graph::{Packed, PackedValues};

use super::dot::Dot;
use super::fp8_lines::Fp8Dot;
use super::narrow::{self, Narrow, STRIPS};
use super::product::{LINE_BYTES, Left, Sums};
use super::stream::{Stream, WORD_BYTES, halves, row_scale, store_half};
use crate::isa::{Isa, LANES, Vector, first};

const RUN_BYTES: usize = LANES * LANES;
/// Larger groups are cut up, so that a pass of a multiple of this many runs has whole groups.
pub(crate) const MOST_GROUP_RUNS: usize = 8;
/// The room for one row's sums over a group.
pub(crate) const PARTIAL_STRIDE: usize = STRIPS * LANES;

#[derive(Clone, Copy)]
pub(crate) struct Fp8Layout {
    pub format: Packed,
    runs: usize,
}

struct Fp8Strip<'a, D>(Stream<'a>, PhantomData<D>);

impl Fp8Layout {
    pub fn new(stored: Packed, runs: usize) -> Self {
        Self { format: stored.cut_at(MOST_GROUP_RUNS * LANES), runs }
    }

    pub fn bytes(self) -> usize {
        self.runs * RUN_BYTES + self.format.group.map_or(0, |_| self.format.groups(self.runs * LANES) * WORD_BYTES)
    }

    /// Stores a whole row of `values` in a lane of a zeroed strip, and gives the row's scale.
    pub fn store_row<D: Fp8Dot>(self, values: &PackedValues, row: usize, strip: &mut [u8], lane: usize) -> f32 {
        let (columns, groups) = (values.columns, self.format.groups(values.columns));
        let (codes, scales) = (&values.codes[row * columns..][..columns], &values.scales[row * groups..][..groups]);
        let Some(group) = self.format.group else {
            store_codes::<D>(codes, strip, lane);
            return scales[0] * D::GAIN;
        };
        let whole = row_scale(scales, &[]);
        for ((codes, scale), strip) in codes.chunks(group).zip(scales).zip(strip.chunks_mut(WORD_BYTES + group * LANES))
        {
            store_half(strip, lane, if whole > 0.0 { scale / whole } else { 0.0 });
            store_codes::<D>(codes, &mut strip[WORD_BYTES..], lane);
        }
        whole * D::GAIN
    }

    /// Multiplies all of `left` by some runs of `strips`, which start with a group.
    #[inline(never)]
    pub fn multiply<D: Fp8Dot>(
        self,
        left: Left<D>,
        (strips, runs): (&[&[u8]], Range<usize>),
        [wide, partial]: [&mut [f32]; 2],
        sums: Sums,
    ) {
        D::Isa::enter(
            #[inline(always)]
            || {
                for (first, strips) in (0..).step_by(STRIPS * LANES).zip(strips.chunks(STRIPS)) {
                    let sums = Sums { values: &mut sums.values[first..], ..sums };
                    self.multiply_together(&left, (strips, runs.clone()), [&mut *wide, &mut *partial], sums);
                }
            },
        );
    }

    #[inline(always)]
    fn multiply_together<D: Fp8Dot>(
        self,
        left: &Left<D>,
        (strips, runs): (&[&[u8]], Range<usize>),
        [wide, partial]: [&mut [f32]; 2],
        sums: Sums,
    ) {
        let group_runs = self.format.group.map(|group| group / LANES);
        let mut strips: [_; STRIPS] = std::array::from_fn(|at| {
            let mut stream = Stream::new(strips[at.min(strips.len() - 1)], STRIPS);
            stream.take(runs.start * RUN_BYTES + group_runs.map_or(0, |each| runs.start / each * WORD_BYTES), 0);
            Fp8Strip::<D>(stream, PhantomData)
        });
        let each = group_runs.unwrap_or(runs.len());
        for first in (0..runs.len()).step_by(each) {
            let mut words = [&[][..]; STRIPS];
            for strip in (0..STRIPS).filter(|_| group_runs.is_some()) {
                words[strip] = strips[strip].0.take(WORD_BYTES, 1);
            }
            let to = match group_runs {
                Some(_) => Sums { values: partial, stride: PARTIAL_STRIDE, resume: false },
                None => Sums { values: sums.values, ..sums },
            };
            narrow::multiply(left, first..runs.len().min(first + each), &mut strips, wide, to);
            for strip in (0..STRIPS).filter(|_| group_runs.is_some()) {
                let scale: D::V = halves(words[strip]);
                for row in 0..left.rows() {
                    let sum = &mut sums.values[row * sums.stride + strip * LANES..][..LANES];
                    let before = if sums.resume || first > 0 { D::V::load(sum) } else { D::V::splat(0.0) };
                    D::V::load(&partial[row * PARTIAL_STRIDE + strip * LANES..][..LANES])
                        .mul_add(scale, before)
                        .store(sum);
                }
            }
        }
    }

    /// One lane's values, before its row's scale.
    #[inline(always)]
    pub fn read_row<D: Fp8Dot>(self, strip: &[u8], lane: usize, out: &mut [f32]) {
        let mut strip = Fp8Strip::<D>(Stream::new(strip, 1), PhantomData);
        for out in out.chunks_mut(self.format.group.unwrap_or(out.len())) {
            let scale = self.format.group.map_or(1.0, |_| halves::<D::V>(strip.0.take(WORD_BYTES, 0)).to_array()[lane]);
            for out in out.chunks_mut(LANES) {
                (D::lane(strip.next(), lane) * D::V::splat(scale)).store(out);
            }
        }
    }
}

fn store_codes<D: Fp8Dot>(codes: &[u8], lines: &mut [u8], lane: usize) {
    for (codes, line) in codes.chunks(4).zip(lines.chunks_exact_mut(LINE_BYTES)) {
        D::store(first(codes), line, lane);
    }
}

impl<D: Fp8Dot> Narrow for Fp8Strip<'_, D> {
    type Dot = D;

    #[inline(always)]
    fn upcoming(&self, runs: usize) -> usize {
        self.0.upcoming(runs * RUN_BYTES)
    }

    #[inline(always)]
    fn next(&mut self) -> [<D as Dot>::V; 8] {
        let (run, mut lines) = (self.0.take(RUN_BYTES, RUN_BYTES / LINE_BYTES), [D::V::splat(0.0); 8]);
        for line in 0..4 {
            [lines[2 * line], lines[2 * line + 1]] = D::widen(D::V::from_bytes(&run[line * LINE_BYTES..]));
        }
        lines
    }
}
