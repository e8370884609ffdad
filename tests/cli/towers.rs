//! Every family with a vision tower against transformers: the graph on saved pixels, and then the server on pictures.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use half::f16;
use plimsoll_backend::Pixels;
use plimsoll_conformance::{Half, ImageScript, ScriptedCrop, ScriptedInput, error};
use plimsoll_cpu::Path;
use plimsoll_cpu::selftest::CpuHarness;
use plimsoll_families::{CheckpointHints, Model};
use plimsoll_graph::{Elementwise, Factor, Graph, Merge, Node, Op, Rows, WeightType};
use plimsoll_hub::Source;
use plimsoll_weights::Tensors;
use serde_json::{Value, json};

use crate::checkpoints::{Tensor, rewrite};
use crate::families::numbers;
use crate::harness::{BINARY, Folder, Server, fixtures};

/// Each fixture, with the parts of it that the comparison must be able to miss.
const FIXTURES: [(&str, &[ModelPart]); 9] = {
    use ModelPart::*;
    [
        ("idefics3", &[Places]),
        ("qwen3_5", &[Places, TowerRope, ThreeAxes]),
        ("qwen3_5_moe", &[Places, TowerRope, ThreeAxes]),
        ("qwen3_vl", &[Places, TowerRope, ThreeAxes, DeepFeatures]),
        ("qwen3_vl_moe", &[Places, TowerRope, ThreeAxes, DeepFeatures]),
        ("gemma4-clipped", &[Places, TowerRope, Clipping]),
        ("gemma4-standardised", &[Places, TowerRope, Standardising, Spans]),
        ("gemma4-fp8", &[Places, TowerRope]),
        ("gemma3", &[Places, Spans]),
    ]
};
/// Of a media row's values as a share of their usual size, and of a logprob. Keys and values are kept in 16 bits.
const TOLERANCE: f64 = 0.06;

#[derive(Clone, Copy, Debug)]
enum ModelPart {
    Places,
    TowerRope,
    DeepFeatures,
    ThreeAxes,
    Spans,
    Clipping,
    Standardising,
}

impl ModelPart {
    fn switch_off(self, node: &mut Node) {
        let unchanged = Op::from(Elementwise::Scale(Factor::Constant(1.0)));
        match (self, &mut node.op) {
            (Self::Places, Op::AddPlace(_)) | (Self::Clipping, Op::Elementwise(Elementwise::Clamp(_))) => {
                node.op = unchanged
            }
            (Self::DeepFeatures, Op::Media(media)) if media.adds => node.op = unchanged,
            (Self::TowerRope, Op::Angles(rope)) if node.output.rows == Rows::Patches => rope.frequencies.fill(0.0),
            (Self::ThreeAxes, Op::Angles(rope)) if node.output.rows == Rows::Tokens => rope.axes.fill(0),
            (Self::Spans, Op::Attention(attention)) => attention.sees_spans = false,
            (Self::Standardising, Op::Merge(Merge::Mean(mean))) => mean.standardise = None,
            _ => {}
        }
    }
}

/// In BF16, the rounding of such small models would hide faults.
fn precise_path() -> Path {
    Path::available().into_iter().find(|path| path.half() == Half::F16).unwrap_or(Path::best())
}

/// A checkpoint, and what transformers made of its saved pixels.
struct Saved {
    graph: Graph,
    tensors: Tensors,
    script: ImageScript,
    media: Vec<Vec<f32>>,
    logprobs: Vec<f64>,
}

impl Saved {
    fn open(name: &str) -> Self {
        let folder = Folder::tower(name);
        let source = Source::open(folder.path().to_str().unwrap(), None).unwrap();
        let (config, weights) = (source.model_config().unwrap(), source.weights().unwrap());
        let hints = CheckpointHints { has: &|name| weights.shape(name).is_some(), tower: true, ..Default::default() };
        let findings = plimsoll_weights::findings(&weights, &Model::for_checkpoint(&config, hints).unwrap()).unwrap();
        let model = Model::for_checkpoint(&config, CheckpointHints { findings, ..hints }).unwrap();
        let tower = model.graph.tower.unwrap_or_else(|| panic!("{name}: {:?}", model.tower_fault));

        let expected = folder.json("expected.json");
        let mut prompt =
            ScriptedInput { tokens: serde_json::from_value(expected["tokens"].clone()).unwrap(), ..Default::default() };
        let mut bytes = fs::read(folder.path().join("pixels.bin")).unwrap().into_iter();
        for [start, rows, columns] in serde_json::from_value::<Vec<[usize; 3]>>(expected["crops"].clone()).unwrap() {
            let pixels = bytes.by_ref().take(3 * rows * columns * tower.token_patches() * tower.patch_size.pow(2));
            prompt.crops.push(ScriptedCrop { start, rows, columns, pixels: Arc::new(Pixels(pixels.collect())) });
        }
        let media = fs::read(folder.path().join("media.bin")).unwrap();
        Self {
            tensors: Tensors::open(weights, &model).unwrap(),
            graph: model.graph,
            script: ImageScript { tower, prompts: vec![prompt] },
            media: vec![media.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect()],
            logprobs: numbers(&expected["logprobs"]),
        }
    }

