use crate::sizing::{self, TRAINED_BUDGETS};
use crate::{Crop, Error, Filter, Layout, Marker, Size};

const ASPECT_RATIO_MAX: u32 = 200;
/// Qwen's images are not planned smaller than this, unless their processor says so.
const AREA_TOKENS_MIN: usize = 64;
const TILE_BORDER: &str = "<fake_token_around_image>";

/// A checkpoint's image processor. A *cap* is the most image tokens that one image may become.
#[derive(Clone, Debug, PartialEq)]
pub struct Processor {
    pub(crate) rule: Rule,
    pub(crate) filter: Filter,
    pub(crate) patch: u32,
    /// Patches along each side of a token.
    pub(crate) merge: u32,
    pub(crate) scaling: PixelScaling,
    pub(crate) image_token: u32,
    /// A cap that an option has set.
    pub(crate) cap: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rule {
    /// Idefics3: square tiles and a thumbnail.
    Tiles { tile: u32, longest_edge: u32, split: bool },
    /// Qwen: near its own size.
    Area { pixels_min: u64, pixels_max: u64, begin: u32, end: u32 },
    /// Gemma 4: scaled to fill a number of tokens.
    Budget { tokens: usize, begin: u32, end: u32 },
    /// Gemma 3: one square.
    Square { side: u32, begin: u32, end: u32 },
}

/// For red, green and blue, the tower's input is `byte * scale + offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PixelScaling {
    pub scale: [f32; 3],
    pub offset: [f32; 3],
}

/// The most that any image comes to under a cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub crop_tokens: usize,
    pub crop_patches: usize,
    /// Of RGB, at a byte for each channel.
    pub crop_bytes: usize,
    pub image_crops: usize,
    pub image_tokens: usize,
    pub image_patches: usize,
    /// Of all its crops. No stage of its resizing is larger, but for the edges that a tower drops.
    pub image_bytes: usize,
}

impl Processor {
    /// The side of a patch, in pixels.
    pub fn patch_size(&self) -> u32 {
        self.patch
    }

    pub fn patches_per_token(&self) -> usize {
        Size::square(self.merge).area() as usize
    }

    pub fn scaling(&self) -> PixelScaling {
        self.scaling
    }

    /// What the prompt holds in place of each of a crop's vectors.
    pub fn image_token(&self) -> u32 {
        self.image_token
    }

    /// What the chat template writes for an image.
    pub fn placeholder(&self) -> u32 {
        match self.rule {
            Rule::Square { begin, .. } => begin,
            _ => self.image_token,
        }
    }

    /// What the family's own template writes for an image, for messages in which a template shows none.
    pub fn default_placeholder(&self) -> Vec<Marker> {
        match self.rule {
            Rule::Area { begin, end, .. } => [begin, self.image_token, end].map(Marker::Token).into(),
            _ => vec![Marker::Token(self.placeholder())],
        }
    }

    /// The cap above which nothing changes.
    pub fn cap_max(&self) -> usize {
        self.bounds(usize::MAX).image_tokens
    }

    /// The least useful cap. A smaller one counts as this.
    pub fn cap_min(&self) -> usize {
        match self.rule {
            Rule::Tiles { tile: side, .. } | Rule::Square { side, .. } => (side / self.unit()).pow(2) as usize,
            Rule::Area { pixels_max, .. } => self.tokens_in(pixels_max).min(AREA_TOKENS_MIN),
            Rule::Budget { tokens, .. } => tokens.min(TRAINED_BUDGETS[0]),
        }
    }

    /// `image_tokens` is `cap` rounded down to one that makes a difference.
    pub fn bounds(&self, cap: usize) -> Bounds {
        self.bounds_within(cap.max(self.cap_min()))
    }

    /// A request's options may raise the least useful cap above the server's, which must hold all the same.
    fn bounds_within(&self, cap: usize) -> Bounds {
        let cap = cap.min(self.cap).max(if let Rule::Area { .. } = self.rule { 1 } else { self.cap_min() });
        let (image_crops, crop_tokens) = match self.rule {
            Rule::Tiles { tile, longest_edge, split: true } if longest_edge > tile => {
                // The fewest tiles are two, with the thumbnail.
                let crops = (longest_edge.div_ceil(tile).pow(2) as usize + 1).min(cap / self.cap_min());
                (if crops < 3 { 1 } else { crops }, self.cap_min())
            }
            Rule::Tiles { .. } | Rule::Square { .. } => (1, self.cap_min()),
            Rule::Area { pixels_max, .. } => (1, self.tokens_in(pixels_max).min(cap)),
            Rule::Budget { tokens, .. } if tokens <= cap => (1, tokens),
            Rule::Budget { .. } => (1, TRAINED_BUDGETS.into_iter().rfind(|&budget| budget <= cap).unwrap_or(cap)),
        };
        let crop_patches = crop_tokens * self.patches_per_token();
        let crop_bytes = crop_patches * Size::square(self.patch).area() as usize * 3;
        Bounds {
            crop_tokens,
            crop_patches,
            crop_bytes,
            image_crops,
            image_tokens: image_crops * crop_tokens,
            image_patches: image_crops * crop_patches,
            image_bytes: image_crops * crop_bytes,
        }
    }

