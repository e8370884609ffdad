//! The least that a kernel has to do, to set its time against.

use plimsoll_graph::{Graph, Op, Tensor, WeightId};
use plimsoll_planner::Sizing;
use plimsoll_scheduler::BLOCK_TOKENS;

/// A node's arithmetic and its memory traffic, for the last `rows` tokens of a sequence of `length`.
pub fn work(graph: &Graph, node: usize, (length, rows): (usize, usize), sizing: &dyn Sizing) -> (f64, f64) {
    let node = &graph.nodes[node];
    let row = |tensor: &Tensor| tensor.width * sizing.element_bytes(tensor.element) as usize;
    let activations = rows * node.inputs.iter().fold(row(&node.output), |sum, &input| sum + row(&graph[input]));
    let size = |id: WeightId| sizing.weight_bytes(&graph[id]) as usize;
    let (products, stored) = match node.op {
        Op::Linear(linear) => (rows * graph[linear.weight].parameters() as usize, size(linear.weight)),
        Op::Experts(experts) => {
            let count = graph[experts.down].experts;
            let each = (graph[experts.gate_up].parameters() + graph[experts.down].parameters()) as usize / count;
            // With even routing, this is the chance that no row picks a given expert.
            let unread = (1.0 - experts.picks as f64 / count as f64).max(0.0).powi(rows as i32);
            let stored = (size(experts.gate_up) + size(experts.down)) as f64;
            (rows * experts.picks * each, (stored * (1.0 - unread)).round() as usize)
        }
        Op::Attention(attention) => {
            let window = attention.window.unwrap_or(length);
            let pairs: usize = (length - rows + 1..=length).map(|seen| seen.min(window)).sum();
            let block = attention.heads.kv * sizing.head_block_bytes(attention) as usize;
            (2 * pairs * node.output.width, length.min(window + rows) * block / BLOCK_TOKENS)
        }
        // Each entry of the state is read by the key, renewed, and read by the query. It is loaded and stored once.
        Op::Delta(delta) => {
            let entries = delta.key_dim * delta.value_width();
            (3 * rows * entries, 2 * entries * size_of::<f32>())
        }
        _ => (0, 0),
    };
    (2.0 * products as f64, (activations + stored) as f64)
}
