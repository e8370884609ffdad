//! BF16 weights in 12 bits, which widen to exactly the lines of a BF16 strip.
//!
//! A value keeps its low byte. Its high byte is a sign and seven bits of exponent, and in a row those seven nearly always
//! lie within eight of a *base*, so four bits hold the byte. Any other value is an *escape*: its high byte and its place in
//! its run are kept in a pool that all of a rank's matrices share.
//!
//! A strip is a [`Header`], a count of escapes for each run, and then its runs. Each half of a run is a line of nibbles and
//! then two of low bytes, in the order that [`Vector::interleave`] undoes.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::dot::{Dot, FloatDot};
use super::narrow::{self, Narrow};
use super::product::{LINE_BYTES, Left, Sums};
use super::stream::Stream;
use crate::isa::{Isa, LANES, Vector};

const RUN_BYTES: usize = 6 * LINE_BYTES;
const RUN_VALUES: usize = LANES * LANES;
/// The values of a high byte, without its sign, that a nibble tells apart.
const WINDOW: u8 = 8;
const HIGH_BYTES: [u8; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 0x80, 0x81, 0x82, 0x83, 0x84, 0x85, 0x86, 0x87];

/// A value's index in its run, and its high byte.
pub(crate) type Escape = [u8; 2];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    /// In the pool.
    first_escape: u64,
    bases: [u8; LANES],
}

struct LosslessStrip<'a, D: Dot> {
    stream: Stream<'a>,
    /// For each byte of a line of high bytes.
    bases: D::V,
    counts: std::slice::Iter<'a, u16>,
    escapes: &'a [Escape],
    dot: PhantomData<D>,
}

pub(crate) fn strip_bytes(runs: usize) -> usize {
    first_run_at(runs) + runs * RUN_BYTES
}

fn first_run_at(runs: usize) -> usize {
    (size_of::<Header>() + runs * size_of::<u16>()).next_multiple_of(LINE_BYTES)
}

/// Of a run, for one pair of the lines that it widens to. They lie in the order in which they are read.
#[inline(always)]
const fn nibbles_line(pair: usize) -> usize {
    pair / 2 * 3
}

#[inline(always)]
const fn lows_line(pair: usize) -> usize {
    nibbles_line(pair) + 1 + pair % 2
}

/// Where a byte of a stored line goes among the 64 values of the two lines that it widens to.
#[inline(always)]
const fn value_of(byte: usize) -> usize {
    byte / 8 % 2 * 32 + byte / 16 * 8 + byte % 8
}

#[inline(always)]
const fn lane_of(value: usize) -> usize {
    value / 2 % LANES
}

