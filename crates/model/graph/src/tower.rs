//! A vision tower: a program that makes a media row for each image token, and the operators that only images need.
//!
//! A tower's step has whole crops. A crop's tokens are in reading order, and so are the patches of each token. So the
//! patches that merge into a token are neighbouring rows.

use std::ops::Range;

use crate::{Drafter, Graph, Node, Op, Program, ProgramKind, TensorId, Weight, WeightId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tower {
    /// The pixels on a side of a patch.
    pub patch_size: usize,
    /// The patches on a side of a token.
    pub merge_size: usize,
    /// Of a media row: the embedding, and then any deep features.
    pub width: usize,
    /// Whether the decoder rotates by time, row and column, so that a token's positions are not its cache index.
    pub has_three_axes: bool,
    /// Whether an image's tokens see one another in the decoder, so that they must be in one chunk.
    pub has_spans: bool,
    /// What [`crate::Op::Embed`] looks up for a media row.
    pub stand_in_token: u32,
    pub pixels: PixelScale,
    /// The graph's first weights are the tower's, and this is their count.
    pub weights: usize,
}

/// A byte of a channel becomes `byte · factor + offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PixelScale {
    pub factors: [f32; 3],
    pub offsets: [f32; 3],
}

/// The order of a patch's values in its row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchLayout {
    /// By channel, frame, row and column. Every frame is the same picture.
    Planar { frames: usize },
    /// By row, column and channel.
    Interleaved,
}

/// Adds to each patch a learned vector for its place in its crop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddPlace {
    pub table: WeightId,
    pub by: PlaceTable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlaceTable {
    /// A square grid in reading order. It is stretched over the crop, corner on corner, and interpolated bilinearly.
    Grid { side: usize },
    /// `len` rows for the columns of patches, then as many for their rows. The last of each serves for any later one.
    Axes { len: usize },
}

/// One row for each token, from the rows of its patches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Merge {
    /// They are side by side.
    Concatenate,
    Mean(PatchMean),
}

/// The steps after the mean come in the order of the fields, with nothing rounded between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PatchMean {
    pub factor: f32,
    /// Two tables: the first is subtracted, and the second multiplies.
    pub standardise: Option<[WeightId; 2]>,
    /// The epsilon of an RMS norm that has no weights.
    pub norm: Option<f32>,
}

/// Puts some columns of a token's media row into its row of the input. A token that has none stays as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Media {
    pub first_column: usize,
    /// Whether they are added to the row, in place of replacing it.
    pub adds: bool,
}

impl Tower {
    pub fn token_patches(&self) -> usize {
        self.merge_size * self.merge_size
    }

    /// The row and the column of a crop's `nth` patch, where the crop is `columns` patches wide.
    #[inline]
    pub fn place(&self, nth: usize, columns: usize) -> [usize; 2] {
        let (side, across) = (self.merge_size, columns / self.merge_size);
        let (token, within) = (nth / self.token_patches(), nth % self.token_patches());
        [token / across * side + within / side, token % across * side + within % side]
    }
}

impl PatchLayout {
    pub fn width(self, patch_size: usize) -> usize {
        3 * patch_size * patch_size * if let Self::Planar { frames } = self { frames } else { 1 }
    }
}

impl PlaceTable {
    pub fn rows(self) -> usize {
        match self {
            Self::Grid { side } => side * side,
            Self::Axes { len } => 2 * len,
        }
    }
}

impl Graph {
    /// It comes first. Its result is what a back end copies to the crops' media rows, and every rank has it whole.
    pub fn tower_program(&self) -> Option<&Program> {
        self.programs.first().filter(|program| program.kind == ProgramKind::Tower)
    }

    /// Empty with no tower.
    pub fn tower_nodes(&self) -> Range<usize> {
        self.tower_program().map_or(0..0, |program| program.nodes.clone())
    }

    pub fn tower_weights(&self) -> &[Weight] {
        &self.weights[..self.tower.map_or(0, |tower| tower.weights)]
    }

    /// Makes all the weights so far the tower's.
    pub fn end_tower(&mut self) {
        assert!(self.is_in_tower());
        self.weights.iter_mut().for_each(|weight| weight.is_in_tower = true);
        self.tower = self.tower.map(|tower| Tower { weights: self.weights.len(), ..tower });
    }

    /// Puts the one program of `tower` before a whole, unfused model with no adapters. Each of `media` takes a tensor of the
    /// body, and all that read it then read the result.
    #[must_use]
    pub fn with_tower(self, tower: Graph, media: &[(TensorId, Media)]) -> Graph {
        assert!(self.ranks == 1 && self.fused.is_empty() && self.adapters.is_none() && self.tower.is_none());
        let added = tower.weights.len();
        let mut graph = Graph {
            vocab: self.vocab,
            declares_f16: self.declares_f16,
            draft_tokens: self.draft_tokens,
            drafter: self.drafter.map(|it| Drafter { first_weight: it.first_weight + added, ..it }),
            ..tower
        };
        graph.end_tower();
        graph.weights.extend(self.weights);
        let mut renumbered: Vec<TensorId> = Vec::with_capacity(self.nodes.len());
        for program in &self.programs {
            graph.begin(program.kind);
            for Node { op, inputs, output, .. } in &self.nodes[program.nodes.clone()] {
                let (mut op, inputs) = (op.clone(), Vec::from_iter(inputs.iter().map(|input| renumbered[input.0])));
                op.weights_mut().into_iter().for_each(|WeightId(id)| *id += added);
                let mut id = graph.push(&output.name, op, &inputs);
                for &(_, op) in media.iter().filter(|(after, _)| after.0 == renumbered.len()) {
                    id = graph.push(format!("{}.media", output.name), Op::Media(op), &[id]);
                }
                renumbered.push(id);
            }
        }
        graph
    }

    /// The text model alone, exactly as if it had been built so. The model must be whole and unfused.
    #[must_use]
    pub fn without_tower(self) -> Graph {
        let Some(Tower { weights: gone, .. }) = self.tower else { return self };
        assert!(self.ranks == 1 && self.fused.is_empty());
        let mut graph = self.emptied(self.weights[gone..].to_vec(), 1);
        (graph.tower, graph.declares_f16) = (None, self.declares_f16);
        if let Some(drafter) = &mut graph.drafter {
            drafter.first_weight -= gone;
        }
        if let Some(slots) = &mut graph.adapters {
            slots.embedding.0 -= gone;
        }
        let (first, mut renumbered) = (self.tower_nodes().end, Vec::with_capacity(self.nodes.len()));
        for program in &self.programs[1..] {
            graph.begin(program.kind);
            for node in &self.nodes[program.nodes.clone()] {
                let inputs = Vec::from_iter(node.inputs.iter().map(|input| renumbered[input.0 - first]));
                let mut op = node.op.clone();
                op.weights_mut().into_iter().for_each(|WeightId(id)| *id -= gone);
                match &mut op {
                    Op::Angles(rope) => rope.axes.clear(),
                    Op::Attention(attention) => attention.sees_spans = false,
                    _ => {}
                }
                renumbered.push(if let Op::Media(_) = op {
                    inputs[0]
                } else {
                    graph.push(&node.output.name, op, &inputs)
                });
            }
        }
        graph
    }

    /// Whether the nodes that are pushed now are the tower's.
    pub(crate) fn is_in_tower(&self) -> bool {
        self.programs.last().is_some_and(|program| program.kind == ProgramKind::Tower)
    }
}
