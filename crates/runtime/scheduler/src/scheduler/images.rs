//! Images on their way to the decoder: pixels, then the tower, then rows of the media buffer.
//!
//! A sequence takes its crops in order, and only those that its next step could reach. It can run all that it holds with
//! nothing more, and gives each back once it has. So a prompt may have any number of images.

use std::ops::Range;

use super::{Scheduled, Scheduler};
use crate::media::{CropKey, MediaRows, PixelBudget, PixelState};
use crate::shares::Share;
use crate::{Config, CropWork, Decode, ImageKey, Input, PromptCrop};

pub(crate) struct Images {
    rows: MediaRows,
    pixels: PixelBudget,
    /// One for each slot, or none with no tower.
    claims: Vec<Claim>,
    turns: u64,
    tower_ran_last: bool,
    span_ran_last: bool,
}

/// What a running sequence has of the media buffer.
#[derive(Clone, Default)]
pub(crate) struct Claim {
    /// Of its crops.
    held: Range<usize>,
    /// Its place in the line, while it lacks a crop. Each step of the tower sends it to the back.
    turn: Option<u64>,
}

impl Images {
    pub fn new(config: &Config) -> Self {
        let slots = if config.media.has_tower() { config.max_num_seqs as usize } else { 0 };
        Self {
            rows: MediaRows::new(config.media.rows),
            pixels: PixelBudget::new(config.media.pixel_tokens()),
            claims: vec![Claim::default(); slots],
            turns: 0,
            tower_ran_last: false,
            span_ran_last: false,
        }
    }

    fn next_turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }
}

impl Scheduler {
    /// The next image to ask for. Call it until it has none, after each [`Self::schedule`].
    pub fn next_decode(&mut self) -> Option<Decode> {
        self.images.pixels.begin_next()
    }

    /// After a failure, any other request that has the image is asked for it in turn.
    pub fn end_decode(&mut self, key: ImageKey, has_pixels: bool) {
        self.images.pixels.end(key, has_pixels);
        self.forget_spare_pixels();
    }

    /// Whether more may be scheduled once an image has been decoded.
    pub fn awaits_pixels(&self) -> bool {
        self.images.pixels.is_waiting()
    }

    /// Pixels that it does not keep must be freed before the next is asked for.
    pub fn keeps_pixels(&self, key: ImageKey) -> bool {
        self.images.pixels.state(key) == Some(PixelState::Ready)
    }

    /// Rows of the media buffer that sequences hold.
    pub fn media_rows_held(&self) -> u32 {
        self.images.rows.held_rows()
    }

    /// The ranks have lost the media buffer.
    pub fn forget_media(&mut self) {
        self.images.claims.fill(Claim::default());
        self.images.rows.clear();
    }

    /// Gives back the crops that have run, takes those that are there already, and asks for the pixels of the rest.
    pub(super) fn advance_images(&mut self) {
        if !self.config().media.has_tower() {
            return;
        }
        (0..self.running.len()).for_each(|index| self.release_crops(index));
        let line = self.line_for_crops();
        // Rows would never come free for a large crop if those behind it kept taking hold of others.
        let mut served = line.len();
        for (place, &index) in line.iter().enumerate() {
            self.hold_encoded(index);
            if self.encodable_crop(index).is_some_and(|crop| !self.images.rows.has_room(crop.tokens())) {
                served = place;
                break;
            }
        }
        self.forget_spare_pixels();
        for (place, index) in line.into_iter().enumerate() {
            if !self.ask_for_pixels(index, place < served) {
                break;
            }
        }
    }

    /// After a step of the tower, whoever can run goes first, unless it is gathering crops for a fuller chunk.
    pub(super) fn is_decoders_turn(&self) -> bool {
        let is_waiting = |index| self.ready_tokens(index) > 0 && self.encodable_crop(index).is_none();
        self.images.tower_ran_last && (0..self.running.len()).any(is_waiting)
    }

