mod commands;
mod fixes;
mod footprint;
mod mechanisms;
mod startups;

use plimsoll_cards::Card;
use plimsoll_planner::GIB;
use plimsoll_vllm_forecast::{Footprint, Forecast, VllmCommand, VllmSetup};
use serde_json::{Value, json};

/// A dense model of 7.6 billion parameters, with 56 KiB of cache a token, and these keys changed.
fn config(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
        "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 32768,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn model(changes: Value) -> Footprint {
    Footprint::from_config(&config(changes)).unwrap()
}

fn dense() -> Footprint {
    model(json!({}))
}

fn sparse() -> Footprint {
    model(
        json!({"model_type": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1024}),
    )
}

fn windowed() -> Footprint {
    model(json!({"model_type": "gemma2", "head_dim": 128, "sliding_window": 1024}))
}

fn recurrent() -> Footprint {
    model(json!({
        "model_type": "qwen3_5_text", "mamba_ssm_dtype": "float32", "head_dim": 256,
        "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_num_value_heads": 48, "linear_value_head_dim": 128,
    }))
}

fn setup<'a>(model: &'a Footprint, card: &str, version: &str, flags: &str) -> VllmSetup<'a> {
    let command = VllmCommand::parse(&[format!("vllm serve m {flags}")]).unwrap();
    VllmSetup { version: version.parse().unwrap(), ..VllmSetup::new(model, command, Card::find(card).unwrap()) }
}

fn gib(forecast: &Forecast, rank: usize, name: &str) -> f64 {
    let lines = forecast.ledger.ranks[rank].lines.iter().filter(|line| line.name.as_str() == name);
    lines.map(|line| line.bytes as f64 / GIB as f64).sum()
}