    /// For an image whose upright size is `size`.
    pub fn layout(&self, size: Size, cap: usize) -> Result<Layout, Error> {
        if size.area() == 0 {
            return Err(Error::Empty);
        }
        let (bounds, unit) = (self.bounds_within(cap), self.unit());
        let whole = match self.rule {
            Rule::Tiles { tile, longest_edge, .. } => {
                return Ok(self.tiled(size, tile, longest_edge, bounds.image_crops));
            }
            Rule::Area { pixels_min, pixels_max, .. } => {
                if size.width.max(size.height).div_ceil(size.width.min(size.height)) > ASPECT_RATIO_MAX {
                    return Err(Error::Narrow { size, ratio_max: ASPECT_RATIO_MAX });
                }
                let capped = bounds.image_tokens < self.tokens_in(pixels_max);
                let pixels_max = if capped { bounds.image_bytes as u64 / 3 } else { pixels_max };
                let near = sizing::within_area(size, unit, pixels_min.min(pixels_max), pixels_max);
                sizing::held_to(near, unit, bounds.image_tokens)
            }
            Rule::Budget { .. } => {
                sizing::held_to(sizing::filling_budget(size, unit, bounds.image_tokens), unit, bounds.image_tokens)
            }
            Rule::Square { side, .. } => Size::square(side),
        };
        Ok(Layout { filter: self.filter, stages: vec![whole], crops: vec![self.crop(0, 0, 0, whole)] })
    }

    /// What replaces the placeholder of an image with this layout.
    pub fn markers(&self, layout: &Layout) -> Vec<Marker> {
        let text = |text: &str| Marker::Text(text.to_owned());
        match self.rule {
            Rule::Area { .. } => vec![Marker::Crop],
            Rule::Budget { begin, end, .. } => vec![Marker::Token(begin), Marker::Crop, Marker::Token(end)],
            Rule::Square { begin, end, .. } => {
                vec![text("\n\n"), Marker::Token(begin), Marker::Crop, Marker::Token(end), text("\n\n")]
            }
            Rule::Tiles { tile, .. } => {
                let tiles = &layout.crops[..layout.crops.len() - 1];
                let mut markers = Vec::new();
                for row in tiles.chunk_by(|left, right| left.top == right.top) {
                    for crop in row {
                        let (row, column) = (crop.top / tile + 1, crop.left / tile + 1);
                        markers.extend([Marker::Text(format!("{TILE_BORDER}<row_{row}_col_{column}>")), Marker::Crop]);
                    }
                    markers.push(text("\n"));
                }
                markers.extend((!tiles.is_empty()).then(|| text("\n")));
                markers.extend([text(TILE_BORDER), text("<global-img>"), Marker::Crop, text(TILE_BORDER)]);
                markers
            }
        }
    }

    /// With the longest edge, up to the processor's own, that makes at most `crops_max` crops.
    fn tiled(&self, size: Size, tile: u32, longest_edge: u32, crops_max: usize) -> Layout {
        let thumbnail = Size::square(tile);
        let shorter = (1..longest_edge.div_ceil(tile)).rev().map(|tiles| tiles * tile);
        for edge in [longest_edge].into_iter().chain(shorter) {
            let first = sizing::with_longest_edge(size, edge);
            let whole = sizing::in_whole_tiles(first, tile);
            let tiles = (whole.area() / thumbnail.area()) as u32;
            if tiles > 1 && (tiles as usize) < crops_max {
                let columns = whole.width / tile;
                let tiles = (0..tiles).map(|at| self.crop(1, at % columns * tile, at / columns * tile, thumbnail));
                let crops = tiles.chain([self.crop(2, 0, 0, thumbnail)]).collect();
                return Layout { filter: self.filter, stages: vec![first, whole, thumbnail], crops };
            }
        }
        // Unsplit, the reference goes by way of the longest edge. That picture would be larger than the bounds, and
        // adds nothing but blur.
        let first = (longest_edge <= tile).then(|| sizing::with_longest_edge(size, longest_edge));
        let stages: Vec<_> =
            first.filter(|first| first.area() <= thumbnail.area()).into_iter().chain([thumbnail]).collect();
        Layout { filter: self.filter, crops: vec![self.crop(stages.len() - 1, 0, 0, thumbnail)], stages }
    }

    /// A tower drops the pixels that are left over after its last whole patch.
    fn crop(&self, stage: usize, left: u32, top: u32, size: Size) -> Crop {
        let grid = Size { width: size.width / self.unit(), height: size.height / self.unit() };
        let size = Size { width: grid.width * self.unit(), height: grid.height * self.unit() };
        Crop { stage, left, top, size, grid }
    }

    /// The side of a token, in pixels.
    pub(crate) fn unit(&self) -> u32 {
        self.patch * self.merge
    }

    /// How many tokens this many pixels are, and at least one.
    pub fn tokens_in(&self, pixels: u64) -> usize {
        (pixels / Size::square(self.unit()).area()).max(1) as usize
    }
}
