//! Routing and experts. Grids are as large as the worst routing needs, so the host waits for nothing.

use bytemuck::NoUninit;
use plimsoll_cuda_driver::{Arg, DeviceSpan, Result, args};
use plimsoll_graph::{Experts, Graph, Grouped, Route, Scoring};

use super::linear::copy_bytes;
use super::product::{GROUP_BYTES, Height, MatrixProduct, Sorted};
use super::{Operand, Runner, WARP, over_runs};
use crate::inputs::TokenRow;
use crate::layout::{BF16, Scratch, WORD, WeightLayout};

/// Each expert's weights are read once for each tile of tokens.
const TILE_TOKENS: usize = 2048;
/// A tile this small, or with this few picks for each expert, is bound by the weights' bandwidth.
const FEW_TOKENS: usize = 64;
const FEW_PICKS: usize = 8;
const MOST_SORT_THREADS: usize = 1024;

/// `Route` in `kernels/experts.cu`.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Routing {
    routed: u32,
    chosen: u32,
    shared: u32,
    groups: u32,
    kept: u32,
    divisor: Divisor,
    scale: f32,
}

/// Whose scores are summed, to divide the picks' by.
#[derive(Clone, Copy, NoUninit)]
#[repr(u32)]
enum Divisor {
    Picks,
    All,
    None,
}

/// Any padded copy of a tile; its picks in order, and their groups; and their gated values and outputs.
pub(crate) fn scratch(graph: &Graph, op: Experts, tokens: usize) -> [usize; 5] {
    let (tokens, down) = (tokens.min(TILE_TOKENS), &graph[op.down]);
    let (copy, picks) = (copy_bytes(&graph[op.gate_up], tokens, false), tokens * op.picks);
    let groups = most_groups(down.experts, picks, Height::Few as usize) * GROUP_BYTES;
    [copy, picks * WORD, groups, picks * WeightLayout::of(down).stride * BF16, picks * down.rows() * BF16]
}

/// At worst, each expert's last group has one row.
fn most_groups(experts: usize, picks: usize, height: usize) -> usize {
    (picks + experts.min(picks) * (height - 1)) / height
}

impl Runner<'_> {
    pub(super) fn route(&self, op: Route, logits: Operand, out: Operand) -> Result<()> {
        let [routed, chosen, shared] = [logits.width - op.shared, op.chosen, op.shared].map(|count| count as u32);
        let plain = Routing { routed, chosen, shared, groups: 1, kept: 1, divisor: Divisor::Picks, scale: 1.0 };
        let (tables, routing) = match op.scoring {
            Scoring::Softmax { renormalise: true } => ([None; 2], plain),
            Scoring::Softmax { renormalise: false } => ([None; 2], Routing { divisor: Divisor::All, ..plain }),
            Scoring::Sigmoid { bias, scale, learned_scale } => {
                ([Some(bias), Some(learned_scale)], Routing { scale, ..plain })
            }
            Scoring::Grouped(Grouped { bias, groups, kept, renormalise, scale }) => {
                let divisor = if renormalise { Divisor::Picks } else { Divisor::None };
                ([Some(bias), None], Routing { groups: groups as u32, kept: kept as u32, divisor, scale, ..plain })
            }
        };
        let [bias, learned] = tables.map(|table| table.map(|table| self.weight(table)));
        let launch = self.kernels.route.over([out.rows, 1, 1], WARP);
        self.device.launch(launch, args![logits.span, bias, learned, out.span, Arg::of(&routing)])
    }

    pub(super) fn experts(&self, op: Experts, inputs: [Operand; 2], out: Operand, room: Scratch) -> Result<()> {
        (0..out.rows).step_by(TILE_TOKENS).try_for_each(|first| {
            let tile = first..out.rows.min(first + TILE_TOKENS);
            let rows = self.inputs.rows.part(first * size_of::<TokenRow>(), tile.len() * size_of::<TokenRow>());
            self.experts_tile(op, inputs.map(|input| input.part(tile.clone())), rows, out.part(tile), Scratch(room.0))
        })
    }

    fn experts_tile(
        &self,
        op: Experts,
        [x, routes]: [Operand; 2],
        rows: DeviceSpan,
        out: Operand,
        mut room: Scratch,
    ) -> Result<()> {
        let (graph, tokens, count) = (&self.plan.graph, out.rows, out.rows * op.picks);
        let [copy, order, groups, gated, outputs] = scratch(graph, op, tokens).map(|bytes| room.take(bytes));
        let x = self.operand(x, None, copy, WeightLayout::of(&graph[op.gate_up]))?;

        let experts = graph[op.down].experts;
        let height = if tokens <= FEW_TOKENS || count <= FEW_PICKS * experts { Height::Few } else { Height::Many };
        let most = most_groups(experts, count, height as usize);
        let groups = groups.first(most * GROUP_BYTES);
        let picks = [op.first_pick, op.picks, routes.width / 2].map(|count| count as u32);
        self.device.launch(
            self.kernels.sort_picks.over([1, 1, 1], count.max(experts).next_multiple_of(WARP).min(MOST_SORT_THREADS)),
            args![routes.span, rows, order, groups, Arg::of(&picks), tokens, experts, height as usize, most],
        )?;

        let sorted = |sources, targets| Some(Sorted { groups, sources, targets, picks: op.picks });
        let [up_bias, bias] = [0, 1].map(|role| op.biases.map(|biases| biases[role]));
        let up = MatrixProduct {
            x,
            rows: count,
            weight: op.gate_up,
            gate: Some(op.activation),
            bias: up_bias,
            added: None,
            out: gated,
            stride: WeightLayout::of(&graph[op.down]).stride,
            precise: false,
            sorted: sorted(Some(order), None),
        };
        let sorted = sorted(None, Some(order));
        self.multiply(up, height, 1)?;
        let down = WeightLayout::of(&graph[op.down]);
        if down.rotated.is_some() {
            self.rotate(Operand { span: gated, rows: count, width: down.stride }, None, gated, down)?;
        }
        self.multiply(
            MatrixProduct {
                x: gated,
                weight: op.down,
                gate: None,
                bias,
                out: outputs,
                stride: out.width,
                sorted,
                ..up
            },
            height,
            1,
        )?;
        self.device.launch(
            over_runs(self.kernels.mix_picks, tokens, out.width),
            args![
                outputs,
                routes.span,
                op.scales.map(|id| self.weight(id)),
                rows,
                out.span,
                Arg::of(&picks),
                out.width
            ],
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_groups_hold_every_routing_and_the_worst_fills_them() {
        for picks in 0..70_usize {
            let routings = (0..=picks).flat_map(|a| (0..=picks - a).map(move |b| [a, b, picks - a - b]));
            let groups = routings.map(|counts| counts.iter().map(|count| count.div_ceil(16)).sum());
            assert_eq!(groups.max(), Some(most_groups(3, picks, 16)));
        }
    }
}
