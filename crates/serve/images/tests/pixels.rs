//! `scripts/make_images.py` writes the files, and what Pillow and transformers make of them.

use std::io::Cursor;

use image::{DynamicImage, ImageFormat, Rgba, RgbaImage};
use plimsoll_images::{Fault, Header, Order, Scale, answer, crops_in, header_in};
use plimsoll_processor::{Crop, Filter, Layout, Processor, Size};
use serde_json::Value;

const LIMIT_BYTES: u64 = 64 << 20;

fn file(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../../tests/images/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn forms() -> Vec<(String, u32, u32)> {
    serde_json::from_slice(&file("forms.json")).unwrap()
}

fn examine(file: &[u8]) -> Result<Header, Fault> {
    header_in(&answer([&Order::Examine { limit_bytes: LIMIT_BYTES }.to_bytes(), file].concat()))
}

fn crops(file: &[u8], layout: &Layout, scale: Scale) -> Vec<u8> {
    let order = Order::Crop { layout: layout.clone(), scale }.to_bytes();
    crops_in(answer([&order, file].concat()), layout).unwrap().concat()
}

fn whole(size: Size) -> Layout {
    Layout {
        filter: Filter::Bicubic,
        stages: vec![size],
        crops: vec![Crop { stage: 0, left: 0, top: 0, size, grid: size }],
    }
}

/// The largest and the mean.
fn differences(ours: &[u8], theirs: &[u8]) -> (u8, f64) {
    assert_eq!(ours.len(), theirs.len());
    let each = ours.iter().zip(theirs).map(|(ours, theirs)| ours.abs_diff(*theirs));
    (each.clone().max().unwrap(), each.map(f64::from).sum::<f64>() / ours.len() as f64)
}

fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

#[test]
fn every_form_comes_out_as_a_viewer_shows_it() {
    let sheet = image::load_from_memory(&file("forms.png")).unwrap();
    for (index, (name, width, height)) in (0..).zip(forms()) {
        let (file, size) = (file(&format!("forms/{name}")), Size { width, height });
        assert_eq!(examine(&file).map(|header| header.upright()), Ok(size), "{name}");
        let expected = sheet.crop_imm(0, sheet.width() * index, width, height).into_bytes();
        let (largest, mean) = differences(&crops(&file, &whole(size), Scale::FULL), &expected);
        // Decoders of JPEG may round and interpolate as they like.
        let is_close = if name.ends_with("jpg") { largest <= 8 && mean < 0.6 } else { largest <= 1 };
        assert!(is_close, "{name}: {largest}, {mean}");
    }
}

#[test]
fn sixteen_bits_with_transparency_are_scaled_and_put_on_white() {
    let image = image::ImageBuffer::from_pixel(2, 1, Rgba([0xffff_u16, 0x8080, 0, 0x8080]));
    let size = Size { width: 2, height: 1 };
    assert_eq!(crops(&encoded(image, ImageFormat::Png), &whole(size), Scale::FULL), [255, 191, 127].repeat(2));
}

#[test]
fn crops_have_the_pixels_of_transformers() {
    let (scene, configs) = (file("scene.png"), serde_json::from_slice::<Vec<Value>>(&file("resized.json")).unwrap());
    for (index, config) in configs.iter().enumerate() {
        let processor = Processor::of(config).unwrap().unwrap();
        let layout = processor.layout(examine(&scene).unwrap().upright(), usize::MAX).unwrap();
        let expected = image::load_from_memory(&file(&format!("resized/{index}.png"))).unwrap().into_bytes();
        let (largest, mean) = differences(&crops(&scene, &layout, Scale::FULL), &expected);
        assert!(largest <= 2 && mean < 0.05, "{config}: {largest}, {mean}");
    }
}

#[test]
fn decoding_takes_no_more_than_the_header_promises() {
    for (width, height) in [(700, 500), (16_000, 3), (3, 16_000)] {
        let image = DynamicImage::from(RgbaImage::from_pixel(width, height, Rgba([1, 2, 3, 255])));
        let files = [
            encoded(image.clone(), ImageFormat::Png),
            encoded(image.to_rgb8(), ImageFormat::WebP),
            encoded(image.clone(), ImageFormat::Gif),
        ];
        for (format, file) in files.iter().enumerate() {
            let layout = Layout { filter: Filter::Lanczos, ..whole(Size::square(64)) };
            let Err(Fault::Large { needed_bytes, .. }) = examine(file).unwrap().scale_for(&layout, 0) else { panic!() };
            let taken = allocation_counter::measure(|| drop(crops(file, &layout, Scale::FULL))).bytes_max;
            assert!(taken <= needed_bytes, "{width} by {height}, format {format}: {taken} of {needed_bytes}");
        }
    }
}

#[test]
fn a_jpeg_is_decoded_smaller_where_memory_is_short_and_stays_within_it() {
    for name in ["baseline", "progressive", "cmyk"] {
        let (file, layout) = (file(&format!("large/{name}.jpg")), whole(Size::square(64)));
        let (header, mut scales) = (examine(&file).unwrap(), Vec::new());
        for limit_bytes in (1..200).map(|step| step * 100_000) {
            // The least limit for each scale.
            let Some(scale) = header.scale_for(&layout, limit_bytes).ok().filter(|it| !scales.contains(it)) else {
                continue;
            };
            let taken = allocation_counter::measure(|| drop(crops(&file, &layout, scale))).bytes_max;
            assert!(taken <= limit_bytes, "{name} at {scale:?}: {taken} of {limit_bytes}");
            let (_, mean) = differences(&crops(&file, &layout, scale), &crops(&file, &layout, Scale::FULL));
            assert!(mean < 1.0, "{name} at {scale:?}: {mean}");
            scales.push(scale);
        }
        assert!(scales.len() > 3 && scales.contains(&Scale::FULL), "{name}: {scales:?}");
    }
}

#[test]
fn a_cut_file_is_refused_unless_its_first_picture_is_whole() {
    for (name, width, height) in forms() {
        let (file, layout) = (file(&format!("forms/{name}")), whole(Size { width, height }));
        let pixels = crops(&file, &layout, Scale::FULL);
        for cut in (0..file.len()).step_by(7).map(|end| &file[..end]) {
            if let Ok(header) = examine(cut) {
                assert_eq!(header.upright(), layout.stages[0], "{name} at {}", cut.len());
                assert!(crops(cut, &layout, Scale::FULL) == pixels, "{name} at {} of {}", cut.len(), file.len());
            }
        }
    }
}

#[test]
fn a_camera_s_stray_bytes_and_attached_video_change_nothing() {
    for name in ["forms/plain.jpg", "forms/progressive.jpg"] {
        let (file, layout) = (file(name), whole(Size { width: 27, height: 18 }));
        let (after_jfif, end) = (20, file.len() - 2);
        let forms = [
            [&file[..], b"\0\0\0\x18ftypmp42\xff\xd8\xff\xda"].concat(),
            [&file[..after_jfif], &[0; 9], &file[after_jfif..]].concat(),
            [&file[..end], &[0; 40], &file[end..]].concat(),
        ];
        for (index, form) in forms.iter().enumerate() {
            assert_eq!(examine(form).err(), None, "{name}, {index}");
            assert!(crops(form, &layout, Scale::FULL) == crops(&file, &layout, Scale::FULL), "{name}, {index}");
        }
    }
}

#[test]
fn a_jpeg_s_profile_and_depth_map_take_no_memory() {
    let (jpeg, layout) = (file("forms/plain.jpg"), whole(Size { width: 27, height: 18 }));
    let segment = |marker: u8, head: &[u8]| {
        [&[0xff, marker], &(head.len() as u16 + 60_002).to_be_bytes(), head, &[0; 60_000]].concat()
    };
    let profile = (1..=40).flat_map(|index| segment(0xe2, &[&b"ICC_PROFILE\0"[..], &[index, 40]].concat()));
    let depths = (0..40_u32).flat_map(|index| {
        let place = [40 * 60_000, index * 60_000].map(u32::to_be_bytes).concat();
        segment(0xe1, &[&b"http://ns.adobe.com/xmp/extension/\0"[..], &[b'0'; 32], &place].concat())
    });
    for metadata in [Vec::from_iter(profile), Vec::from_iter(depths)] {
        let file = [&jpeg[..2], &metadata, &jpeg[2..]].concat();
        let Err(Fault::Large { needed_bytes, .. }) = examine(&file).unwrap().scale_for(&layout, 0) else { panic!() };
        let taken = allocation_counter::measure(|| drop(crops(&file, &layout, Scale::FULL))).bytes_max;
        assert!(taken <= needed_bytes, "{taken} of {needed_bytes}");
    }
}

#[test]
fn a_webp_is_turned_even_if_its_exif_has_jpeg_s_label() {
    let mut webp = file("forms/turned-8.webp");
    let chunk = webp.windows(4).position(|name| name == b"EXIF").unwrap();
    webp.splice(chunk + 8..chunk + 8, *b"Exif\0\0");
    for at in [4, chunk + 4] {
        let length = u32::from_le_bytes(webp[at..][..4].try_into().unwrap());
        webp[at..][..4].copy_from_slice(&(length + 6).to_le_bytes());
    }
    assert_eq!(examine(&webp).unwrap().upright(), Size { width: 18, height: 27 });
}

#[test]
fn sizes_are_refused_from_the_header_alone() {
    let mut jpeg = file("forms/progressive.jpg");
    let frame = jpeg.windows(2).position(|marker| marker == [0xff, 0xc2]).unwrap();
    for (side, is_enormous) in [(50_000_u16, true), (10_000, false)] {
        jpeg[frame + 5..][..4].copy_from_slice(&side.to_be_bytes().repeat(2));
        let counted = allocation_counter::measure(|| match examine(&jpeg).unwrap_err() {
            Fault::Enormous(size) => assert!(is_enormous && size == Size::square(side.into())),
            fault => assert!(!is_enormous && matches!(fault, Fault::Large { .. }), "{fault}"),
        });
        assert!(counted.bytes_max < 1 << 20);
    }
}

#[test]
fn other_formats_are_named() {
    let files: [(&[u8], _); 4] =
        [(b"\0\0\0\x18ftypheic", "HEIC"), (b"BM\0\0\0\0\0\0", "BMP"), (b"%PDF-1.7", "a PDF"), (b"\n<svg", "SVG")];
    for (file, name) in files {
        assert!(examine(file).unwrap_err().to_string().contains(name), "{name}");
    }
}
