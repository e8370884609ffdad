//! cuBLASLt and NCCL take memory when they first meet a size, so they meet every size before the last reading.

use std::iter::successors;

use plimsoll_cuda_driver::{Device, Result};
use plimsoll_graph::{Op, TensorId, WeightType};
use plimsoll_planner::{RankPlan, Region};
use plimsoll_scheduler::Step;

use crate::backend::batches;
use crate::inputs::Inputs;
use crate::layout::ALIGNMENT;
use crate::ops::{DeviceArenas, Kernels, Runner};
use crate::staging::Staging;

pub(crate) fn run(
    device: &dyn Device,
    kernels: &Kernels,
    plan: &RankPlan,
    arenas: DeviceArenas,
    inputs: &mut Inputs,
    staging: &mut Staging,
) -> Result<()> {
    let (limits, nodes) = (plan.limits, library_calls(plan));
    let doubling = successors(Some(1), |&rows| (rows < limits.tokens).then(|| limits.tokens.min(2 * rows)));
    let mut heights: Vec<usize> = batches(limits).chain(doubling).collect();
    heights.sort_unstable();
    heights.dedup();
    device.fill(arenas.activations, 0)?;
    for rows in heights {
        let picked = vec![0; rows.min(limits.tile_rows())];
        inputs.send(staging, &plan.cache.groups, (&Step::default(), &picked), None)?;
        // These nodes need nothing of a step but its height.
        inputs.tokens = rows;
        let runner = Runner { device, kernels, plan, arenas, inputs, tile: 0..picked.len() };
        nodes.iter().try_for_each(|&node| runner.run(node..node + 1))?;
    }
    device.finish()
}

/// One node for each kind of work that the model gives to cuBLASLt or NCCL. Alignments, too, decide how it is done.
fn library_calls(RankPlan { graph, activations, .. }: &RankPlan) -> Vec<usize> {
    let kind = |index: usize| {
        let node = &graph.nodes[index];
        let has_bias = match node.op {
            Op::Linear(op) | Op::Logits(op) if graph[op.weight].stored == WeightType::Bf16 => op.bias.is_some(),
            Op::AllReduce | Op::ReduceScatter { .. } | Op::AllGather { .. } => false,
            _ => return None,
        };
        let skew = |region: Region| region.offset % ALIGNMENT as u64;
        let tensor = |&id: &TensorId| (graph[id].width, graph[id].element, skew(activations.outputs[id.0]));
        let tensors: Vec<_> = node.inputs.iter().chain([&TensorId(index)]).map(tensor).collect();
        Some((node.op.kind(), has_bias, tensors, skew(activations.scratch[index])))
    };
    let mut seen = Vec::new();
    let is_new = |&index: &usize| kind(index).filter(|kind| !seen.contains(kind)).map(|new| seen.push(new)).is_some();
    (0..graph.nodes.len()).filter(is_new).collect()
}
