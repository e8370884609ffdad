//! A fix is checked only where the forecast fails as the log did, and fits with it.

use plimsoll_cards::Card;
use plimsoll_doctor::{Diagnosis, UserHints};
use plimsoll_vllm_forecast::{Footprint, Version, VllmCommand, VllmSetup};
use serde_json::{Value, json};

use crate::cases::{FULL, LOAD, LOADED, STEP, crash, info};
use crate::read;

const TOO_LONG: &str = "ValueError: To serve at least one request with the model's max seq len (131072), (16.0 GiB KV \
                        cache is needed, which is larger than the available KV cache memory (5.0 GiB). Based on the \
                        available memory, the estimated maximum model length is 40960.";

/// 15 GiB of weights at 32 layers, and 128 KiB of cache a token.
pub fn config(layers: u64) -> Value {
    json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": layers,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "rope_theta": 500000.0, "torch_dtype": "bfloat16",
    })
}

fn start(arguments: &str) -> String {
    info("vLLM API server version 0.11.0") + &info(&format!("non-default args: {{'model': 'acme/tern', {arguments}}}"))
}

fn checked(log: &str, gpu: Option<&str>, config: Value) -> Diagnosis {
    let mut diagnosis = read(log);
    diagnosis.check(&UserHints { gpu: gpu.map(String::from), ..UserHints::default() }, || Ok(config));
    diagnosis
}

fn checked_flags(diagnosis: &Diagnosis) -> Vec<String> {
    diagnosis.fixes.iter().filter(|fix| fix.checked).map(|fix| fix.flags.join(" ")).collect()
}

#[test]
fn checked_fixes_fit_and_keep_within_the_logs_own_limit() {
    let diagnosis = checked(&(start("") + &info(LOADED) + &crash(&[], TOO_LONG)), Some("RTX 4090"), config(32));
    let model = Footprint::from_config(&config(32)).unwrap();
    let setup = VllmSetup::new(&model, VllmCommand::parse(&["acme/tern"]).unwrap(), Card::find("RTX 4090").unwrap());
    let setup = VllmSetup { version: Version(0, 11, 0), ..setup };
    for fix in diagnosis.fixes.iter().filter(|fix| fix.checked) {
        assert!(setup.with(&fix.flags).unwrap().forecast().unwrap().ledger.fits, "{fix:?}");
    }
    let context = diagnosis.fixes.iter().find(|fix| fix.checked && fix.flags[0] == "--max-model-len");
    assert!(context.expect("a shorter context fits").flags[1].parse::<u64>().unwrap() <= 40960);
}

#[test]
fn the_card_is_taken_from_the_error_and_a_guess_that_fails_is_dropped() {
    let log = start("'max_model_len': 4096") + &crash(&[LOAD], FULL);
    assert_eq!(read(&log).fixes[0].flags, ["--tensor-parallel-size", "2"]);
    let flags = checked_flags(&checked(&log, None, config(128)));
    assert!(!flags.is_empty() && !flags.contains(&"--tensor-parallel-size 2".into()), "{flags:?}");
}

#[test]
fn a_refused_utilisation_is_reproduced_without_a_release() {
    let error = "ValueError: Free memory on device (22.5/24.0 GiB) on startup is less than desired GPU memory \
                 utilization (0.95, 22.8 GiB).";
    let log = info("Using max model len 4096") + &crash(&[], error);
    let fix = &checked(&log, None, config(16)).fixes[0];
    assert!(fix.checked && fix.flags[0] == "--gpu-memory-utilization", "{fix:?}");
    assert!(fix.flags[1].parse::<f64>().unwrap() < 22.5 / 24.0);
}

#[test]
fn nothing_is_checked_unless_the_forecast_is_of_this_failure() {
    let too_long = start("") + &info(LOADED) + &crash(&[], TOO_LONG);
    let cases = [
        (too_long.clone(), None, 32, "--gpu"),
        (too_long.clone(), Some("A100"), 32, "could be"),
        (too_long.clone(), Some("H100"), 32, "GiB of kv_cache"),
        (too_long, Some("RTX 4090"), 40, "GiB of weights"),
        (start("'max_model_len': 4096") + &crash(&[LOAD], FULL), None, 32, "does not fail"),
        (start("'speculative_config': {'model': 'x'}") + &crash(&[LOAD], FULL), None, 128, "--speculative-config"),
        (start("") + &crash(&[STEP], FULL), None, 32, "under load"),
    ];
    for (log, gpu, layers, reason) in cases {
        let diagnosis = checked(&log, gpu, config(layers));
        assert_eq!(diagnosis.fixes, read(&log).fixes, "{reason}");
        assert!(diagnosis.notes.iter().any(|note| note.contains(reason)), "{reason}: {:?}", diagnosis.notes);
    }
}

#[test]
fn the_config_is_asked_for_last_and_may_be_missing() {
    read(crash(&[], TOO_LONG)).check(&UserHints::default(), || panic!("the card is not known"));
    let mut diagnosis = read(crash(&[LOAD], FULL));
    diagnosis.check(&UserHints::default(), || Err("no \x1b[2Jnetwork".into()));
    assert_eq!(diagnosis.notes, ["No fix is checked: no [2Jnetwork."]);
}
