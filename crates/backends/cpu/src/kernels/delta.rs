//! The gated delta rule. A prompt takes the same steps as decoding, a token at a time, so chunking changes no bit.

use std::ops::Range;

use plimsoll_graph::{self as graph, Activation};
use plimsoll_planner::Strips;
use plimsoll_scheduler::Step;

use super::kv::KvPool;
use super::route::log_sigmoid;
use super::rows::{RmsNorm, gated};
use crate::grid::{Grid, carve, carved_bytes};
use crate::isa::{Isa, LANES, Vector};
use crate::pool::ThreadPool;

const _: () = assert!(Strips::COLUMNS == LANES);

/// A strip takes this many tokens in turn, so that it and their keys stay in the nearest cache.
const TILE_TOKENS: usize = 16;
/// Partial sums over a strip's rows, so that a multiply-add need not wait for the one before.
const CHAINS: usize = 4;
/// A state that decays faster is as good as gone, and would only fill with slow subnormals.
const LEAST_LOG_DECAY: f32 = -40.0;

#[derive(Clone, Copy)]
pub(crate) struct DeltaKernel<'a> {
    pub op: graph::Delta,
    pub node: usize,
    pub step: &'a Step,
    pub cache: KvPool<'a>,
    pub log_rate: &'a [f32],
    pub step_bias: &'a [f32],
    pub norm: RmsNorm<'a>,
    pub qkvz: Grid<'a>,
    pub ba: Grid<'a>,
    pub out: Grid<'a>,
}

/// What one token does to all the strips of a head.
#[derive(Clone, Copy, Default)]
struct DeltaUpdate<'a> {
    query: &'a [f32],
    key: &'a [f32],
    decay: f32,
    strength: f32,
}

/// A tile's queries and keys.
pub(crate) fn thread_bytes(op: graph::Delta) -> usize {
    carved_bytes::<f32>(TILE_TOKENS * 2 * op.key_dim)
}

impl DeltaKernel<'_> {
    pub fn run<I: Isa>(&self, pool: &ThreadPool, scratch: &mut [u8]) {
        let heads = self.op.heads.queries;
        pool.run_with(self.step.chunks.len() * heads, scratch, thread_bytes(self.op), |tasks, mut bytes| {
            let room = carve(&mut bytes, TILE_TOKENS * 2 * self.op.key_dim);
            for task in tasks {
                I::enter(
                    #[inline(always)]
                    || self.head::<I::V>(task / heads, task % heads, room),
                );
            }
        });
    }

    /// One chunk's tokens, through one value head.
    #[inline(always)]
    fn head<V: Vector>(&self, chunk: usize, head: usize, room: &mut [f32]) {
        let (op, chunks) = (self.op, &self.step.chunks);
        let (strips, [_, _, values, gates]) = (Strips::new(op, self.cache.layout.plane_bytes), op.columns(head));
        let first: usize = chunks[..chunk].iter().map(|chunk| chunk.tokens as usize).sum();
        let (end, outputs) = (first + chunks[chunk].tokens as usize, head * op.value_dim);
        for start in (first..end).step_by(TILE_TOKENS) {
            let (rows, mut tokens) = (start..end.min(start + TILE_TOKENS), [DeltaUpdate::default(); TILE_TOKENS]);
            for ((row, token), room) in rows.clone().zip(&mut tokens).zip(room.chunks_exact_mut(2 * op.key_dim)) {
                *token = self.token::<V>(row, head, room);
            }
            for strip in 0..strips.per_head {
                let (nth, columns) =
                    (head * strips.per_head + strip, strip * LANES..op.value_dim.min((strip + 1) * LANES));
                let (plane, len) = (self.cache.layout.plane(self.node, nth / strips.per_plane), op.key_dim * LANES);
                let (block, at) = (self.step.table(chunk, plane.group)[0], nth % strips.per_plane * len);
                // SAFETY: a state's block belongs to one sequence, and this task has its only chunk in this strip.
                let state = unsafe { self.cache.floats_mut(plane, block, at..at + len) };
                if start == first && chunks[chunk].position == 0 {
                    state.fill(0.0);
                }
                for (row, token) in rows.clone().zip(&tokens) {
                    // SAFETY: nothing writes the input, and these columns of this row belong to this task alone.
                    let (value, out) = unsafe {
                        (self.qkvz.part(row, shift(&columns, values)), self.out.part_mut(row, shift(&columns, outputs)))
                    };
                    token.advance(state.as_chunks_mut().0, V::load(value)).store(out);
                }
            }
            for row in rows {
                // SAFETY: as above.
                let (gates, out) = unsafe {
                    let whole = 0..op.value_dim;
                    (self.qkvz.part(row, shift(&whole, gates)), self.out.part_mut(row, shift(&whole, outputs)))
                };
                self.norm.apply_in_place::<V>(out);
                for (gates, out) in gates.chunks(LANES).zip(out.chunks_mut(LANES)) {
                    gated(Activation::Silu, V::load(gates), V::load(out)).store(out);
                }
            }
        }
    }

    #[inline(always)]
    fn token<'r, V: Vector>(&self, row: usize, head: usize, room: &'r mut [f32]) -> DeltaUpdate<'r> {
        let (dim, [queries, keys, ..]) = (self.op.key_dim, self.op.columns(head));
        // SAFETY: nothing writes the inputs.
        let (x, ba) = unsafe { (self.qkvz.row(row), self.ba.row(row)) };
        let (query, key) = room.split_at_mut(dim);
        resize::<V>(&x[queries..][..dim], (dim as f32).sqrt().recip(), query);
        resize::<V>(&x[keys..][..dim], 1.0, key);
        let (b, a) = (ba[head], ba[self.op.heads.queries + head]);
        let log_decay = self.log_rate[head].exp() * log_sigmoid(-(a + self.step_bias[head]));
        DeltaUpdate { query, key, decay: log_decay.max(LEAST_LOG_DECAY).exp(), strength: log_sigmoid(b).exp() }
    }
}

