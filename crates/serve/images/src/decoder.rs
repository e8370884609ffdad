//! From a file of any of the four formats to RGB. Of an animation it is the first frame.

use std::io::Cursor;

use image::{ColorType, ImageDecoder, ImageFormat, ImageReader};
use plimsoll_processor::Size;

use crate::header::orientation_in;
use crate::jpeg::Jpeg;
use crate::picture::Picture;
use crate::{Fault, Header, Scale};

pub(crate) struct Decoder<'a> {
    pub header: Header,
    codec: Codec<'a>,
}

enum Codec<'a> {
    Jpeg(Box<Jpeg<'a>>),
    Other(Box<dyn ImageDecoder + 'a>),
}

impl<'a> Decoder<'a> {
    /// The format is known by the file's first bytes, since clients often declare another.
    pub fn open(file: &'a [u8]) -> Result<Self, Fault> {
        let (format, scratch_pixel_bytes) = match image::guess_format(file) {
            Ok(ImageFormat::Jpeg) => {
                return Jpeg::open(file).map(|(jpeg, header)| Self { header, codec: Codec::Jpeg(jpeg.into()) });
            }
            Ok(ImageFormat::Png) => (ImageFormat::Png, 0),
            // Planes, or a whole picture in RGBA.
            Ok(ImageFormat::WebP) => (ImageFormat::WebP, 4),
            // A frame's indices and its colours.
            Ok(ImageFormat::Gif) => (ImageFormat::Gif, 5),
            other => return Err(Fault::Format(describe(file, other.ok()))),
        };
        let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder().map_err(Fault::damaged)?;
        let (width, height) = decoder.dimensions();
        let stored = Size { width, height };
        let header = Header {
            stored,
            orientation: orientation_in(decoder.exif_metadata().map_err(Fault::damaged)?.as_ref()),
            file_bytes: file.len() as u64,
            pixel_bytes: decoder.color_type().bytes_per_pixel().into(),
            scratch_bytes: stored.area().saturating_mul(scratch_pixel_bytes),
            plane_bytes: None,
        };
        Ok(Self { header, codec: Codec::Other(Box::new(decoder)) })
    }

    /// As it is stored, which may not be upright.
    pub fn read(self, scale: Scale) -> Result<Picture, Fault> {
        let (size, mut rgb) = (scale.of(self.header.stored), vec![0; self.header.output_bytes(scale) as usize]);
        match self.codec {
            Codec::Jpeg(jpeg) => jpeg.read(scale, &mut rgb)?,
            Codec::Other(decoder) => {
                // Narrow pixels lie at the end, so that writing RGB from the start never overtakes them.
                let (color, start) = (decoder.color_type(), rgb.len() - decoder.total_bytes() as usize);
                decoder.read_image_boxed(&mut rgb[start..]).map_err(Fault::damaged)?;
                if color != ColorType::Rgb8 {
                    flatten(&mut rgb, start, color);
                }
            }
        }
        rgb.truncate(3 * size.area() as usize);
        Ok(Picture { size, rgb })
    }
}

/// Makes RGB of the pixels from `start` on, with a white ground behind whatever is transparent.
fn flatten(bytes: &mut [u8], start: usize, color: ColorType) {
    let (channels, pixel_bytes) = (usize::from(color.channel_count()), usize::from(color.bytes_per_pixel()));
    for (index, at) in (start..bytes.len()).step_by(pixel_bytes).enumerate() {
        let sample = |channel: usize| match pixel_bytes == channels {
            true => u32::from(bytes[at + channel]),
            false => (u32::from(u16::from_ne_bytes([0, 1].map(|byte| bytes[at + 2 * channel + byte]))) + 128) / 257,
        };
        let alpha = if color.has_alpha() { sample(channels - 1) } else { 255 };
        let shown = |channel| ((sample(channel) * alpha + 255 * (255 - alpha) + 127) / 255) as u8;
        let pixel = if color.has_color() { [0, 1, 2].map(shown) } else { [shown(0); 3] };
        bytes[3 * index..][..3].copy_from_slice(&pixel);
    }
}

/// What people send by mistake, or because their phone saved it so.
fn describe(file: &[u8], format: Option<ImageFormat>) -> String {
    let kind = match (format, file.get(4..12)) {
        (Some(format), _) => return format!("in the format {}", format!("{format:?}").to_uppercase()),
        (_, Some(b"ftypheic" | b"ftypheix" | b"ftypmif1")) => "in the format HEIC",
        (_, Some([b'f', b't', b'y', b'p', ..])) => "video or audio",
        _ if file.is_empty() => "empty",
        _ if file.starts_with(b"%PDF") => "a PDF",
        _ if file.trim_ascii_start().starts_with(b"<") => "SVG or a web page",
        _ => "in no known format",
    };
    kind.to_owned()
}
