//! Where a prompt's images lie, and the positions that follow from that.

use std::ops::Range;
use std::sync::Arc;

/// A run of the prompt's tokens that the tower makes at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PromptCrop {
    pub digest: [u8; 32],
    /// Its image's place in the prompt, and its own in that image.
    pub image: u32,
    pub index: u32,
    pub start: u32,
    pub rows: u32,
    pub columns: u32,
    /// Where its three-axis positions start.
    rotary: u32,
}

/// In the prompt's order.
#[derive(Clone, Debug, Default)]
pub struct PromptCrops(Arc<[PromptCrop]>);

impl PromptCrop {
    pub fn tokens(&self) -> u32 {
        self.rows * self.columns
    }

    pub fn end(&self) -> u32 {
        self.start + self.tokens()
    }

    /// Text resumes after the largest position on any axis.
    fn rotary_after(&self, position: u32) -> u32 {
        self.rotary + self.rows.max(self.columns) + (position - self.end())
    }
}

impl PromptCrops {
    /// Takes each image's digest, with the start, the rows and the columns of each of its crops. They do not overlap, and
    /// the prompt goes on after the last.
    pub fn new(images: impl IntoIterator<Item = ([u8; 32], impl IntoIterator<Item = [u32; 3]>)>) -> Self {
        let mut all: Vec<PromptCrop> = Vec::new();
        for (image, (digest, crops)) in (0..).zip(images) {
            for (index, [start, rows, columns]) in (0..).zip(crops) {
                let rotary = all.last().map_or(start, |before| before.rotary_after(start));
                all.push(PromptCrop { digest, image, index, start, rows, columns, rotary });
            }
        }
        if all.is_empty() { Self::default() } else { Self(all.into()) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn get(&self, index: usize) -> Option<&PromptCrop> {
        self.0.get(index)
    }

    /// How many crops end at or before a position.
    pub(crate) fn before(&self, position: u32) -> usize {
        self.0.partition_point(|crop| crop.end() <= position)
    }

    pub(crate) fn overlapping(&self, positions: Range<u32>) -> &[PromptCrop] {
        let later = &self.0[self.before(positions.start)..];
        &later[..later.partition_point(|crop| crop.start < positions.end)]
    }

    pub(crate) fn at(&self, position: u32) -> Option<&PromptCrop> {
        self.overlapping(position..position + 1).first()
    }

    pub(crate) fn end(&self) -> Option<u32> {
        self.0.last().map(PromptCrop::end)
    }

    pub(crate) fn image_tokens(&self, image: u32) -> u32 {
        let from_first = self.0[self.0.partition_point(|crop| crop.image < image)..].iter();
        from_first.take_while(|crop| crop.image == image).map(PromptCrop::tokens).sum()
    }

    /// Time, row and column.
    pub(crate) fn rotary(&self, position: u32) -> [u32; 3] {
        if let Some(crop) = self.at(position) {
            let offset = position - crop.start;
            return [0, offset / crop.columns, offset % crop.columns].map(|axis| crop.rotary + axis);
        }
        [self.0[..self.before(position)].last().map_or(position, |crop| crop.rotary_after(position)); 3]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_resumes_after_an_images_largest_position() {
        let crops = PromptCrops::new([([0; 32], [[2, 2, 3]]), ([1; 32], [[9, 2, 1]])]);
        let first = [[2, 2, 2], [2, 2, 3], [2, 2, 4], [2, 3, 2], [2, 3, 3], [2, 3, 4]];
        let expected = [&[[0; 3], [1; 3]], &first[..], &[[5; 3], [6, 6, 6], [6, 7, 6], [8; 3], [9; 3]]].concat();
        assert_eq!(Vec::from_iter((0..13).map(|position| crops.rotary(position))), expected);
    }
}
