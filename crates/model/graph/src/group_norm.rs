//! The RMS norm of groups of heads. Ranks divide the heads, so several may each hold a piece of one group.

use std::ops::Range;

use crate::{Graph, Split, WeightId};

/// The first columns of the input are laid out as the weight's parts, of which there are one or two. Each part has
/// `groups` equal groups, which are normalised apart and multiplied by the weight. Any later columns stay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupNorm {
    pub weight: WeightId,
    pub eps: f32,
    pub groups: usize,
    /// Of a whole group in each part.
    widths: [usize; 2],
}

/// What one rank has of one part: `count` pieces side by side, each of its own group.
#[derive(Clone, Copy, Debug, Default)]
pub struct GroupPieces {
    pub first_column: usize,
    pub columns: usize,
    /// The groups are counted through the parts.
    pub first_group: usize,
    pub count: usize,
    /// A piece's share of its group's mean square is its sum of squares over this.
    pub divisor: usize,
}

impl GroupNorm {
    /// For a whole graph.
    pub fn new(graph: &Graph, weight: WeightId, groups: usize, eps: f32) -> Self {
        let parts = &graph[weight].parts;
        assert!(parts.len() <= 2 && parts.iter().all(|part| part.rows.len.is_multiple_of(groups)));
        Self { weight, eps, groups, widths: [0, parts.len() - 1].map(|part| parts[part].rows.len / groups) }
    }

    /// Those of all its parts.
    pub fn all_groups(self, graph: &Graph) -> usize {
        self.groups * graph[self.weight].parts.len()
    }

    /// Whether the ranks must add up their [`crate::Op::MeanSquares`].
    pub fn spans_ranks(self, graph: &Graph) -> bool {
        graph[self.weight].parts.iter().zip(self.widths).any(|(part, width)| part.rows.padded < width)
    }

    /// For each part. Heads that are only padding have no piece, and their zeros stay.
    pub fn pieces(self, graph: &Graph) -> [GroupPieces; 2] {
        let mut pieces = [GroupPieces::default(); 2];
        for (index, (first_column, part)) in crate::stacked(&graph[self.weight].parts).enumerate() {
            let (rows, width) = (part.rows, self.widths[index]);
            let copies = match rows.split {
                Split::Keys(heads) if self.spans_ranks(graph) => (graph.ranks / heads.kv).max(1),
                _ => 1,
            };
            let (columns, first_group) = (rows.padded.min(width), index * self.groups + rows.start / width);
            let (count, divisor) = (rows.len.div_ceil(columns), width * copies);
            pieces[index] = GroupPieces { first_column, columns, first_group, count, divisor };
        }
        pieces
    }
}

impl GroupPieces {
    /// Each piece's group and columns.
    pub fn each(self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let start = move |piece: usize| self.first_column + piece * self.columns;
        (0..self.count).map(move |piece| (self.first_group + piece, start(piece)..start(piece + 1)))
    }
}
