//! Adapters that would give wrong answers, and files as people save them.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use super::{load, lora, open_server, request, saved};
use crate::checkpoints::{Tensor, rewrite_file};
use crate::harness::{Folder, Server};

const CONFIG: &str = "adapter_config.json";
const TENSORS: &str = "adapter_model.safetensors";
const LAYER: &str = "base_model.model.model.layers";

fn with_config(name: &str, changes: &Value) -> Folder {
    let adapter = saved(name);
    let mut config = adapter.json(CONFIG);
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(adapter.path().join(CONFIG), config.to_string()).unwrap();
    adapter
}

fn with_tensors(name: &str, change: impl FnOnce(&mut BTreeMap<String, Tensor>)) -> Folder {
    let adapter = saved(name);
    rewrite_file(&adapter.path().join(TENSORS), change);
    adapter
}

#[track_caller]
fn assert_refused(server: &Server, adapter: &Folder, cause: &str) {
    let (status, refusal) = load(server, "faulty", adapter);
    assert!(status == 400 && refusal.contains("faulty") && refusal.contains(cause), "{cause} in: {refusal}");
}

#[test]
fn every_variant_of_lora_is_refused_by_name() {
    let model = Folder::new("llama");
    let server = open_server(&model, "");
    let keys = json!({
        "use_dora": true, "bias": "all", "lora_bias": true, "modules_to_save": ["lm_head"], "peft_type": "IA3",
        "trainable_token_indices": [0], "target_parameters": ["experts.down_proj"], "alora_invocation_tokens": [5],
        "layer_replication": [[0, 2]], "init_lora_weights": "pissa_niter_4", "use_qalora": true, "r": "4",
        "arrow_config": {"top_k": 1}, "use_a_later_variant": true, "lora_alpha": null, "rank_pattern": [1],
        "alpha_pattern": {"(?<=a)b": 1},
    });
    for (key, value) in keys.as_object().unwrap() {
        assert_refused(&server, &with_config("llama-all", &json!({key: value})), &format!("`{key}`"));
    }
    assert_refused(&server, &with_config("llama-all", &json!({"r": 8})), "have rank 4");
    assert_refused(&server, &with_config("llama-all", &json!({"r": 4.9})), "whole number");
    assert_refused(&server, &with_config("llama-all", &json!({"target_modules": ["q_proj"]})), "`target_modules`");
    assert_refused(&server, &with_config("llama-all", &json!({"lora_alpha": 1e300})), "scale inf");
    assert_refused(&server, &with_config("llama-tables", &json!({"ensure_weight_tying": true})), "ensure_weight_tying");
}

#[test]
fn every_tensor_must_fit_the_model() {
    let model = Folder::new("llama");
    let server = open_server(&model, "");
    let a = format!("{LAYER}.0.self_attn.q_proj.lora_A.weight");
    for (extra, cause) in [
        ("0.self_attn.q_proj.lora_magnitude_vector", "no part of plain LoRA"),
        ("0.self_attn.q_proj.base_layer.bias", "no part of plain LoRA"),
        ("0.mlp.experts.3.up_proj.lora_A.weight", "routed experts"),
        ("0.self_attn.kv_b_proj.lora_A.weight", "latent attention"),
        ("2.self_attn.q_proj.lora_A.weight", "another model"),
    ] {
        let add = |all: &mut BTreeMap<_, Tensor>| _ = all.insert(format!("{LAYER}.{extra}"), all[&a].clone());
        assert_refused(&server, &with_tensors("llama-all", add), cause);
    }
    let change = |change: fn(&mut Tensor)| with_tensors("llama-all", |all| change(all.get_mut(&a).unwrap()));
    assert_refused(&server, &change(|it| it.shape.reverse()), "24 inputs and 48 outputs");
    assert_refused(&server, &change(|it| it.dtype = "I32".into()), "type I32");
    assert_refused(&server, &change(|it| it.bytes[..4].copy_from_slice(&f32::NAN.to_le_bytes())), "not finite");
    let keep = |is_kept: &dyn Fn(&str) -> bool| with_tensors("llama-all", |all| all.retain(|name, _| is_kept(name)));
    assert_refused(&server, &keep(&|name| name != a), "q_proj.lora_B");
    assert_refused(&server, &keep(&|name| name != a.replace("_A", "_B")), "but not");
    let shallow = with_config("llama-first-layer", &json!({"layers_to_transform": null}));
    assert_refused(&server, &shallow, "goes on to layer 1");
    assert_refused(&server, &keep(&|_| false), "changes none");
    assert_refused(&server, &saved("phi3"), "another model");

    let head = "base_model.model.lm_head.base_layer.weight";
    let trained = with_tensors("llama-tables", |all| all.get_mut(head).unwrap().bytes[3] ^= 0x80);
    assert_refused(&server, &trained, "differs from the model's");
    let pickled = saved("llama-all");
    fs::rename(pickled.path().join(TENSORS), pickled.path().join("adapter_model.bin")).unwrap();
    assert_refused(&server, &pickled, "pickle");
    assert_refused(&server, &model, "no adapter_config.json");
}

#[test]
fn a_fault_stops_the_start_and_gives_the_cure() {
    let (model, adapter) = (Folder::new("llama"), saved("llama-patterns"));
    let cases = [
        (&model, "", "serve with --max-lora-rank 18"),
        (&model, "--max-lora-rank 32 --lora-target-modules q_proj", "--lora-target-modules leaves out"),
        (&model, "--lora-target-modules qkv_proj", "no such module"),
        (&Folder::pooling("bert"), "--max-model-len 32", "only for models that generate"),
    ];
    for (model, flags, cure) in cases {
        let ran = model
            .run("serve", &format!("--port 0 --enable-lora --lora-modules a={} {flags}", adapter.path().display()));
        assert!(ran.status == 2 && ran.err.contains(cure), "{cure} in: {}", ran.err);
    }
}

#[test]
fn a_config_as_windows_saves_it_gives_the_same_answer() {
    let (model, [clean, wide]) = (Folder::new("llama"), ["llama-all"; 2].map(saved));
    let text = format!("\u{feff}{}", fs::read_to_string(wide.path().join(CONFIG)).unwrap().replace('\n', "\r\n"));
    fs::write(wide.path().join(CONFIG), Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    let answer = |adapter| model.serve(&lora("", &[("a", adapter)])).choices(&request("a"));
    assert_eq!(answer(&wide), answer(&clean));
}
