//! The gated delta rule, whose state is in planes of the cache.

use bytemuck::NoUninit;
use plimsoll_cuda_driver::{Arg, Result, args};
use plimsoll_graph::Delta;
use plimsoll_planner::Strips;

use super::{Operand, Runner, WARP};

/// The rows of a strip that a warp's registers hold.
pub(super) const MOST_KEY_DIM: usize = 128;
const BLOCK_WARPS: usize = 4;

/// `Delta` in `kernels/delta.cu`.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct DeltaArgs {
    sizes: [u32; 6],
    length_eps: f32,
}

impl Runner<'_> {
    pub(super) fn delta(&self, node: usize, op: Delta, [x, ba]: [Operand; 2], out: Operand) -> Result<()> {
        let (strips, planes, heads) =
            (Strips::new(op, self.plan.cache.plane_bytes), self.planes(node), op.heads.queries);
        let sizes = [op.heads.kv, heads, op.key_dim, op.value_dim, strips.per_head, strips.per_plane];
        let shape = DeltaArgs { sizes: sizes.map(|size| size as u32), length_eps: Delta::LENGTH_EPS };
        let grid = |first, warps: usize| [first, warps.div_ceil(BLOCK_WARPS), 1];
        self.device.launch(
            self.kernels.delta_rule.over(grid(self.inputs.chunks, heads * strips.per_head), BLOCK_WARPS * WARP),
            args![
                x.span,
                ba.span,
                self.weight(op.log_rate),
                self.weight(op.step_bias),
                out.span,
                self.arenas.cache,
                self.inputs.rows,
                self.inputs.tables,
                Arg::of(&planes),
                Arg::of(&shape),
                out.rows - self.inputs.chunks,
            ],
        )?;
        let is_f16 = u32::from(self.is_f16(op.norm.weight));
        self.device.launch(
            self.kernels.gate_heads.over(grid(out.rows, heads), BLOCK_WARPS * WARP),
            args![x.span, self.weight(op.norm.weight), out.span, Arg::of(&shape), op.norm.eps, op.norm.offset, is_f16],
        )
    }
}