    /// The largest of the media rows, and of the logprobs.
    fn errors(&self, graph: &Graph, ranks: usize) -> [f64; 2] {
        let setup =
            CpuHarness { ranks, step_tokens: 80, ..CpuHarness::new(precise_path(), 1) }.for_images(&self.script, 2);
        let read = |name: &str, rows, columns, out: plimsoll_graph::Values| {
            self.tensors.read(name, rows, columns, out).unwrap();
            Ok(())
        };
        let got = setup.images(graph, &self.script, &read).unwrap();
        let logprobs = got.logits.iter().zip(&self.script.prompts[0].tokens[1..]).map(|(logits, &next)| {
            f64::from(logits[next as usize]) - logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln()
        });
        let errors = logprobs.zip(&self.logprobs).map(|(got, expected)| (got - expected).abs());
        [error(&got.media, &self.media).into(), errors.max_by(f64::total_cmp).unwrap()]
    }
}

#[test]
fn on_saved_pixels_every_family_agrees_with_transformers_and_needs_each_of_its_parts() {
    for (name, parts) in FIXTURES {
        let saved = Saved::open(name);
        let is_packed = saved.graph.tower_weights().iter().any(|it| matches!(it.stored, WeightType::Packed(_)));
        assert_eq!(is_packed, name.ends_with("fp8"), "{name}");
        for ranks in [1, 2, 5] {
            let errors = saved.errors(&saved.graph, ranks);
            assert!(errors.iter().all(|&error| error < TOLERANCE), "{name} on {ranks} ranks: {errors:?}");
        }
        for part in parts {
            let mut graph = saved.graph.clone();
            graph.nodes.iter_mut().for_each(|node| part.switch_off(node));
            let [_, logprob] = saved.errors(&graph, 1);
            assert!(logprob > 3.0 * TOLERANCE, "{name} is only {logprob} off without {part:?}");
        }
    }
}

/// The fixture's question about its two pictures.
fn question(folder: &Folder) -> Value {
    let mut content = Vec::new();
    for (index, text) in folder.json("expected.json")["texts"].as_array().unwrap().iter().enumerate() {
        content.push(json!({ "type": "text", "text": text }));
        if let Ok(picture) = fs::read(folder.path().join(format!("{index}.png"))) {
            let url = format!("data:image/png;base64,{}", STANDARD.encode(picture));
            content.push(json!({ "type": "image_url", "image_url": { "url": url } }));
        }
    }
    json!({
        "messages": [{ "role": "user", "content": content }],
        "max_tokens": 5, "temperature": 0, "logprobs": true, "return_tokens_as_token_ids": true,
    })
}

fn assert_answers_as_transformers(folder: &Folder, flags: &str, case: &str) {
    let arguments = folder.serve_arguments(&format!("--max-model-len 256 --max-num-batched-tokens 80 {flags}"));
    let server = Server::start(Command::new(BINARY).args(arguments).env("PLIMSOLL_CPU_KERNELS", precise_path().name()));
    let (status, reply) = server.ask("/v1/chat/completions", &question(folder));
    assert_eq!(status, 200, "{case}: {reply}");
    let expected = folder.json("expected.json");
    assert_eq!(reply["usage"]["prompt_tokens"], expected["prompt_tokens"], "{case}");
    let (answer, prompt) =
        (&reply["choices"][0]["logprobs"]["content"], expected["prompt_tokens"].as_u64().unwrap() as usize);
    for (index, logprob) in numbers(&expected["logprobs"])[prompt - 1..].iter().enumerate() {
        assert_eq!(answer[index]["token"], format!("token_id:{}", expected["tokens"][prompt + index]), "{case}");
        let error = (answer[index]["logprob"].as_f64().unwrap() - logprob).abs();
        assert!(error < TOLERANCE, "{case}: logprob {index} is off by {error}");
    }
}

#[test]
fn a_chat_about_two_pictures_agrees_with_transformers_alone_and_on_two_ranks() {
    for (name, _) in FIXTURES {
        for flags in ["", "-tp 2"] {
            assert_answers_as_transformers(&Folder::tower(name), flags, &format!("{name} {flags}"));
        }
    }
}

#[test]
fn smolvlm2_is_served_as_idefics3_is() {
    let folder = Folder::tower("idefics3").with_config(json!({ "model_type": "smolvlm" }));
    assert_answers_as_transformers(&folder, "", "smolvlm");
}

