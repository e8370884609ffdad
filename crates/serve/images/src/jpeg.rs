//! JPEG, through the decoder that the `image` crate uses. That crate's own wrapper fills in what a cut file lacks,
//! copies the file, and cannot decode at a reduced scale.

use plimsoll_processor::Size;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, JpegScale, SampleRatios};

use crate::header::orientation_in;
use crate::{Fault, Header, Scale};

pub(crate) struct Jpeg<'a>(JpegDecoder<ZCursor<&'a [u8]>>);

impl<'a> Jpeg<'a> {
    pub fn open(file: &'a [u8]) -> Result<(Self, Header), Fault> {
        let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
        // It would copy colour profiles, and the megabytes of XMP in which a phone keeps a portrait's depths.
        let options = options.jpeg_set_max_metadata_size(0);
        // Cameras leave stray bytes among their headers.
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options.set_strict_mode(false));
        decoder.decode_headers().map_err(Fault::damaged)?;
        let info = decoder.info().ok_or_else(|| Fault::damaged("it has no frame"))?;
        let stored = Size { width: info.width.into(), height: info.height.into() };
        let quarter_planes = match (info.components, info.sample_ratio) {
            (3, SampleRatios::HV) => 6,
            (3, SampleRatios::H | SampleRatios::V) => 8,
            (components, _) => 4 * u64::from(components),
        };
        // A progressive file's coefficients, of two bytes each, in whole blocks.
        let padded = Size { width: stored.width.next_multiple_of(16), height: stored.height.next_multiple_of(16) };
        let is_buffered = decoder.buffers_all_coefficients() != Some(false);
        let header = Header {
            stored,
            orientation: orientation_in(decoder.exif()),
            file_bytes: file.len() as u64,
            pixel_bytes: 3,
            scratch_bytes: if is_buffered { padded.area() * quarter_planes / 2 } else { 0 },
            plane_bytes: decoder.scaled_dimensions(JpegScale::Eighth).map(|_| 2 * u64::from(info.components)),
        };
        Ok((Self(decoder), header))
    }

    pub fn read(mut self, scale: Scale, rgb: &mut [u8]) -> Result<(), Fault> {
        use JpegScale::{Eighth, FiveEighths, Half, Quarter, SevenEighths, ThreeEighths, ThreeQuarters};
        let reduced = [Eighth, Quarter, ThreeEighths, Half, FiveEighths, ThreeQuarters, SevenEighths];
        let options = self.0.options().set_strict_mode(true).jpeg_set_out_colorspace(ColorSpace::RGB);
        self.0.set_options(options.jpeg_set_scale(reduced.get(scale.0 as usize - 1).copied()));
        self.0.decode_into(rgb).map_err(Fault::damaged)
    }
}
