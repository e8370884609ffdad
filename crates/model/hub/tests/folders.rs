mod common;

use std::fs;
use std::path::Path;

use bytemuck::cast_slice;
use common::{fails, safetensors, with_header};
use plimsoll_hub::{Dtype, Error, HubSettings, Source, Weights};
use serde_json::{Value, json};
use tempfile::TempDir;

const INDEX: &str = "model.safetensors.index.json";

fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    folder
}

fn open(model: impl AsRef<Path>) -> Result<Source, Error> {
    let settings = HubSettings::from_variables(|name| matches!(name, "HF_HUB_OFFLINE" | "HF_HOME").then(|| "1".into()));
    Source::open_with(model.as_ref().to_str().unwrap(), None, &settings)
}

fn weights(file: &[u8]) -> Result<Weights, Error> {
    let folder = folder(&[("model.safetensors", file)]);
    open(&folder)?.weights()
}

fn config(text: &[u8]) -> Result<Value, Error> {
    let folder = folder(&[("config.json", text)]);
    open(&folder)?.config()
}

#[test]
fn any_slice_of_any_type_is_read() {
    const SHAPE: [usize; 3] = [2, 3, 9000];
    let values: Vec<f32> = (0..54_000).map(|index| (index % 251) as f32).collect();
    let bf16: Vec<u16> = values.iter().map(|value| (value.to_bits() >> 16) as u16).collect();
    let f16: Vec<u16> = values.iter().map(|&value| half::f16::from_f32(value).to_bits()).collect();
    let weights = weights(&safetensors(&[
        ("odd", "U8", &[1], &[0]),
        ("b", "BF16", &SHAPE, cast_slice(&bf16)),
        ("h", "F16", &SHAPE, cast_slice(&f16)),
        ("f", "F32", &SHAPE, cast_slice(&values)),
    ]))
    .unwrap();
    assert_eq!(Vec::from_iter(weights.names()), ["b", "f", "h", "odd"]);
    assert_eq!(weights.dtype("h"), Some(Dtype::F16));
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut within = |size| rng.usize(..=size / 2)..rng.usize(size / 2..=size);
        let (rows, columns) = (within(6), if seed % 4 == 0 { 0..9000 } else { within(9000) });
        let expected: Vec<u16> = rows.clone().flat_map(|row| bf16[row * 9000..][columns.clone()].to_vec()).collect();
        for name in ["b", "h", "f"] {
            let mut out = vec![u16::MAX; expected.len()];
            weights.read_bf16(name, rows.clone(), columns.clone(), &mut out).unwrap();
            assert!(out == expected, "{name}, seed {seed}");
        }
    }
}

#[test]
fn ties_round_to_even() {
    let weights = weights(&safetensors(&[
        ("f", "F32", &[3], cast_slice(&[0x3F80_8000_u32, 0x3F81_8000, 0x3F80_8001])),
        ("h", "F16", &[3], cast_slice(&[0x3C04_u16, 0x3C0C, 0x3C05])),
    ]));
    for name in ["f", "h"] {
        let mut out = [0; 3];
        weights.as_ref().unwrap().read_bf16(name, 0..1, 0..3, &mut out).unwrap();
        assert_eq!(out, [0x3F80, 0x3F82, 0x3F81]);
    }
}

#[test]
fn a_tensor_that_does_not_suit_is_named() {
    let weights = weights(&safetensors(&[("w", "BF16", &[2, 1], &[0; 4]), ("q", "F8_E4M3", &[2], &[0; 2])])).unwrap();
    weights.check("w", &[2, 1]).unwrap();
    fails(weights.check("w", &[1, 2]), &["\"w\"", "[2, 1]", "[1, 2]"]);
    fails(weights.check("q", &[2]), &["F8_E4M3", "BF16"]);
    fails(weights.check("x", &[2]), &["no tensor \"x\""]);
    fails(weights.read_bf16("w", 2..3, 0..1, &mut [0]), &["at least 3 rows"]);
}

