//! An answer as the Responses and Messages APIs see it: a run of blocks, each one call, or one stretch of text.

use plimsoll_parsers::Piece;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Text,
    Call,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Block {
    pub index: usize,
    pub kind: Kind,
}

#[derive(Default)]
pub struct Blocks {
    last: Option<Block>,
}

/// Where a piece goes.
pub struct Place {
    /// The text that has ended before it.
    pub ended: Option<Block>,
    pub block: Block,
    pub is_new: bool,
}

impl Blocks {
    pub fn place(&mut self, piece: &Piece) -> Place {
        let kind = match piece {
            Piece::Reasoning(_) => Kind::Reasoning,
            Piece::Content(_) => Kind::Text,
            Piece::Call(_) => Kind::Call,
        };
        let open = self.open();
        if let Some(block) = open.filter(|open| open.kind == kind) {
            return Place { ended: None, block, is_new: false };
        }
        let block = Block { index: self.last.map_or(0, |last| last.index + 1), kind };
        self.last = Some(block);
        Place { ended: open, block, is_new: true }
    }

    /// The text that may still go on. A call comes whole.
    pub fn open(&self) -> Option<Block> {
        self.last.filter(|last| last.kind != Kind::Call)
    }
}
