//! The elementwise operators. Their kernels are in `kernels/rows.cu`.

use plimsoll_cuda_driver::{Device, Kernel, Result, args};
use plimsoll_graph::{Elementwise, Factor, TensorId};

use super::{MOST_THREADS, Operand, RUN, Runner, WARP, over_runs};
use crate::kernels::ROWS;

pub(crate) struct ElementwiseKernels {
    scale_and_add: Kernel,
    sigmoid_gate: Kernel,
    multiply: Kernel,
}

impl ElementwiseKernels {
    pub fn load(device: &dyn Device) -> Result<Self> {
        let kernel = |name| device.kernel(&ROWS, name);
        Ok(Self {
            scale_and_add: kernel("scale_and_add")?,
            sigmoid_gate: kernel("sigmoid_gate")?,
            multiply: kernel("multiply")?,
        })
    }
}

impl Runner<'_> {
    pub(super) fn elementwise(&self, op: Elementwise, inputs: &[TensorId], out: Operand) -> Result<()> {
        let x = self.tensor(inputs[0]);
        match op {
            Elementwise::Add => self.scale_and_add(x, Factor::Constant(1.0), Some(self.tensor(inputs[1])), out),
            Elementwise::Multiply => {
                let launch = over_runs(self.kernels.elementwise.multiply, out.rows, out.width);
                self.device.launch(launch, args![x.span, self.tensor(inputs[1]).span, out.span, out.width])
            }
            Elementwise::Scale(factor) => self.scale_and_add(x, factor, None, out),
            Elementwise::Activate(activation) => self.activate(activation, x, None, out),
            Elementwise::Clamp(bounds) => self.clamp(bounds, x, out),
            Elementwise::SigmoidGate => self.sigmoid_gate(x, inputs[1], out),
        }
    }

    fn sigmoid_gate(&self, x: Operand, gate: TensorId, out: Operand) -> Result<()> {
        let [gates, row_gates] = self.by_element(gate);
        let launch = over_runs(self.kernels.elementwise.sigmoid_gate, out.rows, out.width);
        self.device.launch(launch, args![x.span, gates, row_gates, out.span, out.width])
    }

    fn scale_and_add(&self, x: Operand, factor: Factor, added: Option<Operand>, out: Operand) -> Result<()> {
        let (factor, learned) = match factor {
            Factor::Constant(factor) => (factor, None),
            Factor::Learned(table) => (1.0, Some(self.weight(table))),
        };
        let count = out.rows * out.width;
        let threads = count.div_ceil(RUN).next_multiple_of(WARP).min(MOST_THREADS);
        self.device.launch(
            self.kernels.elementwise.scale_and_add.over([count.div_ceil(threads * RUN), 1, 1], threads),
            args![x.span, learned, added.map(|added| added.span), out.span, count as u64, factor],
        )
    }
}