impl DeltaUpdate<'_> {
    /// Writes the token into a strip, and gives what its query then reads there.
    #[inline(always)]
    fn advance<V: Vector>(&self, state: &mut [[f32; LANES]], value: V) -> V {
        let (decay, zeros) = (V::splat(self.decay), [V::splat(0.0); CHAINS]);
        let ((lines, last_lines), (keys, last_keys)) =
            (state.as_chunks_mut::<CHAINS>(), self.key.as_chunks::<CHAINS>());
        let (queries, last_queries) = self.query.as_chunks::<CHAINS>();

        let mut known = zeros;
        for (lines, keys) in lines.iter().zip(keys) {
            for chain in 0..CHAINS {
                known[chain] = V::from_array(lines[chain]).mul_add(V::splat(keys[chain]), known[chain]);
            }
        }
        for (&line, &key) in last_lines.iter().zip(last_keys) {
            known[0] = V::from_array(line).mul_add(V::splat(key), known[0]);
        }

        let (change, mut read) = ((value - total(known) * decay) * V::splat(self.strength), zeros);
        for ((lines, keys), queries) in lines.iter_mut().zip(keys).zip(queries) {
            for chain in 0..CHAINS {
                let line = renew(&mut lines[chain], decay, keys[chain], change);
                read[chain] = line.mul_add(V::splat(queries[chain]), read[chain]);
            }
        }
        for ((line, &key), &query) in last_lines.iter_mut().zip(last_keys).zip(last_queries) {
            read[0] = renew(line, decay, key, change).mul_add(V::splat(query), read[0]);
        }
        total(read)
    }
}

#[inline(always)]
fn renew<V: Vector>(line: &mut [f32; LANES], decay: V, key: f32, change: V) -> V {
    let renewed = change.mul_add(V::splat(key), V::from_array(*line) * decay);
    *line = renewed.to_array();
    renewed
}

#[inline(always)]
fn total<V: Vector>([a, b, c, d]: [V; CHAINS]) -> V {
    (a + b) + (c + d)
}

/// Gives `out` the direction of `x`, at this length.
#[inline(always)]
fn resize<V: Vector>(x: &[f32], length: f32, out: &mut [f32]) {
    let factor = V::splat(length / (super::rows::squares::<V>(x) + graph::Delta::LENGTH_EPS).sqrt());
    for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
        (V::load(x) * factor).store(out);
    }
}

fn shift(columns: &Range<usize>, by: usize) -> Range<usize> {
    columns.start + by..columns.end + by
}
