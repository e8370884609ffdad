//! A failed allocation on the GPU, and what torch says about the card at that moment.

use crate::figures::Figure::{self, *};
use crate::figures::{Figures, parse};
use crate::pattern::Pattern;
use crate::signs::RunStage;
use crate::stack::FrameMarks;

static FIELDS: [(Figure, Pattern); 7] = [
    (TriedGib, Pattern::new(r"Tried to allocate <size>")),
    (TotalGib, Pattern::new(r"total capaci?ty of <size>|<size> total capacity")),
    (FreeGib, Pattern::new(r"<size> (?:is )?free")),
    (InUseGib, Pattern::new(r"this process has <size>")),
    (TorchAllocatedGib, Pattern::new(r"<size> (?:is allocated by PyTorch|already allocated)")),
    (TorchIdleGib, Pattern::new(r"<size> is reserved by PyTorch but")),
    (TorchAllowedGib, Pattern::new(r"<size> allowed")),
];
static PROCESS: Pattern = Pattern::new(r"Process \d+ has <size>");
/// Before torch 2.1.
static RESERVED: Pattern = Pattern::new(r"<size> reserved in total");

#[derive(Clone, Debug)]
pub struct Oom {
    pub line: String,
    pub process: String,
    pub stage: RunStage,
    pub stack: FrameMarks,
    pub figures: Figures,
}

pub fn figures(message: &str) -> Figures {
    let mut figures = Figures::default();
    for (figure, pattern) in &FIELDS {
        figures.read(&[*figure], pattern.first_capture(message).as_slice());
    }
    let allocated = figures.get(TorchAllocatedGib);
    if let Some((reserved, allocated)) = RESERVED.first_capture(message).and_then(parse).zip(allocated) {
        figures.set(TorchIdleGib, reserved - allocated);
    }
    if let Some(own) = figures.get(InUseGib).or_else(|| own_use(message, allocated?)) {
        figures.set(InUseGib, own);
    }
    // The list of processes leaves out those of other containers, so the others are what remains.
    if let [Some(total), Some(free), Some(own)] = [TotalGib, FreeGib, InUseGib].map(|figure| figures.get(figure)) {
        figures.set(OtherProcessGib, (total - free - own).max(0.0));
    }
    figures
}

/// In a container torch does not know its own process in the driver's list. It is the smallest that can hold its tensors.
fn own_use(message: &str, allocated_gib: f64) -> Option<f64> {
    let sizes = PROCESS.captures(message).filter_map(|groups| parse(groups.first()?));
    sizes.filter(|&gib| gib >= allocated_gib).min_by(f64::total_cmp)
}