    pub(super) fn tower_step(&mut self) -> Option<Scheduled> {
        let limits = self.config().media;
        self.images.pixels.ready().next()?;
        let (mut crops, mut room) = (Vec::with_capacity(limits.step_crops as usize), limits.step_tokens);
        'step: for index in self.line_for_crops() {
            self.hold_encoded(index);
            while let Some(crop) = self.encodable_crop(index) {
                let key = self.crop_key(index, &crop);
                let fits = crop.tokens() <= room && crops.len() < limits.step_crops as usize;
                let Some(first_row) = fits.then(|| self.images.rows.allocate(key, crop.tokens())).flatten() else {
                    break 'step;
                };
                room -= crop.tokens();
                crops.push(CropWork { key: key.image, crop, first_row });
                let turn = Some(self.images.next_turn());
                let claim = self.claim_mut(index);
                *claim = Claim { held: claim.held.start..claim.held.end + 1, turn };
                self.hold_encoded(index);
            }
        }
        self.images.tower_ran_last |= !crops.is_empty();
        (!crops.is_empty()).then(|| Scheduled { crops, ..Scheduled::default() })
    }

    /// How far a sequence can run with the crops that it holds.
    pub(super) fn ready_tokens(&self, index: usize) -> u32 {
        let running = &self.running[index];
        let wanted = self.sequences[&running.id].runnable_len() - running.allocation.computed;
        match self.next_crop(index) {
            // Until it starts, it may yet find the image in the prefix cache.
            Some(_) if !running.started && self.claim(index).held.is_empty() && self.lacks_crop(index) => 0,
            Some(crop) => wanted.min(crop.start.saturating_sub(running.allocation.computed)),
            None => wanted,
        }
    }

    /// A span is not cut, so a share of a step may never be enough for it. Every other step gives the first span its
    /// tokens before the rest are divided. Returns its place among `shares`, and those tokens.
    pub(super) fn span_turn(&mut self, shares: &[Share]) -> Option<(usize, u32)> {
        if !self.config().media.spans || std::mem::take(&mut self.images.span_ran_last) {
            return None;
        }
        let span_tokens = |share: &Share| {
            let computed = self.running[self.index_of(share.id)?].allocation.computed;
            let tokens = self.sequences[&share.id].crops.at(computed)?.end() - computed;
            (!share.follows && tokens <= share.wanted).then_some(tokens)
        };
        let first = shares.iter().enumerate().find_map(|(place, share)| Some((place, span_tokens(share)?)));
        self.images.span_ran_last = first.is_some();
        first
    }

    /// Puts rows of the media buffer in the place of the step's placeholders, and adds its spans and positions.
    pub(super) fn write_images(&mut self, Scheduled { step, work, .. }: &mut Scheduled) {
        self.images.tower_ran_last &= work.is_empty();
        let limits = self.config().media;
        if !limits.has_tower() || work.iter().all(|work| self.sequences[&work.id].crops.is_empty()) {
            return;
        }
        step.rotary.reserve_exact(if limits.three_axes { step.inputs.len() } else { 0 });
        let mut first_row = 0;
        for (chunk, work) in step.chunks.iter().zip(&*work) {
            let (index, crops) = (self.index_of(work.id).expect("a chunk has a slot"), &self.sequences[&work.id].crops);
            let (positions, row_of) =
                (chunk.position..chunk.position + chunk.tokens, |position| first_row + position - chunk.position);
            for crop in crops.overlapping(positions.clone()) {
                let media_row =
                    self.images.rows.first_row(self.crop_key(index, crop)).expect("a chunk holds its crops");
                let part = crop.start.max(positions.start)..crop.end().min(positions.end);
                for position in part.clone() {
                    step.inputs[row_of(position) as usize] = Input::Media { row: media_row + position - crop.start };
                }
                step.spans.extend(limits.spans.then(|| row_of(part.start)..row_of(part.end)));
            }
            step.rotary.extend(positions.filter(|_| limits.three_axes).map(|position| crops.rotary(position)));
            first_row += chunk.tokens;
        }
    }

    /// Brings a claim in line with a prefix that has just been found.
    pub(super) fn follow_prefix(&mut self, index: usize) {
        if self.config().media.has_tower() {
            self.release_crops(index);
        }
    }

    pub(super) fn drop_claim(&mut self, index: usize) {
        if self.config().media.has_tower() {
            let held = std::mem::take(self.claim_mut(index)).held;
            held.for_each(|crop| self.release_crop(index, crop));
        }
    }

    pub(super) fn forget_spare_pixels(&mut self) {
        loop {
            let next_image = |index| Some(self.crop_key(index, &self.next_crop(index)?).image);
            let needs = |index, key| next_image(index) == Some(key) && !self.follows_sibling(index);
            let is_spare = |&key: &ImageKey| !(0..self.running.len()).any(|index| needs(index, key));
            let Some(key) = self.images.pixels.ready().find(is_spare) else { return };
            self.images.pixels.forget(key);
        }
    }

    /// The running sequences that lack a crop, by their turns.
    fn line_for_crops(&mut self) -> Vec<usize> {
        let mut line = Vec::from_iter((0..self.running.len()).filter(|&index| self.lacks_crop(index)));
        if line.is_empty() {
            self.images.claims.iter_mut().for_each(|claim| claim.turn = None);
            return line;
        }
        let mut by_priority = Vec::from_iter(self.priorities().map(|(priority, running)| (priority, running.id)));
        by_priority.sort_unstable();
        for (_, id) in by_priority {
            let index = self.index_of(id).expect("the sequence is running");
            let (is_in_line, turn) = (line.binary_search(&index).is_ok(), self.claim(index).turn);
            self.claim_mut(index).turn = is_in_line.then(|| turn.unwrap_or_else(|| self.images.next_turn()));
        }
        line.sort_unstable_by_key(|&index| self.claim(index).turn);
        line
    }

    /// Returns whether those behind it in the line may ask.
    fn ask_for_pixels(&mut self, index: usize, may_hold: bool) -> bool {
        let mut may_find_prefix = !self.running[index].started;
        while let Some(crop) = self.next_crop(index).filter(|_| self.lacks_crop(index)) {
            let (id, key) = (self.running[index].id, self.crop_key(index, &crop));
            if self.images.pixels.state(key.image).is_some() || self.images.rows.first_row(key).is_some() {
                break;
            }
            let tokens = self.sequences[&id].crops.image_tokens(crop.image);
            if !self.images.pixels.has_room(tokens) {
                return false;
            }
            if std::mem::take(&mut may_find_prefix) {
                self.find_prefix(index);
                if may_hold {
                    self.hold_encoded(index);
                }
            } else {
                self.images.pixels.want(Decode { key: key.image, request: id.request, image: crop.image }, tokens);
            }
        }
        true
    }

    /// The first that it neither holds nor has run.
    fn next_crop(&self, index: usize) -> Option<PromptCrop> {
        let running = &self.running[index];
        let crops = Some(&self.sequences[&running.id].crops).filter(|crops| !crops.is_empty())?;
        crops.get(self.claim(index).held.end.max(crops.before(running.allocation.computed))).copied()
    }

    fn lacks_crop(&self, index: usize) -> bool {
        let running = &self.running[index];
        let reach = running.allocation.computed.saturating_add(self.config().max_num_batched_tokens);
        self.next_crop(index).is_some_and(|crop| crop.start < reach) && !self.follows_sibling(index)
    }

    /// Such a sequence keeps neither rows nor pixels, since its sibling may need their room.
    fn follows_sibling(&self, index: usize) -> bool {
        !self.running[index].started && self.sibling_is_prefilling(self.running[index].id)
    }

    fn encodable_crop(&self, index: usize) -> Option<PromptCrop> {
        let has_pixels = |crop: &PromptCrop| self.keeps_pixels(self.crop_key(index, crop).image);
        self.next_crop(index).filter(|crop| self.lacks_crop(index) && has_pixels(crop))
    }

    fn hold_encoded(&mut self, index: usize) {
        while let Some(crop) = self.next_crop(index).filter(|_| self.lacks_crop(index))
            && self.images.rows.hold(self.crop_key(index, &crop))
        {
            self.claim_mut(index).held.end += 1;
        }
    }

    /// Those before its next token. Afterwards its claim starts at the first crop that it has yet to run.
    fn release_crops(&mut self, index: usize) {
        let running = &self.running[index];
        let first = self.sequences[&running.id].crops.before(running.allocation.computed);
        let held = self.claim(index).held.clone();
        let kept = if held.contains(&first) && !self.follows_sibling(index) { first..held.end } else { first..first };
        held.filter(|crop| !kept.contains(crop)).for_each(|crop| self.release_crop(index, crop));
        self.claim_mut(index).held = kept;
    }

    fn release_crop(&mut self, index: usize, crop: usize) {
        let crop = self.sequences[&self.running[index].id].crops.get(crop).expect("a claim is on the prompt's crops");
        self.images.rows.release(self.crop_key(index, crop));
    }

    fn crop_key(&self, index: usize, crop: &PromptCrop) -> CropKey {
        let id = self.running[index].id;
        let scope = if self.config().prefix_caching { self.sequences[&id].salt } else { id.request };
        CropKey { image: ImageKey::new(crop, scope), index: crop.index }
    }

    fn claim(&self, index: usize) -> &Claim {
        &self.images.claims[self.running[index].slot as usize]
    }

    fn claim_mut(&mut self, index: usize) -> &mut Claim {
        &mut self.images.claims[self.running[index].slot as usize]
    }
}
