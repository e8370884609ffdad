//! Each mistake gets one message with its cause and its cure.

use std::fs;
use std::net::TcpListener;

use serde_json::json;

use crate::harness::{Folder, Ran};

#[track_caller]
pub fn assert_refused(ran: &Ran, status: i32, words: &[&str]) {
    let errors: Vec<&str> = ran.err.lines().filter(|line| line.starts_with("error: ")).collect();
    assert!(ran.status == status && errors.len() == 1, "status {}: {}", ran.status, ran.err);
    assert!(words.iter().all(|word| errors[0].contains(word)), "{}", errors[0]);
}

fn serve(folder: &Folder) -> Ran {
    folder.run("serve", "--port 0")
}

#[test]
fn a_config_that_asks_for_what_we_lack_is_refused_by_name() {
    let cases = [
        (json!({ "model_type": "mamba" }), ["\"mamba\"", "llama"]),
        (json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } }), ["\"dynamic\"", "yarn"]),
        (json!({ "hidden_act": "relu2" }), ["\"relu2\"", "silu"]),
        (json!({ "quantization_config": { "quant_method": "bitnet" } }), ["\"bitnet\"", "BF16"]),
        (json!({ "hidden_size": 1e18 }), ["hidden_size", "whole number"]),
        (json!({ "num_key_value_heads": 4 }), ["num_key_value_heads", "divisor"]),
    ];
    for (changes, words) in cases {
        assert_refused(&serve(&Folder::new("llama").with_config(changes)), 2, &words);
    }
}

#[test]
fn so_is_one_of_a_recurrent_model() {
    let cases = [
        (json!({ "linear_num_key_heads": 3 }), ["linear_num_key_heads", "divisor"]),
        (json!({ "attn_output_gate": false }), ["attn_output_gate", "gate their attention"]),
        (json!({ "attention_bias": true }), ["attention_bias", "no such bias"]),
        (json!({ "layer_types": ["hyena", "hyena", "hyena"] }), ["\"hyena\"", "linear_attention"]),
    ];
    for (changes, words) in cases {
        assert_refused(&serve(&Folder::new("qwen3_5_text").with_config(changes)), 2, &words);
    }
}

#[test]
fn a_checkpoint_that_does_not_match_its_config_is_refused() {
    let cases = [
        (json!({ "intermediate_size": 48 }), ["gate_proj.weight", "[40, 24]"]),
        (json!({ "num_hidden_layers": 3 }), ["no tensor", "layers.2"]),
        (json!({ "mlp_bias": false }), ["does not account for", "down_proj.bias"]),
    ];
    for (changes, words) in cases {
        assert_refused(&serve(&Folder::new("llama").with_config(changes)), 2, &words);
    }
}

#[test]
fn a_family_refuses_the_keys_of_its_own_that_it_cannot_follow() {
    let cases = [
        ("gpt_oss", json!({ "swiglu_limit": 5 }), ["swiglu_limit", "7"]),
        ("gemma4_text", json!({ "num_kv_shared_layers": 3 }), ["num_kv_shared_layers", "share"]),
        ("gemma4_text", json!({ "use_bidirectional_attention": "all" }), ["\"all\"", "earlier tokens"]),
        ("gemma4_text", json!({ "per_layer_config": { "1": { "head_dim": 4 } } }), ["per_layer_config", "same heads"]),
        ("gemma4_text", json!({ "per_layer_config": { "1": { "hidden_size": 4 } } }), ["1.hidden_size", "head_dim"]),
        ("deepseek_v3", json!({ "scoring_func": "softmax" }), ["\"softmax\"", "sigmoid"]),
        ("deepseek_v3", json!({ "n_group": 4 }), ["n_group", "6 experts"]),
        ("deepseek_v3", json!({ "topk_group": 1 }), ["topk_group", "3 experts"]),
    ];
    for (family, changes, words) in cases {
        assert_refused(&serve(&Folder::new(family).with_config(changes)), 2, &words);
    }
}

#[test]
fn only_the_layers_that_a_config_calls_drafters_may_go_unread() {
    let first_alone = |drafters| json!({ "num_hidden_layers": 1, "num_nextn_predict_layers": drafters });
    assert_refused(&serve(&Folder::new("deepseek_v3").with_config(first_alone(0))), 2, &["model.layers.1."]);
    let folder = Folder::new("deepseek_v3").with_config(first_alone(1));
    assert_eq!(folder.serve("").post(&json!({ "prompt": "a" })).0, 200);
}

#[test]
fn a_cut_checkpoint_is_named() {
    let folder = Folder::new("llama");
    let file = folder.path().join("model.safetensors");
    let bytes = fs::read(&file).unwrap();
    for length in [0, 5, 100, bytes.len() - 1] {
        fs::write(&file, &bytes[..length]).unwrap();
        assert_refused(&serve(&folder), 2, &["model.safetensors"]);
    }
}

#[test]
fn a_busy_port_is_reported() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    assert_refused(&Folder::new("llama").run("serve", &format!("--port {port}")), 1, &[&port, "--port"]);
}

