//! What a file says of itself before any pixel is decoded, and the memory that follows from that.

use image::metadata::Orientation;
use plimsoll_processor::{Layout, Size};
use serde::{Deserialize, Serialize};

use crate::Fault;

/// More than any phone's camera has. It bounds the time of a file that would fit in memory at a reduced scale.
pub(crate) const PIXELS_MAX: u64 = 1 << 28;
/// As in JPEG.
pub(crate) const SIDE_MAX: u32 = 65_535;
/// A decoder's tables and metadata, and for each pixel of the longer side, its rows and the resizer's weights.
const FIXED_BYTES: u64 = 1 << 20;
const SIDE_BYTES: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// Before it is turned upright.
    pub(crate) stored: Size,
    /// EXIF's number.
    pub(crate) orientation: u8,
    pub(crate) file_bytes: u64,
    /// Of each pixel, as the decoder gives it.
    pub(crate) pixel_bytes: u64,
    /// What the decoder holds beside its output, at any scale.
    pub(crate) scratch_bytes: u64,
    /// If it can be decoded at a reduced scale: what the decoder then also holds for each pixel of its output.
    pub(crate) plane_bytes: Option<u64>,
}

/// The size at which a JPEG is decoded, in eighths of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scale(pub(crate) u32);

impl Scale {
    pub const FULL: Self = Self(8);

    pub(crate) fn of(self, Size { width, height }: Size) -> Size {
        Size { width: (width * self.0).div_ceil(8), height: (height * self.0).div_ceil(8) }
    }
}

impl Header {
    /// As a viewer shows it.
    pub fn upright(&self) -> Size {
        self.turned(self.stored)
    }

    /// The largest scale at which `layout`'s crops can be made in `limit_bytes`. It never loses detail that they keep.
    pub fn scale_for(&self, layout: &Layout, limit_bytes: u64) -> Result<Scale, Fault> {
        let (target, mut needed_bytes) = (self.turned(layout.stages[0]), u64::MAX);
        let is_enough = |scale: &Scale| {
            let Size { width, height } = scale.of(self.stored);
            *scale == Scale::FULL || (self.plane_bytes.is_some() && width >= target.width && height >= target.height)
        };
        for scale in (1..=8).rev().map(Scale).take_while(is_enough) {
            let between = between_passes(scale.of(self.stored), target);
            needed_bytes = needed_bytes.min(self.peak_bytes(scale, 3 * (between.area() + target.area())));
            if needed_bytes <= limit_bytes {
                return Ok(scale);
            }
        }
        Err(Fault::Large { size: self.upright(), needed_bytes, limit_bytes })
    }

    /// The cheapest scale at which the whole file is read, if that fits.
    pub(crate) fn least_scale(&self, limit_bytes: u64) -> Result<Scale, Fault> {
        let (size, scale) = (self.upright(), if self.plane_bytes.is_some() { Scale(1) } else { Scale::FULL });
        if size.area() > PIXELS_MAX || size.width.max(size.height) > SIDE_MAX {
            return Err(Fault::Enormous(size));
        }
        match self.peak_bytes(scale, 0) {
            _ if size.area() == 0 => Err(Fault::damaged("it has no pixels")),
            needed_bytes if needed_bytes > limit_bytes => Err(Fault::Large { size, needed_bytes, limit_bytes }),
            _ => Ok(scale),
        }
    }

    /// Resizing takes the room that the decoder has freed.
    fn peak_bytes(&self, scale: Scale, resizing_bytes: u64) -> u64 {
        let planes = self.plane_bytes.filter(|_| scale != Scale::FULL).unwrap_or(0) * scale.of(self.stored).area();
        let rows = SIDE_BYTES * u64::from(self.stored.width.max(self.stored.height));
        FIXED_BYTES
            + rows
            + self.file_bytes
            + self.output_bytes(scale)
            + resizing_bytes.max(self.scratch_bytes + planes)
    }

    /// With room to become RGB where it lies.
    pub(crate) fn output_bytes(&self, scale: Scale) -> u64 {
        scale.of(self.stored).area() * self.pixel_bytes.max(3)
    }

    pub(crate) fn orientation(&self) -> Orientation {
        Orientation::from_exif(self.orientation).unwrap_or(Orientation::NoTransforms)
    }

    /// From a stored size to an upright one, or back.
    pub(crate) fn turned(&self, size: Size) -> Size {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let is_sideways = matches!(self.orientation(), Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        if is_sideways { size.transposed() } else { size }
    }
}

/// EXIF's number. A converter may copy JPEG's label into a WebP or a PNG, along with the data.
pub(crate) fn orientation_in(exif: Option<&Vec<u8>>) -> u8 {
    let data = exif.map(|exif| exif.strip_prefix(b"Exif\0\0").unwrap_or(exif));
    data.and_then(Orientation::from_exif_chunk).map_or(1, Orientation::to_exif)
}

/// Resizing changes one side at a time. Pillow takes the width first, and rounds between the passes. So do we, unless
/// the picture between them would be larger than both the others.
pub(crate) fn between_passes(from: Size, to: Size) -> Size {
    if to.width > from.width && to.height < from.height {
        Size { width: from.width, height: to.height }
    } else {
        Size { width: to.width, height: from.height }
    }
}
