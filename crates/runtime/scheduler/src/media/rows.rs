//! The media buffer. Each crop has consecutive rows, and stays after its last holder until another needs its place.

use crate::ImageKey;

/// However small they are.
const CROPS_MAX: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CropKey {
    pub image: ImageKey,
    pub index: u32,
}

pub(crate) struct MediaRows {
    rows: u32,
    /// In the order of their rows.
    crops: Vec<Encoded>,
    clock: u64,
}

struct Encoded {
    key: CropKey,
    first_row: u32,
    tokens: u32,
    holders: u32,
    released_at: u64,
}

impl MediaRows {
    pub const BYTES: usize = CROPS_MAX * size_of::<Encoded>();

    pub fn new(rows: u32) -> Self {
        Self { rows, crops: Vec::with_capacity(if rows > 0 { CROPS_MAX } else { 0 }), clock: 0 }
    }

    pub fn first_row(&self, key: CropKey) -> Option<u32> {
        self.crops.iter().find(|crop| crop.key == key).map(|crop| crop.first_row)
    }

    /// Says whether the crop was there.
    pub fn hold(&mut self, key: CropKey) -> bool {
        self.crops.iter_mut().find(|crop| crop.key == key).map(|crop| crop.holders += 1).is_some()
    }

    pub fn release(&mut self, key: CropKey) {
        let crop = self.crops.iter_mut().find(|crop| crop.key == key).expect("a held crop has rows");
        self.clock += 1;
        (crop.holders, crop.released_at) = (crop.holders - 1, self.clock);
    }

    pub fn held_rows(&self) -> u32 {
        self.crops.iter().filter(|crop| crop.holders > 0).map(|crop| crop.tokens).sum()
    }

    pub fn has_room(&self, tokens: u32) -> bool {
        self.gap(tokens, |crop| crop.holders > 0).is_some()
    }

    /// Gives a new crop its rows and one holder, in place of those that have gone unused the longest.
    pub fn allocate(&mut self, key: CropKey, tokens: u32) -> Option<u32> {
        self.has_room(tokens).then_some(())?;
        let first_row = loop {
            if let Some(first_row) = self.gap(tokens, |_| true) {
                break first_row;
            }
            let unheld = self.crops.iter().enumerate().filter(|(_, crop)| crop.holders == 0);
            let (oldest, _) = unheld.min_by_key(|(_, crop)| crop.released_at).expect("there is room without them");
            self.crops.remove(oldest);
        };
        let index = self.crops.partition_point(|crop| crop.first_row < first_row);
        self.crops.insert(index, Encoded { key, first_row, tokens, holders: 1, released_at: 0 });
        Some(first_row)
    }

    pub fn clear(&mut self) {
        self.crops.clear();
    }

    /// The first place for this many tokens, among the crops that stay.
    fn gap(&self, tokens: u32, stays: impl Fn(&&Encoded) -> bool + Clone) -> Option<u32> {
        let staying = self.crops.iter().filter(stays);
        let starts = [0].into_iter().chain(staying.clone().map(|crop| crop.first_row + crop.tokens));
        let ends = staying.clone().map(|crop| crop.first_row).chain([self.rows]);
        let found = starts.zip(ends).find(|(start, end)| end - start >= tokens);
        found.map(|(start, _)| start).filter(|_| staying.count() < CROPS_MAX)
    }
}
