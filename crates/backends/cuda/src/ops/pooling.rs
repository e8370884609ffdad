//! The row operators of towers and of models that pool. Their kernels are in `kernels/pooling.cu`.

use plimsoll_cuda_driver::{Device, DeviceSpan, Kernel, Result, args};
use plimsoll_graph::{Activation, AddRow, Elementwise, Graph, LayerNorm, Op, PoolMode, RowIndex, TensorId};

use super::rows::{activation_code, is_sigmoid, over_rows, over_table};
use super::{MOST_THREADS, Operand, RUN, Runner, WARP, over_runs};
use crate::kernels::POOLING;
use crate::layout::WeightLayout;

pub(crate) struct PoolingKernels {
    add_row: Kernel,
    layer_norm: Kernel,
    activate: Kernel,
    pool: Kernel,
}

impl PoolingKernels {
    pub fn are_used_by(graph: &Graph) -> bool {
        graph.nodes.iter().any(|node| match node.op {
            Op::AddRow(_) | Op::LayerNorm(_) | Op::Pool(_) | Op::Elementwise(Elementwise::Activate(_)) => true,
            Op::Gate(activation) => !is_sigmoid(activation),
            Op::Experts(op) => !op.is_gated(graph),
            _ => false,
        })
    }

    pub fn load(device: &dyn Device) -> Result<Self> {
        let kernel = |name| device.kernel(&POOLING, name);
        Ok(Self {
            add_row: kernel("add_row")?,
            layer_norm: kernel("layer_norm")?,
            activate: kernel("activate")?,
            pool: kernel("pool")?,
        })
    }
}

impl Runner<'_> {
    pub(super) fn add_row(&self, op: AddRow, x: Operand, out: Operand) -> Result<()> {
        let (table, values, rows) = (&self.plan.graph[op.table], self.weight(op.table), self.inputs.rows);
        let (stride, last_row) = (WeightLayout::of(table).stride, table.rows() - 1);
        let segments = (op.by == RowIndex::Segment).then_some(self.inputs.segments);
        self.device.launch(
            over_table(self.pooling_kernels().add_row, out),
            args![x.span, values, rows, segments, out.span, out.rows, out.width, stride, last_row],
        )
    }

    pub(super) fn layer_norm(&self, norm: LayerNorm, x: Operand, out: Operand) -> Result<()> {
        let (weight, bias) = (self.weight(norm.weight), norm.bias.map(|bias| self.weight(bias)));
        let launch = over_rows(self.pooling_kernels().layer_norm, out);
        self.device.launch(launch, args![x.span, weight, bias, out.span, out.width, norm.eps])
    }

    /// `ups` has rows as long as those of `x`.
    pub(super) fn activate(&self, how: Activation, x: Operand, ups: Option<DeviceSpan>, out: Operand) -> Result<()> {
        self.device.launch(
            over_runs(self.pooling_kernels().activate, out.rows, out.width),
            args![x.span, ups, out.span, out.width, x.width, activation_code(Some(how))],
        )
    }

    pub(super) fn pool_rows(&self, mode: PoolMode, x: Operand, out: TensorId) -> Result<()> {
        // As `kernels/pooling.cu` numbers them.
        let mode: u32 = match mode {
            PoolMode::First => 0,
            PoolMode::Last => 1,
            PoolMode::Max => 2,
            PoolMode::Mean => 3,
            PoolMode::SqrtMean => 4,
            PoolMode::WeightedMean => 5,
        };
        let ([rounded, precise], blocks) = (self.by_element(out), [self.tile.len(), x.width.div_ceil(WARP * RUN), 1]);
        self.device.launch(
            self.pooling_kernels().pool.over(blocks, MOST_THREADS),
            args![x.span, self.inputs.rows, self.picked(), rounded, precise, x.width, mode],
        )
    }

    fn pooling_kernels(&self) -> &PoolingKernels {
        self.kernels.pooling.as_ref().expect("the graph's were loaded")
    }
}