/// Stores a BF16 strip, in which `depth` columns are real. `keep` puts its escapes in the pool, and says where.
#[inline(always)]
pub(crate) fn store(
    values: &[u16],
    depth: usize,
    strip: &mut [u8],
    escapes: &mut Vec<Escape>,
    keep: impl FnOnce(&[Escape]) -> usize,
) {
    let runs: &[[[u16; 64]; 4]] = bytemuck::cast_slice(values);
    let (front, out) = strip.split_at_mut(first_run_at(runs.len()));
    let (header, counts) = front.split_at_mut(size_of::<Header>());
    // Padding may be most of a rank's row, and its zeros would then draw the window away from the real values.
    let bases = bases(&bytemuck::cast_slice(values)[..depth.div_ceil(2)]);
    let each_base: [u8; 64] = std::array::from_fn(|value| bases[lane_of(value)]);
    escapes.clear();
    let places =
        out.as_chunks_mut::<LINE_BYTES>().0.chunks_exact_mut(6).zip(bytemuck::cast_slice_mut::<_, u16>(counts));
    for (index, (run, (lines, count))) in runs.iter().zip(places).enumerate() {
        let before = escapes.len();
        for (pair, values) in run.iter().enumerate() {
            let (mut lows, mut nibbles, mut reach) = ([0; 64], [0; 64], 0);
            for at in 0..64 {
                let high = (values[at] >> 8) as u8;
                let above = (high & 0x7f).wrapping_sub(each_base[at]);
                (lows[at], nibbles[at], reach) = (values[at] as u8, (above % WINDOW) | (high >> 7 << 3), reach | above);
            }
            for at in (0..64).step_by(8) {
                let [low, nibble] = [lows, nibbles].map(|all| bytemuck::cast::<_, [u64; 8]>(all)[value_of(at) / 8]);
                let shared: u64 = bytemuck::pod_read_unaligned(&lines[nibbles_line(pair)][at..at + 8]);
                lines[lows_line(pair)][at..at + 8].copy_from_slice(&low.to_ne_bytes());
                lines[nibbles_line(pair)][at..at + 8]
                    .copy_from_slice(&(shared | nibble << (pair % 2 * 4)).to_ne_bytes());
            }
            for at in (0..64).take_while(|_| reach >= WINDOW) {
                let (high, column) = ((values[at] >> 8) as u8, index * LANES + pair * 4 + at / 32 * 2 + at % 2);
                // Padding meets only zeros, and with a low byte of zero it is finite.
                if (high & 0x7f).wrapping_sub(each_base[at]) >= WINDOW && column < depth {
                    escapes.push([(pair * 64 + at) as u8, high]);
                }
            }
        }
        *count = (escapes.len() - before) as u16;
    }
    header.copy_from_slice(bytemuck::bytes_of(&Header { first_escape: keep(escapes) as u64, bases }));
}

/// For each lane, the window that ends at its largest value, unless that leaves many out. Then it is the fullest one.
#[inline(always)]
fn bases(lines: &[[u16; 2 * LANES]]) -> [u8; LANES] {
    let size = |value: u16| value >> 8 & 0x7f;
    let (mut highest, mut below) = ([0; 2 * LANES], [0u32; 2 * LANES]);
    for line in lines {
        for at in 0..2 * LANES {
            highest[at] = highest[at].max(size(line[at]));
        }
    }
    let least: [u16; 2 * LANES] =
        std::array::from_fn(|at| highest[at].max(highest[at ^ 1]).saturating_sub(u16::from(WINDOW) - 1));
    for line in lines {
        for at in 0..2 * LANES {
            below[at] += u32::from(size(line[at]) < least[at]);
        }
    }
    std::array::from_fn(|lane| {
        if (below[2 * lane] + below[2 * lane + 1]) as usize <= 2 + lines.len() / 256 {
            return least[2 * lane] as u8;
        }
        let mut counts = [0u32; 128];
        for &value in lines.iter().flat_map(|line| &line[2 * lane..][..2]) {
            counts[usize::from(size(value))] += 1;
        }
        let inside = |base: &u8| counts[usize::from(*base)..][..WINDOW.into()].iter().sum::<u32>();
        (0..=least[2 * lane] as u8).max_by_key(inside).unwrap_or(0)
    })
}

/// Multiplies all of `left` by some runs of `strips`, which have `all_runs`.
#[inline(never)]
pub(crate) fn multiply<D: FloatDot>(
    left: Left<D>,
    (strips, runs): (&[&[u8]], Range<usize>),
    (all_runs, pool): (usize, &[Escape]),
    wide: &mut [f32],
    sums: Sums,
) {
    D::Isa::enter(
        #[inline(always)]
        || {
            for (first, strips) in (0..).step_by(2 * LANES).zip(strips.chunks(2)) {
                let mut both = [
                    LosslessStrip::new(strips[0], 2, runs.start..all_runs, pool),
                    LosslessStrip::new(strips[strips.len() - 1], 2, runs.start..all_runs, pool),
                ];
                narrow::multiply(
                    &left,
                    0..runs.len(),
                    &mut both,
                    wide,
                    Sums { values: &mut sums.values[first..], ..sums },
                );
            }
        },
    );
}