#[test]
fn a_context_past_the_models_own_is_refused() {
    assert_refused(&Folder::new("llama").run("plan", "--max-model-len 513"), 2, &["513", "512"]);
}

#[test]
fn a_bad_request_leaves_the_server_serving() {
    let folder = Folder::new("llama");
    let server = folder.serve("--max-num-seqs 4");
    for request in [
        json!({ "prompt": [270] }),
        json!({ "prompt": vec![5; 600] }),
        json!({ "prompt": "a", "n": 5, "use_beam_search": true }),
    ] {
        let (status, reply) = server.post(&request);
        assert!(status == 400 && reply["error"]["message"].is_string(), "{reply}");
    }
    assert_eq!(server.post(&json!({ "prompt": "a" })).0, 200);
}

#[test]
fn with_no_gpu_cuda_is_refused_and_auto_says_why_it_takes_the_cpu() {
    let folder = Folder::new("llama");
    let refusal = folder.run("serve", "--port 0 --device cuda");
    assert_refused(&refusal, 1, &[]);
    let why = refusal.err.trim().trim_start_matches("error: ");
    assert!(["driver", "GPU", "NVRTC", "cuBLASLt"].iter().any(|part| why.contains(part)), "{why}");
    let ran = folder.run("chat", "--max-model-len 60 -p hello");
    assert!(ran.status == 0 && ran.err.contains("taking the CPU") && ran.err.contains(why), "{}", ran.err);
    assert_refused(&folder.run("plan", "--device cuda"), 2, &[why, "--gpu"]);
}

/// The mock of NVIDIA's libraries accepts every call, and runs no kernel.
#[cfg(target_os = "linux")]
#[test]
fn a_gpu_that_computes_wrongly_never_serves() {
    use std::process::Command;

    use crate::harness::{BINARY, run};

    let folder = Folder::new("llama");
    let (source, mock) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/crates/backends/cuda-driver/src/real/tests/mock.c"), folder.path());
    let built =
        run(Command::new("cc").args(["-shared", "-fPIC", "-DCOMPLETE", source, "-o"]).arg(mock.join("mock.so")));
    assert_eq!(built.status, 0, "{}", built.err);
    for name in ["libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13"] {
        std::os::unix::fs::symlink("mock.so", mock.join(name)).unwrap();
    }
    let with_mock = |line: &str| {
        let mut command = Command::new(BINARY);
        run(command
            .current_dir(mock)
            .envs([("PLIMSOLL_CUDA_LIBRARIES", mock), ("XDG_CACHE_HOME", mock)])
            .args(line.split(' ')))
    };
    assert_refused(&with_mock("serve . --port 0 --device cuda"), 1, &["GPU 0 fails its check", "selftest"]);
    let (chat, selftest) = (with_mock("chat . --max-model-len 60 -p hello"), with_mock("selftest --filter mma"));
    assert_refused(&chat, 1, &["GPU 0 fails its check", "--device cpu"]);
    assert!(selftest.status == 1 && selftest.out.contains("FAIL"), "{}{}", selftest.out, selftest.err);
    assert!(with_mock("plan .").out.starts_with(". on Mock 0"));

    // As pip installs the `cuda` extra, in an environment that is not active.
    let (prefix, driver) = (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), mock.join("driver"));
    let (installed, wheels) = (prefix.path().join("bin"), prefix.path().join("lib/python3.99/site-packages/nvidia"));
    let libraries = [("cuda_nvrtc/lib", "libnvrtc.so.12"), ("cublas/lib", "libcublasLt.so.12")];
    for (folder, name) in
        libraries.map(|(folder, name)| (wheels.join(folder), name)).iter().chain([&(driver.clone(), "libcuda.so.1")])
    {
        std::fs::create_dir_all(folder).unwrap();
        std::os::unix::fs::symlink(mock.join("mock.so"), folder.join(name)).unwrap();
    }
    std::fs::create_dir(&installed).and_then(|()| std::fs::hard_link(BINARY, installed.join("plimsoll"))).unwrap();
    let mut command = Command::new(installed.join("plimsoll"));
    let ran =
        run(command.current_dir(mock).env("PLIMSOLL_CUDA_LIBRARIES", driver).args(["plan", ".", "--device", "cuda"]));
    assert!(ran.out.starts_with(". on Mock 0"), "{}", ran.err);

    // Only a library that is missing, and not a card, is worth a warning.
    for (name, level, words) in [("libcublasLt.so.13", "WARN", "pip install"), ("libcuda.so.1", "INFO", "driver")] {
        std::fs::remove_file(mock.join(name)).unwrap();
        let chat = with_mock("chat . --max-model-len 60 -p hello");
        // This machine may have the real one.
        if !chat.err.contains("GPU 0") {
            let line = chat.err.lines().find(|line| line.contains("taking the CPU")).unwrap_or_default();
            assert!(chat.status == 0 && line.contains(level) && line.contains(words), "{}", chat.err);
        }
    }
}
