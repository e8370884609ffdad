//! Towers as configs describe them: what they leave of the text model, and what is refused.

use plimsoll_families::{CheckpointHints, Findings, Model};
use plimsoll_graph::{Precision, WeightType};
use serde_json::{Value, json};

const FAMILIES: [&str; 8] =
    ["idefics3", "smolvlm", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "gemma4", "gemma3"];

/// It has every key that any tower reads.
fn config(family: &str) -> Value {
    json!({
        "model_type": family,
        "scale_factor": 2,
        "mm_tokens_per_image": 4,
        "text_config": { "num_hidden_layers": 2, "hidden_size": 512, "rope_parameters": null, "pad_token_id": 3 },
        "vision_config": {
            "num_hidden_layers": 2, "hidden_size": 192, "intermediate_size": 96, "out_hidden_size": 512,
            "num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 64, "num_channels": 3, "in_channels": 3,
            "image_size": 64, "patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "pooling_kernel_size": 3,
            "num_position_embeddings": 16, "position_embedding_size": 16, "deepstack_visual_indexes": [0, 1],
            "use_clipped_linears": true, "standardize": true,
        },
    })
}

fn model(config: &Value, tower: bool, findings: Findings) -> Model {
    Model::for_checkpoint(config, CheckpointHints { tower, drafts: true, findings, ..Default::default() }).unwrap()
}

fn with(mut config: Value, path: &str, value: Value) -> Value {
    *path.split('.').fold(&mut config, |inner, key| &mut inner[key]) = value;
    config
}

#[test]
fn without_its_tower_a_model_is_the_text_model_after_drafters_adapters_and_quantising() {
    for config in FAMILIES.map(config) {
        let named = Model::as_in_transformers(&config).unwrap().graph;
        let int4 = Precision { weights: WeightType::Int4, ..Precision::default() };
        for draft_tokens in [0, 2] {
            let [whole, text] = [true, false].map(|tower| {
                let mut model = model(&config, tower, Findings::default());
                model.graph =
                    model.graph.with_drafts(draft_tokens).with_adapters(1, &named, |_| 8).with_precision(int4);
                model
            });
            assert!(
                whole.graph.tower.is_some() && whole.skipped_towers.is_empty(),
                "{config}: {:?}",
                whole.tower_fault
            );
            assert!(whole.graph.tower_weights().iter().all(|weight| weight.stored == WeightType::Bf16), "{config}");
            let left = whole.without_tower();
            assert!(left.graph == text.graph && left.skipped_towers == text.skipped_towers, "{config}");
        }
    }
}

#[test]
fn a_tower_that_cannot_be_served_leaves_the_text_model_and_names_the_key() {
    for (family, path, value) in [
        ("idefics3", "vision_config.hidden_act", json!("quick_gelu")),
        ("idefics3", "scale_factor", json!(3)),
        ("idefics3", "text_config.use_resampler", json!(true)),
        ("gemma3", "mm_tokens_per_image", json!(256)),
        ("gemma3", "vision_config.num_channels", json!(1)),
        ("gemma4", "vision_config.rope_parameters.rope_type", json!("yarn")),
        ("gemma4", "vision_config.rope_parameters.factor", json!(2)),
        ("gemma4", "vision_config.head_dim", json!(6)),
        ("qwen3_5", "vision_config.out_hidden_size", json!(256)),
        ("qwen3_vl", "vision_config.num_position_embeddings", json!(15)),
        ("qwen3_vl", "text_config.rope_parameters.mrope_interleaved", json!(false)),
        ("qwen3_vl", "text_config.rope_parameters.mrope_section", json!([1, 2])),
    ] {
        let config = with(config(family), path, value);
        let [asked, text] = [true, false].map(|tower| model(&config, tower, Findings::default()));
        assert!(asked.graph == text.graph && asked.skipped_towers == ["vision tower"], "{path}");
        let fault = asked.tower_fault.unwrap().to_string();
        assert!(fault.contains(&format!("`{path}`")), "{fault}");
    }
}

#[test]
fn a_tower_is_packed_only_once_its_tensors_are_found_to_be() {
    let awq = json!({ "quant_method": "awq", "bits": 4, "group_size": 32 });
    for config in FAMILIES.map(|family| with(config(family), "quantization_config", awq.clone())) {
        let packs = |packed_tower| {
            let Model { graph, .. } = model(&config, true, Findings { packed_tower, ..Findings::default() });
            graph.tower_weights().iter().any(|weight| matches!(weight.stored, WeightType::Packed(_)))
        };
        assert_eq!([false, true].map(packs), [false, true], "{config}");
    }
}

#[test]
fn whatever_a_key_holds_there_is_a_tower_that_shards_or_a_fault() {
    let values =
        [json!(0), json!(1), json!(7), json!(1024), json!(1u64 << 40), json!("x"), json!([9, 0, 0]), Value::Null];
    for usual in ["idefics3", "qwen3_vl", "gemma4", "gemma3"].map(config) {
        let keys = usual["vision_config"].as_object().unwrap().keys().map(|key| format!("vision_config.{key}"));
        for key in keys.chain(["scale_factor", "mm_tokens_per_image"].map(String::from)) {
            for value in values.iter().filter(|&value| !key.ends_with("layers") || value != 1024) {
                let Model { graph, tower_fault, .. } =
                    model(&with(usual.clone(), &key, value.clone()), true, Findings::default());
                assert_ne!(graph.shard(1, 2).tower_program().is_some(), tower_fault.is_some(), "{key}: {value}");
            }
        }
    }
}