#[test]
fn a_corrupt_header_is_refused() {
    let entry = |name: &str, shape: &str, offsets: &str| {
        format!(r#""{name}": {{"dtype": "F16", "shape": [{shape}], "data_offsets": [{offsets}]}}"#)
    };
    let first = entry("a", "2", "0, 4");
    for (second, cause) in [
        (entry("b", "3", "2, 8"), "offset for tensor `b`"),
        (entry("b", "1", "6, 8"), "offset for tensor `b`"),
        (entry("b", "3", "4, 8"), "invalid shape"),
        (entry("b", "2", "4, 0"), "offset for tensor `b`"),
        (entry("b", "4294967296, 4294967296", "4, 4"), "overflow"),
        (entry("b", "4", "4, 12"), "cut short"),
        (entry("b", "1", "4, 6"), "2 bytes follow"),
        (entry("b", "-2", "4, 8"), "corrupt header"),
        (entry("a", "2", "4, 8"), "offset for tensor `a`"),
    ] {
        fails(weights(&with_header(&format!("{{{first}, {second}}}"), &[0; 8])), &["model.safetensors", cause]);
    }
    fails(weights(&[0xFF; 16]), &["not a safetensors file"]);
    fails(weights(b"version https://git-lfs.github.com/spec/v1\n"), &["git lfs pull"]);
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let whole = safetensors(&[("w", "F32", &[2], &[0; 8])]);
    for length in 0..whole.len() {
        assert!(fails(weights(&whole[..length]), &["cut short", "again"]).is_bad_input());
    }
}

#[test]
fn an_index_must_agree_with_its_shards() {
    let shard = |name| safetensors(&[(name, "BF16", &[1], &[0; 2])]);
    let indexed = |map: Value| {
        let index = json!({"weight_map": map}).to_string();
        let folder = folder(&[("1", &shard("a")), ("2", &shard("b")), ("3", &shard("a")), (INDEX, index.as_bytes())]);
        open(&folder)?.weights()
    };
    assert_eq!(indexed(json!({"a": "1", "b": "2"})).unwrap().names().count(), 2);
    fails(indexed(json!({"a": "1", "b": "4"})), &["has no 4"]);
    fails(indexed(json!({"a": "1", "b": "1"})), &["\"b\"", "lacks it"]);
    fails(indexed(json!({"a": "1", "b": "3"})), &["occurs twice"]);
    fails(indexed(json!({"a": "../1"})), &["outside"]);
    fails(indexed(json!({"a": "/1"})), &["outside"]);
}

#[test]
fn other_formats_and_wrong_paths_are_named() {
    let pickled = folder(&[("pytorch_model.bin", b"")]);
    fails(open(&pickled).unwrap().weights(), &["PyTorch", "safetensors"]);
    let gguf = folder(&[("q4.gguf", b"")]);
    fails(open(&gguf).unwrap().config(), &["q4.gguf", "cut short"]);
    fails(open(gguf.path().join("q5.gguf")), &["q5.gguf", "check the path"]);
    for mistyped in ["./modle", "models/a/b", "confg.json", "a/b/", ""] {
        assert!(fails(open(mistyped), &[mistyped, "check the path"]).is_bad_input());
    }
}

#[test]
fn a_config_may_have_any_name() {
    let folder = folder(&[("small.json", b"{\"a\": 1}"), ("tokenizer.json", b"")]);
    let source = open(folder.path().join("small.json")).unwrap();
    assert_eq!(source.config().unwrap(), json!({"a": 1}));
    assert_eq!(source.file("tokenizer.json").unwrap(), folder.path().join("tokenizer.json"));
    assert_eq!(source.optional_file("generation_config.json").unwrap(), None);
}

#[test]
fn configs_from_python_and_windows_are_read() {
    let text = "\u{FEFF}{\"é\\\\\": [-Infinity, NaN], \"\\\" NaN\": Infinity}";
    let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for bytes in [text.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(config(&bytes).unwrap(), json!({"é\\": [-1e308, null], "\" NaN": 1e308}));
    }
}

#[test]
fn a_bad_config_is_located() {
    fails(config(b"{\n\"a\": NaN,\n}"), &["config.json", "line 3", "correct it"]);
    fails(config(b"[]"), &["expected a map"]);
    fails(config(b"\xFF"), &["UTF-8"]);
    fails(config(&vec![b' '; 17 << 20]), &["16 MiB"]);
}

#[test]
fn a_header_damaged_at_random_is_refused_or_stays_inside_its_file() {
    let sound =
        safetensors(&[("a", "BF16", &[2, 3], &[0; 12]), ("b", "F32", &[2], &[0; 8]), ("c", "F16", &[], &[0; 2])]);
    let (header, data) = sound[8..].split_at(sound.len() - 8 - 22);
    let parts = ["0", "1", "9", "-", ",", "[", "]", "\"", "null", "F32", "4294967296", "18446744073709551615", "0,"];
    let mut accepted = 0;
    for seed in 0..3000 {
        let (mut rng, mut header) = (fastrand::Rng::with_seed(seed), String::from_utf8(header.to_vec()).unwrap());
        for _ in 0..rng.u8(1..3) {
            let at = rng.usize(..header.len() - 1);
            header.replace_range(at..at + rng.usize(..2), rng.choice(parts).unwrap());
        }
        let mut file = with_header(&header, data);
        file[rng.usize(..8)] ^= if seed % 10 == 0 { rng.u8(..) } else { 0 };
        let Ok(weights) = weights(&file).inspect_err(|error| assert!(error.is_bad_input(), "seed {seed}")) else {
            continue;
        };
        accepted += 1;
        for name in weights.names() {
            let shape = weights.shape(name).unwrap();
            let (values, columns) = (shape.iter().product::<usize>(), shape.last().copied().unwrap_or(1));
            assert!((1..=data.len()).contains(&values), "seed {seed}: {header}");
            let read = weights.read_f32(name, 0..values / columns, 0..columns, &mut vec![0.0; values]);
            assert!(read.is_ok() || weights.dtype(name).is_none(), "seed {seed}: {header}");
        }
    }
    assert!(accepted > 100, "only {accepted} headers were read");
}

#[test]
fn a_config_with_a_tower_gets_its_image_processor_or_the_reason_why_not() {
    let folder = tempfile::tempdir().unwrap();
    let after = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        Source::open(folder.path().to_str().unwrap(), None).unwrap().model_config().unwrap()["image_processor"].take()
    };
    assert!(after("config.json", r#"{"vision_config": {}}"#).is_null());
    assert!(
        after("preprocessor_config.json", "{").as_str().unwrap().contains("preprocessor_config.json is not the JSON")
    );
    assert_eq!(after("preprocessor_config.json", r#"{"resample": 1}"#)["resample"], 1);
    assert_eq!(after("processor_config.json", r#"{"image_seq_len": 4}"#)["resample"], 1);
    assert_eq!(after("processor_config.json", r#"{"image_processor": {"resample": 3}}"#)["resample"], 3);
    assert!(after("config.json", "{}").is_null());
}