/// Gemma 3 is published with the first of its names.
#[test]
fn a_tower_is_found_under_each_name_that_checkpoints_give_it() {
    let nested = [
        ("multi_modal_projector.", "model.multi_modal_projector."),
        ("language_model.model.", "model.language_model."),
    ];
    for (name, renames) in [
        ("gemma3", vec![("vision_tower.", "vision_tower.vision_model.")]),
        ("gemma3", [&nested[..], &[("vision_tower.", "model.vision_tower.vision_model.")]].concat()),
        ("gemma3", [&nested[..], &[("vision_tower.", "model.vision_tower.")]].concat()),
        ("qwen3_vl", vec![("model.visual.", "visual."), ("model.language_model.", "model.")]),
        ("qwen3_5", vec![("model.visual.", "model.language_model.visual.")]),
    ] {
        let folder = Folder::tower(name);
        rewrite(&folder, |tensors| {
            for (old, new) in &renames {
                let moved = Vec::from_iter(tensors.extract_if(.., |name, _| name.starts_with(old)));
                assert!(!moved.is_empty(), "{name} has no {old}");
                tensors.extend(moved.into_iter().map(|(name, tensor)| (name.replacen(old, new, 1), tensor)));
            }
        });
        assert_answers_as_transformers(&folder, "", &format!("{renames:?}"));
    }
}

/// Qwen3-VL with random experts in FP8, which have a scale for each block of 16 by 16.
fn with_fp8_experts(are_transposed: bool) -> Folder {
    let (folder, width) = (Folder::tower("qwen3_vl_moe"), 64);
    let mut text = folder.json("config.json")["text_config"].take();
    text["moe_intermediate_size"] = width.into();
    let fp8 =
        json!({ "quant_method": "fp8", "weight_block_size": [16, 16], "ignored_layers": ["self_attn", "visual"] });
    let stack = |dtype: &str, [rows, columns]: [usize; 2], value: fn(usize) -> Vec<u8>| {
        let shape = if are_transposed { [4, columns, rows] } else { [4, rows, columns] };
        let bytes = (0..4 * rows * columns).flat_map(|at| {
            let (expert, line, along) = (at / (rows * columns), at / shape[2] % shape[1], at % shape[2]);
            let (row, column) = if are_transposed { (along, line) } else { (line, along) };
            value(((expert * rows + row) * columns + column).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40)
        });
        Tensor { dtype: dtype.into(), shape: shape.into(), bytes: bytes.collect() }
    };
    rewrite(&folder, |tensors| {
        for name in Vec::from_iter(tensors.keys().filter(|name| name.contains(".experts.")).cloned()) {
            let shape = if name.ends_with("down_proj") { [24, width] } else { [2 * width, 24] };
            let scale = |random| ((1 + random % 9) as f32 / 16.0).to_le_bytes().into();
            tensors.insert(format!("{name}_scale_inv"), stack("F32", shape.map(|len: usize| len.div_ceil(16)), scale));
            tensors.insert(name, stack("F8_E4M3", shape, |random| vec![random as u8 & 0xbf]));
        }
    });
    folder.with_config(json!({ "text_config": text, "quantization_config": fp8 }))
}

#[test]
fn experts_in_fp8_give_the_same_bits_if_they_are_stored_transposed_as_qwen3_vl_publishes_them() {
    let folders = [true, false].map(with_fp8_experts);
    for flags in ["", "-tp 2"] {
        let [transposed, plain] = folders
            .each_ref()
            .map(|folder| folder.serve(flags).ask("/v1/chat/completions", &question(folder)).1["choices"].take());
        assert!(plain[0]["logprobs"]["content"][0]["logprob"].is_f64(), "{flags}: {plain}");
        assert_eq!(transposed, plain, "{flags}");
    }
}

#[test]
fn a_drafter_changes_no_answer_about_pictures() {
    for name in ["qwen3_vl", "gemma3"] {
        let folder = Folder::tower(name);
        let drafter = json!({ "method": "draft_model", "model": folder.path(), "num_speculative_tokens": 2 });
        let [plain, drafting] =
            [String::new(), format!("--speculative-config {drafter}")].map(|flags| folder.serve(&flags));
        let choices = |server: &Server| server.ask("/v1/chat/completions", &question(&folder)).1["choices"].take();
        let expected = choices(&plain);
        assert!(expected.is_array() && choices(&drafting) == expected, "{name}");
        assert!(drafting.draft_counts()[1] > 0, "{name}");
    }
}

#[test]
fn an_adapter_changes_answers_about_pictures_and_gives_text_the_same_bits_as_with_no_tower() {
    let folder = Folder::tower("idefics3");
    let flags =
        format!("--enable-lora --lora-modules tuned={}", fixtures().join("../adapters/llama-first-layer").display());
    let [whole, text] = ["", "--language-model-only"].map(|more| folder.serve(&format!("{flags} {more}")));
    let fields = json!({ "model": "tuned", "prompt": [7, 8, 9], "max_tokens": 4, "temperature": 0, "logprobs": 0 });
    assert_eq!(whole.choices(&fields), text.choices(&fields));
    let [base, tuned] = ["m", "tuned"].map(|model| {
        let mut question = question(&folder);
        question["model"] = model.into();
        whole.ask("/v1/chat/completions", &question).1["choices"][0]["logprobs"].take()
    });
    assert!(base.is_object() && tuned.is_object() && base != tuned);
}
