//! Which kernel runs which nodes. Only the plan can join two nodes whose outputs are both kept, because whether that is
//! safe depends on where it has put them.

use plimsoll_graph::{Elementwise, Graph, Norm, Op, TensorId};

use crate::{Region, Sizing};

/// What a back end is to run next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelCall {
    Node(usize),
    AddWithNorm(AddWithNorm),
}

/// A sum and the norm that follows it. The kernel must read each row of the terms before it writes that row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddWithNorm {
    pub terms: [TensorId; 2],
    pub sum: TensorId,
    pub norm: Norm,
    pub normed: TensorId,
    /// The terms are dead by the norm, so its output may lie over one. That is harmless row for row, and in a step too
    /// short to reach from one to the other.
    pub(crate) rows_max: usize,
}

impl AddWithNorm {
    /// For each node, the pair that starts there.
    pub(crate) fn find(graph: &Graph, outputs: &[Region], sizing: &dyn Sizing) -> Vec<Option<Self>> {
        let pair = |index: usize| {
            let (add, next) = (&graph.nodes[index], graph.nodes.get(index + 1)?);
            let (sum, normed) = (TensorId(index), TensorId(index + 1));
            let (Op::Elementwise(Elementwise::Add), &Op::Norm(norm)) = (&add.op, &next.op) else { return None };
            let terms = [add.inputs[0], add.inputs[1]];
            let row_bytes = add.output.width as u64 * sizing.element_bytes(add.output.element);
            let rows_max = rows_apart(terms.map(|term| outputs[term.0].offset), outputs[normed.0].offset, row_bytes);
            (sizing.fusions().add_with_norm && next.inputs == [sum]).then_some(Self {
                terms,
                sum,
                norm,
                normed,
                rows_max,
            })
        };
        (0..graph.nodes.len()).map(pair).collect()
    }
}

/// How many rows can be written at `output` before a different row of a term is in the way.
fn rows_apart(terms: [u64; 2], output: u64, row_bytes: u64) -> usize {
    let distances = terms.into_iter().map(|term| term.abs_diff(output)).filter(|&distance| distance > 0);
    distances.min().map_or(usize::MAX, |distance| (distance / row_bytes) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_term_at_another_offset_limits_the_rows() {
        assert_eq!(rows_apart([640, 640], 640, 100), usize::MAX);
        assert_eq!(rows_apart([640, 0], 640, 100), 6);
        assert_eq!(rows_apart([0, 896], 640, 100), 2);
        assert_eq!(rows_apart([0, 704], 640, 100), 0);
    }
}
