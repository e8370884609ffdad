//! What adapters add to the output of an embedding or a linear layer, once that is written.

use bytemuck::NoUninit;
use plimsoll_cuda_driver::{Arg, Device, Kernel, Result, args};
use plimsoll_graph::{Graph, Node, Op, TensorId};
use plimsoll_planner::StepLimits;

use super::{Runner, WARP, part};
use crate::kernels::ADAPTERS;
use crate::layout::{ALIGNMENT, WORD, padded_depth};

/// As in `kernels/adapters.cu`.
const ADAPTER_WARPS: usize = 4;
/// For each row and section. A graph launches them all even in a step with no adapter, so a head must not have thousands.
const MOST_BLOCKS: usize = 32;

pub(crate) struct AdapterKernels {
    shrink: Kernel,
    look_up: Kernel,
    expand: Kernel,
}

/// As in `kernels/adapters.cu`.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct AdaptedLayer {
    slot_bytes: u64,
    first_section: u32,
    low_stride: u32,
}

/// For `A·x`. It comes before the operator's own, whose size decides how sums are split and so must stay as it is.
pub(crate) fn scratch(graph: &Graph, node: &Node, limits: StepLimits) -> usize {
    graph.adapters.as_ref().zip(graph.sections_of(&node.op)).map_or(0, |(slots, own)| {
        let stride = slots.sections[own.clone()].iter().map(|section| padded_depth(section.rank_max)).max();
        (limits.rows(node.output.rows) * own.len() * stride.unwrap_or(0) * WORD).next_multiple_of(ALIGNMENT)
    })
}

impl AdapterKernels {
    pub fn load(device: &dyn Device) -> Result<Self> {
        let load = |name| device.kernel(&ADAPTERS, name);
        Ok(Self { shrink: load("adapter_shrink")?, look_up: load("adapter_look_up")?, expand: load("adapter_expand")? })
    }
}

impl Runner<'_> {
    pub(super) fn add_adapters(&self, index: usize) -> Result<()> {
        let (plan, node, kernels) = (self.plan, &self.plan.graph.nodes[index], &self.kernels.adapters);
        let (Some(row_slots), Some(all), Some(own)) =
            (self.inputs.adapters, &plan.graph.adapters, plan.graph.sections_of(&node.op))
        else {
            return Ok(());
        };
        let (sections, out) = (&all.sections[own.clone()], self.tensor(TensorId(index)));
        let rank_max = sections.iter().map(|section| section.rank_max).max().unwrap_or(0);
        let widest = sections.iter().map(|section| section.outputs.rows.padded).max().unwrap_or(0);
        let layer = AdaptedLayer {
            slot_bytes: plan.adapter_slot(0).bytes,
            first_section: own.start as u32,
            low_stride: padded_depth(rank_max) as u32,
        };
        let slots = part(self.arenas.weights, plan.adapters);
        let lows = part(self.arenas.activations, plan.activations.scratch[index]).first(scratch(
            &plan.graph,
            node,
            plan.limits,
        ));
        let picked = matches!(node.op, Op::Logits(_)).then(|| self.picked());
        let (inputs, stride) = (sections[0].inputs, padded_depth(sections[0].inputs.padded));
        let over = |kernel: Kernel, blocks: usize| {
            kernel.over([out.rows, sections.len(), blocks.min(MOST_BLOCKS)], ADAPTER_WARPS * WARP)
        };
        match node.inputs.first().map(|&x| self.tensor(x)) {
            Some(x) => self.device.launch(
                over(kernels.shrink, rank_max.div_ceil(ADAPTER_WARPS)),
                args![slots, row_slots, picked, x.span, lows, Arg::of(&layer), x.width, inputs.len, stride],
            )?,
            None => {
                let (rows, drawn) = (self.inputs.rows, self.inputs.drawn);
                self.device.launch(
                    kernels.look_up.over([out.rows, 1, 1], WARP),
                    args![slots, row_slots, rows, drawn, lows, Arg::of(&layer), inputs.start, inputs.len, stride],
                )?;
            }
        }
        let [rounded, precise] = self.by_element(TensorId(index));
        self.device.launch(
            over(kernels.expand, widest.div_ceil(ADAPTER_WARPS * WARP)),
            args![slots, row_slots, picked, lows, rounded, precise, Arg::of(&layer), out.width],
        )
    }
}