#[inline(always)]
pub(crate) fn read_row<D: FloatDot>(strip: &[u8], (runs, pool): (usize, &[Escape]), lane: usize, out: &mut [f32]) {
    let mut strip = LosslessStrip::<D>::new(strip, 1, 0..runs, pool);
    for out in out.chunks_mut(LANES) {
        let pairs = strip.next().map(|line| line.to_array()[lane]);
        D::V::widen(bytemuck::cast_slice(&pairs)).store(out);
    }
}

impl<'a, D: FloatDot> LosslessStrip<'a, D> {
    /// `runs` end with the strip's last.
    #[inline(always)]
    fn new(strip: &'a [u8], together: usize, runs: Range<usize>, pool: &'a [Escape]) -> Self {
        let mut stream = Stream::new(strip, together);
        let front = first_run_at(runs.end);
        let (header, counts) = stream.take(front, front / LINE_BYTES).split_at(size_of::<Header>());
        stream.take(runs.start * RUN_BYTES, 0);
        let header: &Header = bytemuck::from_bytes(header);
        let (passed, counts) = bytemuck::cast_slice::<_, u16>(counts).split_at(runs.start);
        let first = header.first_escape as usize + passed.iter().map(|&count| usize::from(count)).sum::<usize>();
        let lanes = const {
            let (mut lanes, mut byte) = ([0; LINE_BYTES], 0);
            while byte < LINE_BYTES {
                lanes[byte] = lane_of(value_of(byte)) as u8;
                byte += 1;
            }
            lanes
        };
        let bases = D::V::from_bytes(&lanes).look_up(header.bases);
        Self { stream, bases, counts: counts.iter(), escapes: &pool[first..], dot: PhantomData }
    }

    /// The next run as if it had no escapes, and those that it has.
    #[inline(always)]
    fn unpatched(&mut self) -> ([D::V; 8], &'a [Escape]) {
        let (run, mut lines) = (self.stream.take(RUN_BYTES, RUN_BYTES / LINE_BYTES), [D::V::splat(0.0); 8]);
        for pair in 0..4 {
            let nibbles = D::V::from_bytes(&run[nibbles_line(pair) * LINE_BYTES..]).shift_right(pair % 2 * 4);
            // No byte's sum carries into the next.
            let highs = nibbles.and(D::V::bits(0x0f0f_0f0f)).look_up(HIGH_BYTES).add_whole(self.bases);
            [lines[2 * pair], lines[2 * pair + 1]] =
                D::V::from_bytes(&run[lows_line(pair) * LINE_BYTES..]).interleave(highs);
        }
        let escapes;
        (escapes, self.escapes) = self.escapes.split_at(self.counts.next().map_or(0, |&count| count.into()));
        (lines, escapes)
    }
}

#[inline(always)]
fn patch(run: &mut [f32], escapes: &[Escape]) {
    let values: &mut [[u8; 2]] = &mut bytemuck::cast_slice_mut(run)[..RUN_VALUES];
    for &[at, high] in escapes {
        values[usize::from(at)][1] = high;
    }
}

impl<D: FloatDot> Narrow for LosslessStrip<'_, D> {
    type Dot = D;

    #[inline(always)]
    fn next(&mut self) -> [D::V; 8] {
        let (mut lines, escapes) = self.unpatched();
        if !escapes.is_empty() {
            let mut all = [[0.0; LANES]; 8];
            narrow::store(lines, all.as_flattened_mut());
            patch(all.as_flattened_mut(), escapes);
            for line in 0..8 {
                lines[line] = D::V::from_array(all[line]);
            }
        }
        lines
    }

    #[inline(always)]
    fn store_next(&mut self, out: &mut [f32]) {
        let (lines, escapes) = self.unpatched();
        narrow::store(lines, out);
        patch(out, escapes);
    }

    #[inline(always)]
    fn upcoming(&self, runs: usize) -> usize {
        self.stream.upcoming(runs * RUN_BYTES)
    }
}
