//! The RMS norm of groups of heads, of which this rank may have only pieces.

use plimsoll_cuda_driver::{Arg, DeviceSpan, Result, args};
use plimsoll_graph::GroupNorm;

use super::{MOST_THREADS, Operand, RUN, Runner, WARP};

impl Runner<'_> {
    /// `means` are the groups' mean squares, where those span ranks.
    pub(super) fn group_norm(&self, op: GroupNorm, x: Operand, means: Option<Operand>, out: Operand) -> Result<()> {
        self.bring(x, out)?;
        self.over_groups(op, out, means.map(|means| means.span), None)
    }

    pub(super) fn mean_squares(&self, op: GroupNorm, x: Operand, out: Operand) -> Result<()> {
        self.over_groups(op, x, None, Some(out.span))
    }

    fn over_groups(
        &self,
        op: GroupNorm,
        x: Operand,
        means: Option<DeviceSpan>,
        shares: Option<DeviceSpan>,
    ) -> Result<()> {
        let (graph, is_f16) = (&self.plan.graph, u32::from(self.is_f16(op.weight)));
        let parts = op.pieces(graph);
        let threads = parts[0].columns.div_ceil(RUN).next_multiple_of(WARP).min(MOST_THREADS);
        let [first, second] =
            parts.map(|it| [it.first_column, it.columns, it.first_group, it.count, it.divisor].map(|size| size as u32));
        self.device.launch(
            self.kernels.group_norm.over([x.rows, op.all_groups(graph), 1], threads),
            args![
                x.span,
                self.weight(op.weight),
                means,
                shares,
                Arg::of(&first),
                Arg::of(&second),
                x.width,
                op.eps,
                is_f16
            ],
        )
    }
}
