//! Prompts with images, and the steps that run them on a back end under test.

use std::ops::Range;
use std::sync::Arc;

use half::bf16;
use plimsoll_backend::{Pixels, TowerCrop};
use plimsoll_graph::{Graph, Tower};
use plimsoll_scheduler::{Input, Step};

use crate::reference::interpret_with_media;
use crate::{Half, Logits, ScriptedInput, ScriptedStep, StepScript};

#[derive(Clone, Debug)]
pub struct ScriptedCrop {
    /// Its first token's index in the prompt.
    pub start: usize,
    /// In tokens.
    pub rows: usize,
    pub columns: usize,
    pub pixels: Arc<Pixels>,
}

/// Of some prompts, end to end.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImageOutputs {
    /// A row for each token of each crop.
    pub media: Logits,
    pub logits: Logits,
}

/// Prompts whose crops have consecutive media rows.
#[derive(Clone, Debug)]
pub struct ImageScript {
    pub tower: Tower,
    pub prompts: Vec<ScriptedInput>,
}

/// Runs a whole, unfused graph.
pub fn image_reference(graph: &Graph, script: &ImageScript, half: Half) -> ImageOutputs {
    interpret_all(graph, script, half, |value| value)
}

/// The same, with activations, media rows and the cache kept in BF16.
pub fn image_reference_in_bf16(graph: &Graph, script: &ImageScript) -> ImageOutputs {
    interpret_all(graph, script, Half::Bf16, |value| bf16::from_f64(value).to_f64())
}

fn interpret_all(graph: &Graph, script: &ImageScript, half: Half, kept: fn(f64) -> f64) -> ImageOutputs {
    let mut all = ImageOutputs::default();
    for prompt in &script.prompts {
        let ImageOutputs { media, logits } = interpret_with_media(graph, prompt, half, kept);
        all.media.extend(media);
        all.logits.extend(logits);
    }
    all
}

impl ScriptedCrop {
    pub fn tokens(&self) -> Range<usize> {
        self.start..self.start + self.rows * self.columns
    }
}

impl ScriptedInput {
    /// Each token's time, row and column. After a crop, text goes on from the largest position so far.
    pub fn rotary(&self) -> Vec<[u32; 3]> {
        let (mut positions, mut next) = (Vec::new(), 0);
        while positions.len() < self.tokens.len() {
            let crop = self.crops.iter().find(|crop| crop.start == positions.len());
            let (rows, columns) = crop.map_or((1, 1), |crop| (crop.rows as u32, crop.columns as u32));
            positions.extend((0..rows * columns).map(|nth| [next, next + nth / columns, next + nth % columns]));
            next += rows.max(columns);
        }
        positions
    }
}

impl ImageScript {
    /// A prompt with no image, one that starts with a crop of one token, and one with two crops. The last crop is longer than
    /// a block of the decoder, and its patches fill more than a segment of attention where a token has nine.
    pub fn new(graph: &Graph) -> Self {
        let (tower, mut rng) = (graph.tower.expect("the graph has a tower"), fastrand::Rng::with_seed(2));
        let layouts: [&[[usize; 3]]; 3] = [&[], &[[0, 1, 1]], &[[3, 3, 2], [11, 5, 7]]];
        let mut prompts = Vec::new();
        for (tokens, layout) in StepScript::sequences(&[5, 4, 55], graph.vocab).into_iter().zip(layouts) {
            let mut prompt = ScriptedInput { tokens, ..ScriptedInput::default() };
            for &[start, rows, columns] in layout {
                let bytes = 3 * rows * columns * tower.token_patches() * tower.patch_size.pow(2);
                let pixels = Arc::new(Pixels((0..bytes).map(|_| rng.u8(..)).collect()));
                let crop = ScriptedCrop { start, rows, columns, pixels };
                prompt.tokens[crop.tokens()].fill(tower.stand_in_token);
                prompt.crops.push(crop);
            }
            prompts.push(prompt);
        }
        Self { tower, prompts }
    }

    /// For [`StepScript::new`].
    pub fn sequences(&self) -> Vec<Vec<u32>> {
        self.prompts.iter().map(|prompt| prompt.tokens.clone()).collect()
    }

    /// Those of all the prompts.
    pub fn crops(&self) -> Vec<TowerCrop> {
        let crops = self.prompts.iter().flat_map(|prompt| &prompt.crops).scan(0, |next, crop| {
            let (rows, columns) = (crop.rows as u32, crop.columns as u32);
            let first_media_row = std::mem::replace(next, *next + rows * columns);
            Some(TowerCrop { rows, columns, first_media_row, pixels: crop.pixels.clone() })
        });
        crops.collect()
    }

    pub fn media_rows(&self) -> usize {
        self.crops().iter().map(|crop| crop.tokens() as usize).sum()
    }

    /// The prompts' logits, from steps of random chunks, after the tower has run on [`Self::crops`]. `traffic` was made from
    /// [`Self::sequences`], and `run` is given a step and all of its rows. A step has room for the largest crop.
    pub fn drive<E>(
        &self,
        traffic: &mut StepScript,
        step_tokens: usize,
        rng: &mut fastrand::Rng,
        mut run: impl FnMut(&Step, &[u32]) -> Result<Logits, E>,
    ) -> Result<Logits, E> {
        let mut logits = vec![Logits::new(); self.prompts.len()];
        while !traffic.is_done() {
            let (mut room, mut counts) = (step_tokens, Vec::new());
            for (prompt, done) in self.prompts.iter().zip(logits.iter().map(Vec::len)) {
                let end = prompt.tokens.len().min(done + rng.usize(..=step_tokens));
                let is_cut = |span: &Range<usize>| self.tower.has_spans && span.start < end && end < span.end;
                let end = prompt.crops.iter().map(ScriptedCrop::tokens).find(is_cut).map_or(end, |span| span.end);
                counts.push(if end - done <= room { end - done } else { 0 });
                room -= counts[counts.len() - 1];
            }
            let mut counts = counts.into_iter();
            let ScriptedStep { mut step, owners } = traffic.step(step_tokens, || counts.next().unwrap_or(0));
            if !owners.is_empty() {
                self.add_images(&mut step, &owners);
                let rows = Vec::from_iter(0..owners.len() as u32);
                run(&step, &rows)?.into_iter().zip(owners).for_each(|(row, owner)| logits[owner].push(row));
            }
        }
        Ok(logits.concat())
    }

    /// Gives a step of the prompts' tokens its media rows, its positions and its spans.
    pub fn add_images(&self, step: &mut Step, owners: &[usize]) {
        let indices =
            Vec::from_iter(step.chunks.iter().flat_map(|chunk| chunk.position..chunk.position + chunk.tokens));
        let crops = self.prompts.iter().enumerate().flat_map(|(owner, it)| it.crops.iter().map(move |it| (owner, it)));
        for ((owner, crop), placed) in crops.zip(self.crops()) {
            let is_own = |&row: &usize| owners[row] == owner && crop.tokens().contains(&(indices[row] as usize));
            let rows = Vec::from_iter((0..owners.len()).filter(is_own));
            for &row in &rows {
                step.inputs[row] = Input::Media { row: placed.first_media_row + indices[row] - crop.start as u32 };
            }
            if self.tower.has_spans && !rows.is_empty() {
                step.spans.push(rows[0] as u32..(rows[0] + rows.len()) as u32);
            }
        }
        if self.tower.has_three_axes {
            let rotary = Vec::from_iter(self.prompts.iter().map(ScriptedInput::rotary));
            step.rotary = owners.iter().zip(indices).map(|(&owner, index)| rotary[owner][index as usize]).collect();
        }
    }
}
