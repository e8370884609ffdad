//! What becomes of one image.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    pub width: u32,
    pub height: u32,
}

/// Pillow's resampling filters. All but the first antialias when they shrink.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Filter {
    Nearest,
    Lanczos,
    Bilinear,
    Bicubic,
    Box,
    Hamming,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    pub filter: Filter,
    /// The upright image is resized to the first size, that picture to the second, and so on.
    pub stages: Vec<Size>,
    /// In the order of the prompt, which is also that of their stages.
    pub crops: Vec<Crop>,
}

/// What the tower takes at once. It gives one unbroken run of image tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Crop {
    /// Which of the layout's stages it is cut from.
    pub stage: usize,
    pub left: u32,
    pub top: u32,
    /// In pixels.
    pub size: Size,
    /// In tokens.
    pub grid: Size,
}

/// A piece of what replaces the template's placeholder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Marker {
    /// Tokenised together with its neighbours. It may spell special tokens.
    Text(String),
    Token(u32),
    /// The next crop's run of image tokens.
    Crop,
}

impl Size {
    pub const fn square(side: u32) -> Size {
        Size { width: side, height: side }
    }

    pub const fn area(self) -> u64 {
        self.width as u64 * self.height as u64
    }

    pub const fn transposed(self) -> Size {
        Size { width: self.height, height: self.width }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} by {}", self.width, self.height)
    }
}

impl Crop {
    pub fn tokens(&self) -> usize {
        self.grid.area() as usize
    }
}

impl Layout {
    /// Image tokens, without the markers around them.
    pub fn tokens(&self) -> usize {
        self.crops.iter().map(Crop::tokens).sum()
    }
}
