//! Pixels in RGB, and what a layout does to them.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::metadata::Orientation;
use image::{DynamicImage, RgbImage};
use plimsoll_processor::{Crop, Filter, Layout, Size};

use crate::Header;
use crate::header::between_passes;

const WHOLE: &str = "a picture has three bytes for each of its pixels";

pub(crate) struct Picture {
    pub size: Size,
    pub rgb: Vec<u8>,
}

impl Picture {
    /// The pixels of all the crops, one after another. It is turned upright once it is small.
    pub fn into_crops(self, header: &Header, layout: &Layout) -> Vec<u8> {
        let mut picture = self.resized(header.turned(layout.stages[0]), layout.filter).turned(header.orientation());
        let mut crops = Vec::new();
        for (stage, &size) in layout.stages.iter().enumerate() {
            picture = picture.resized(size, layout.filter);
            for crop in layout.crops.iter().filter(|crop| crop.stage == stage) {
                if crops.is_empty() {
                    crops.reserve_exact(layout.crops.iter().map(crop_bytes).sum());
                }
                picture.copy(crop, &mut crops);
            }
        }
        crops
    }

    fn resized(self, size: Size, filter: Filter) -> Self {
        let between = between_passes(self.size, size);
        self.passed(between, filter).passed(size, filter)
    }

    fn passed(self, size: Size, filter: Filter) -> Self {
        if size == self.size {
            return self;
        }
        let options = ResizeOptions::new().resize_alg(match filter {
            Filter::Nearest => ResizeAlg::Nearest,
            Filter::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
            Filter::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
            Filter::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
            Filter::Box => ResizeAlg::Convolution(FilterType::Box),
            Filter::Hamming => ResizeAlg::Convolution(FilterType::Hamming),
        });
        let mut rgb = vec![0; 3 * size.area() as usize];
        let from = TypedImageRef::<U8x3>::from_buffer(self.size.width, self.size.height, &self.rgb).expect(WHOLE);
        let mut to = TypedImage::from_buffer(size.width, size.height, &mut rgb).expect(WHOLE);
        Resizer::new().resize_typed(&from, &mut to, &options).expect("nothing is cropped");
        Self { size, rgb }
    }

    fn turned(self, orientation: Orientation) -> Self {
        let mut image =
            DynamicImage::from(RgbImage::from_raw(self.size.width, self.size.height, self.rgb).expect(WHOLE));
        image.apply_orientation(orientation);
        Self { size: Size { width: image.width(), height: image.height() }, rgb: image.into_bytes() }
    }

    fn copy(&self, crop: &Crop, out: &mut Vec<u8>) {
        let rows = self.rgb.chunks_exact(3 * self.size.width as usize).skip(crop.top as usize);
        for row in rows.take(crop.size.height as usize) {
            out.extend_from_slice(&row[3 * crop.left as usize..][..3 * crop.size.width as usize]);
        }
    }
}

pub(crate) fn crop_bytes(crop: &Crop) -> usize {
    3 * crop.size.area() as usize
}
