//! `scripts/make_images.py` writes what transformers does.

use plimsoll_processor::{Error, Marker, Processor, Size};
use serde_json::{Value, json};

const SIZES: &str = include_str!("../../../../tests/images/sizes.jsonl");

fn processor(config: &Value) -> Processor {
    Processor::of(config).unwrap().unwrap()
}

/// With none of the processor's files.
fn published() -> [Processor; 5] {
    [
        json!({"model_type": "idefics3", "scale_factor": 4, "vision_config": {"patch_size": 16, "image_size": 512}}),
        json!({"model_type": "smolvlm", "scale_factor": 3, "vision_config": {"patch_size": 14, "image_size": 384}}),
        json!({"model_type": "qwen3_5", "vision_config": {}}),
        json!({"model_type": "gemma4", "vision_config": {}}),
        json!({"model_type": "gemma3", "vision_config": {"patch_size": 14, "image_size": 896}}),
    ]
    .map(|config| processor(&config))
}

fn tokens(processor: &Processor, options: Value, width: u32, height: u32) -> Result<usize, Error> {
    let processor = processor.with_options(options.as_object().unwrap())?;
    Ok(processor.layout(Size { width, height }, usize::MAX)?.tokens())
}

#[test]
fn crops_and_markers_are_those_of_transformers() {
    let mut texts = 0;
    for line in SIZES.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let processor = processor(&line["config"]);
        for case in line["cases"].as_array().unwrap() {
            let [width, height, ..] = serde_json::from_value::<[u32; 5]>(case.clone()).unwrap();
            let layout = processor.layout(Size { width, height }, usize::MAX).unwrap();
            let crop = layout.crops[0].size;
            assert_eq!(
                &json!([width, height, layout.crops.len(), crop.width, crop.height]),
                case,
                "{}",
                line["config"]
            );
            if let Some(expected) = line["texts"][format!("{width}x{height}")].as_str() {
                let spell = |marker| if let Marker::Text(text) = marker { text } else { "<image>".into() };
                assert_eq!(String::from_iter(processor.markers(&layout).into_iter().map(spell)), expected);
                texts += 1;
            }
        }
    }
    assert_eq!(texts, 9);
}

#[test]
fn each_family_has_its_published_range_of_caps() {
    let ranges = published().map(|processor| (processor.cap_min(), processor.cap_max()));
    assert_eq!(ranges, [(64, 1088), (81, 1377), (64, 16_384), (70, 280), (256, 256)]);
}

#[test]
fn no_image_exceeds_the_bounds_of_its_cap() {
    for (family, processor) in published().iter().enumerate() {
        for seed in 0..3000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut number = |bits: f64| (rng.f64() * bits).exp2() as u32;
            let (size, cap) = (Size { width: number(16.0), height: number(16.0) }, number(15.0) as usize);
            let (bounds, case) = (processor.bounds(cap), format!("family {family}, {size}, cap {cap}"));
            assert!(bounds.image_tokens <= cap.max(processor.cap_min()), "{case}");
            assert!(bounds.image_tokens <= processor.bounds(cap + 1).image_tokens, "{case}");
            assert_eq!(processor.bounds(bounds.image_tokens), bounds, "{case}");
            let layout = match processor.layout(size, cap) {
                Err(Error::Narrow { .. }) => continue,
                layout => layout.unwrap(),
            };
            assert!((1..=bounds.image_crops).contains(&layout.crops.len()), "{case}");
            for crop in &layout.crops {
                let stage = layout.stages[crop.stage];
                assert!((1..=bounds.crop_tokens).contains(&crop.tokens()), "{case}");
                assert_eq!(
                    3 * crop.size.area() as usize * bounds.crop_tokens,
                    crop.tokens() * bounds.crop_bytes,
                    "{case}"
                );
                assert!(
                    crop.left + crop.size.width <= stage.width && crop.top + crop.size.height <= stage.height,
                    "{case}"
                );
            }
            let largest = layout.stages.iter().map(|stage| 3 * stage.area() as usize).max().unwrap();
            assert!(largest <= bounds.image_bytes + bounds.image_bytes / 30, "{case}");
        }
    }
}

#[test]
fn options_choose_the_size_or_are_refused_by_name() {
    let [idefics3, _, qwen, gemma4, gemma3] = published();
    let cases = [
        (&qwen, json!({"fps": 2, "max_pixels": null}), 2040),
        (&qwen, json!({"max_pixels": 1_003_520}), 943),
        (&qwen, json!({"images_kwargs": {"size": {"shortest_edge": 4_194_304}}}), 4128),
        (&idefics3, json!({"do_image_splitting": false}), 64),
        (&idefics3, json!({"size": {"longest_edge": 1024}}), 320),
        (&idefics3, json!({"max_pixels": 2_000_000}), 448),
        (&gemma4, json!({"max_soft_tokens": 1120}), 1100),
        (&gemma4, json!({"max_pixels": 400_000}), 120),
        (&gemma3, json!({"max_pixels": 1, "do_pan_and_scan": false}), 256),
    ];
    for (processor, options, expected) in cases {
        assert_eq!(tokens(processor, options.clone(), 1920, 1080), Ok(expected), "{options}");
    }
    let refusals = [
        (&qwen, json!({"patch_size": 14}), "\"patch_size\" is not supported"),
        (&qwen, json!({"max_pixels": 0}), "max_pixels is 0"),
        (&qwen, json!({"size": {"height": 64}}), "size is"),
        (&idefics3, json!({"size": {"longest_edge": 1e9}}), "size.longest_edge is"),
        (&gemma4, json!({"max_soft_tokens": 100}), "70, 140, 280, 560 or 1120"),
        (&gemma3, json!({"do_pan_and_scan": true}), "do_pan_and_scan is true"),
    ];
    for (processor, options, expected) in refusals {
        let refusal = tokens(processor, options, 1920, 1080).unwrap_err().to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }
    assert_eq!(qwen.layout(Size::square(999), 9).map(|layout| layout.tokens()), Ok(9));
    assert!(matches!(tokens(&qwen, json!({}), 201, 1), Err(Error::Narrow { .. })));
}

#[test]
fn a_processor_that_disagrees_with_its_tower_is_refused() {
    for (saved, expected) in [
        (json!({"merge_size": 3}), "the image processor's merge_size is 3, but must be 2"),
        (json!({"do_resize": false}), "the image processor's do_resize is false, but must be true"),
        (json!({"image_std": [1, 0, 1]}), "the image processor's image_std is [1,0,1], but must be above zero"),
        (json!({"image_mean": 1e308}), "the image processor's image_mean is 1e+308, but must be three finite numbers"),
        (json!("it is cut short"), "it is cut short"),
    ] {
        let config = json!({"model_type": "qwen3_vl", "vision_config": {}, "image_processor": saved});
        assert_eq!(Processor::of(&config).unwrap_err().to_string(), expected);
    }
    assert_eq!(Processor::of(&json!({"model_type": "qwen3_5"})), Ok(None));
}
