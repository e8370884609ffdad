//! The adapters in a test graph's slots, and which sequence gets which.

use plimsoll_graph::{Graph, LowRankPair, Section};

/// For each slot, its pair for each section. They differ in rank and scale, and leave some sections alone.
pub fn random_adapters(graph: &Graph) -> Vec<Vec<Option<LowRankPair>>> {
    let Some(slots) = &graph.adapters else { return Vec::new() };
    let pair = |slot: usize, index: usize, &Section { rank_max, .. }: &Section| {
        let rank = [rank_max, rank_max.min(3), rank_max, rank_max / 2, 0][(index + 2 * slot) % 5];
        let tensors = ["a", "b"].map(|role| format!("adapter{slot}.{index}.{role}"));
        (rank > 0).then_some(LowRankPair { tensors, rank, scale: 0.4 + 0.1 * (index % 3) as f32 })
    };
    let adapter = |slot| slots.sections.iter().enumerate().map(|(index, section)| pair(slot, index, section)).collect();
    (0..slots.count).map(adapter).collect()
}

/// It goes by a sequence's length, so that the reference and a back end agree with no word between them.
pub(crate) fn slot_of(tokens: usize, slots: usize) -> Option<usize> {
    (tokens % (slots + 1)).checked_sub(1)
}
