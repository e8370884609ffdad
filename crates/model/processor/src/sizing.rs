//! Each family's rule for the size of a picture. The references compute in doubles, and a size that is off by one
//! rounding is another grid, so the order of the operations here is theirs.

use crate::Size;

/// Idefics3 enlarges no side beyond this.
pub(crate) const TILED_EDGE_MAX: u32 = 4096;
/// The budgets that Gemma 4 was trained on.
pub(crate) const TRAINED_BUDGETS: [usize; 5] = [70, 140, 280, 560, 1120];

/// Applies a rule for pictures that are at least as wide as high to any picture.
fn either_way(size: Size, rule: impl Fn(Size) -> Size) -> Size {
    if size.width >= size.height { rule(size) } else { rule(size.transposed()).transposed() }
}

/// The short side of `size`, scaled with the long side to `edge` and rounded down.
fn short_side(size: Size, edge: u32) -> u32 {
    let (edge, ratio) = (f64::from(edge), f64::from(size.width) / f64::from(size.height));
    (if size.width >= size.height { edge / ratio } else { edge * ratio }) as u32
}

/// Idefics3's first resizing: the long side becomes `edge`, and the short one even.
pub(crate) fn with_longest_edge(size: Size, edge: u32) -> Size {
    let height = short_side(size, edge).next_multiple_of(2).clamp(1, TILED_EDGE_MAX);
    either_way(size, |_| Size { width: edge, height })
}

/// Idefics3's second: each side grows to whole tiles.
pub(crate) fn in_whole_tiles(size: Size, tile: u32) -> Size {
    let width = size.width.max(size.height).next_multiple_of(tile);
    let height = short_side(size, width).max(1).next_multiple_of(tile);
    either_way(size, |_| Size { width, height })
}

/// Qwen's: sides are whole `unit`s, and the area lies between two limits as far as those allow.
pub(crate) fn within_area(size: Size, unit: u32, pixels_min: u64, pixels_max: u64) -> Size {
    let (unit_length, area) = (f64::from(unit), size.area() as f64);
    let sides = |units: &dyn Fn(f64) -> f64| {
        let side = |pixels: u32| (units(f64::from(pixels)) as u32).saturating_mul(unit);
        Size { width: side(size.width), height: side(size.height) }
    };
    let nearest = sides(&|side| (side / unit_length).round_ties_even());
    if nearest.area() > pixels_max {
        let shrink = (area / pixels_max as f64).sqrt();
        sides(&|side| (side / shrink / unit_length).floor().max(1.0))
    } else if nearest.area() < pixels_min.max(1) {
        let growth = (pixels_min.max(1) as f64 / area).sqrt();
        sides(&|side| (side * growth / unit_length).ceil())
    } else {
        nearest
    }
}

/// Gemma 4's: as large as `tokens` squares of `unit` allow.
pub(crate) fn filling_budget(size: Size, unit: u32, tokens: usize) -> Size {
    let scale = ((tokens as u64 * Size::square(unit).area()) as f64 / size.area() as f64).sqrt();
    let units = |side: u32| (scale * f64::from(side) / f64::from(unit)) as u32;
    either_way(size, |size| match units(size.height) {
        0 => Size { width: (size.width / size.height).min(tokens as u32) * unit, height: unit },
        rows => Size { width: units(size.width) * unit, height: rows * unit },
    })
}

/// Shortens the long side until at most `tokens` squares of `unit` are left. Rounding up, or a side that cannot be
/// shorter than one unit, may have left more.
pub(crate) fn held_to(size: Size, unit: u32, tokens: usize) -> Size {
    either_way(size, |size| {
        let rows = (size.height / unit).min(tokens.isqrt() as u32);
        Size { width: (size.width / unit).min(tokens as u32 / rows) * unit, height: rows * unit }
    })
}
