//! Checkpoints whose tensors are not quite what their configs suggest.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::bad_input::assert_refused;
use crate::families::assert_folder_agrees;
use crate::harness::{BINARY, Folder, Server, line};

#[derive(Clone)]
pub struct Tensor {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub fn rewrite(folder: &Folder, change: impl FnOnce(&mut BTreeMap<String, Tensor>)) {
    rewrite_file(&folder.path().join("model.safetensors"), change);
}

pub fn rewrite_file(path: &Path, change: impl FnOnce(&mut BTreeMap<String, Tensor>)) {
    let mut file = fs::read(path).unwrap();
    let data = file.split_off(8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize);
    let mut tensors = BTreeMap::new();
    for (name, entry) in serde_json::from_slice::<BTreeMap<String, Value>>(&file[8..]).unwrap() {
        let Ok([start, end]) = serde_json::from_value::<[usize; 2]>(entry["data_offsets"].clone()) else { continue };
        let (dtype, shape) = (entry["dtype"].as_str().unwrap(), serde_json::from_value(entry["shape"].clone()));
        tensors.insert(name, Tensor { dtype: dtype.into(), shape: shape.unwrap(), bytes: data[start..end].into() });
    }
    change(&mut tensors);
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, Tensor { dtype, shape, bytes }) in tensors {
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend(bytes);
    }
    let header = header.to_string();
    fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()).unwrap();
}

fn weight_bytes(folder: &Folder) -> u64 {
    line(&folder.plan("--max-model-len 64"), "weights")
}

fn logprobs(server: &Server, prompt: &[u32]) -> Value {
    let request = json!({ "prompt": prompt, "max_tokens": 0, "echo": true, "logprobs": 0 });
    server.choices(&request)[0]["logprobs"]["token_logprobs"].take()
}

#[test]
fn a_stored_head_is_planned_and_used_only_if_it_differs_from_the_tied_one() {
    let (untied, folder) = (Folder::new("mistral"), Folder::new("mistral"));
    let folder = folder.with_config(json!({"tie_word_embeddings": true}));
    assert_eq!(weight_bytes(&folder), weight_bytes(&untied));
    assert_folder_agrees(&folder, "a head of its own", "", 0.04);

    let embedding = "model.embed_tokens.weight";
    rewrite(&folder, |tensors| _ = tensors.insert("lm_head.weight".into(), tensors[embedding].clone()));
    let (tied_bytes, tied) = (weight_bytes(&folder), logprobs(&folder.serve(""), &[5, 6, 7]));
    assert!(tied_bytes < weight_bytes(&untied));
    rewrite(&folder, |tensors| _ = tensors.remove(embedding));
    assert_eq!((weight_bytes(&folder), logprobs(&folder.serve(""), &[5, 6, 7])), (tied_bytes, tied));
}

#[test]
fn a_model_from_the_hub_is_planned_again_once_its_weights_are_at_hand() {
    let (untied, cache, commit) = (Folder::new("mistral"), tempfile::tempdir().unwrap(), "1".repeat(40));
    let folder = Folder::new("mistral").with_config(json!({"tie_word_embeddings": true}));
    let repository = cache.path().join("models--owner--name");
    for part in ["refs", "snapshots"] {
        fs::create_dir_all(repository.join(part)).unwrap();
    }
    fs::write(repository.join("refs/main"), &commit).unwrap();
    std::os::unix::fs::symlink(folder.path(), repository.join("snapshots").join(commit)).unwrap();
    let mut command = Command::new(BINARY);
    command.args("serve owner/name --device cpu --port 0 --served-model-name m --download-dir".split(' '));
    let server = Server::start(command.arg(cache.path()).env("HF_HUB_OFFLINE", "1"));
    assert_eq!(line(&server.memory(), "weights"), weight_bytes(&untied));
    assert_eq!(logprobs(&server, &[5, 6, 7]), logprobs(&untied.serve(""), &[5, 6, 7]));
}

/// A model whose hidden state is all ones, and whose every logit is zero but that of token 1: the dot product of
/// the last norm's weights with a row of the head. Each of those repeats a pair of F16 values.
fn assert_f16_logit(norm: [u16; 2], row: [u16; 2], for_each_pair: f64, flags: &str) {
    let folder = Folder::new("mistral");
    let hidden = folder.json("config.json")["hidden_size"].as_u64().unwrap() as usize;
    let repeated = |pair: [u16; 2]| pair.map(u16::to_le_bytes).concat().repeat(hidden / 2);
    rewrite(&folder, |tensors| {
        for (name, tensor) in tensors {
            let count: usize = tensor.shape.iter().product();
            (tensor.dtype, tensor.bytes) = ("F16".into(), vec![0; 2 * count]);
            match name.as_str() {
                "model.embed_tokens.weight" => tensor.bytes = repeated([ONE; 2]).repeat(count / hidden),
                "model.norm.weight" => tensor.bytes = repeated(norm),
                "lm_head.weight" => tensor.bytes[2 * hidden..4 * hidden].copy_from_slice(&repeated(row)),
                _ => {}
            }
        }
    });
    let server = folder.serve(&format!("--max-model-len 64 --max-num-batched-tokens 64 --max-num-seqs 32 {flags}"));
    // A GPU has one kernel for few rows, and another for many.
    for length in [3, 40] {
        let got = logprobs(&server, &[&[0, 1][..], &vec![0; length - 2]].concat());
        let (logit, expected) =
            (got[1].as_f64().unwrap() - got[2].as_f64().unwrap(), for_each_pair * hidden as f64 / 2.0);
        assert!((logit / expected - 1.0).abs() < 0.01, "{flags}: {logit}, and not {expected}");
    }
}

const ONE: u16 = 0x3c00;
const FOUR: u16 = 0x4400;
const NEGATIVE: u16 = 0x8000;

/// In BF16, each of these logits would be zero.
#[test]
fn f16_weights_keep_their_last_bits() {
    assert_f16_logit([ONE; 2], [FOUR + 3, NEGATIVE | FOUR], 3.0 / 256.0, "");
    assert_f16_logit([ONE + 3, ONE], [FOUR, NEGATIVE | FOUR], 4.0 * 3.0 / 1024.0, "-tp 2");
    #[cfg(feature = "cuda-sim")]
    assert_f16_logit([ONE; 2], [FOUR + 3, NEGATIVE | FOUR], 3.0 / 256.0, "--device cuda-sim");
}

#[test]
fn lossless_weights_give_the_same_bits_in_less_memory() {
    for (name, flags) in [("llama", ""), ("gemma4_text", ""), ("deepseek_v3", "-tp 3"), ("gpt_oss", "-tp 4")] {
        let (folder, prompt) = (Folder::new(name), Vec::from_iter(5..45));
        let [plain, packed] = ["none", "lossless"].map(|it| folder.serve(&format!("--quantization {it} {flags}")));
        assert_eq!(logprobs(&packed, &prompt), logprobs(&plain, &prompt), "{name}");
        assert!(line(&packed.memory(), "weights") < line(&plain.memory(), "weights"), "{name}");
    }
}

#[test]
fn lossless_never_rounds_f16_weights() {
    let words = ["F16", "int8"];
    assert_refused(&Folder::new("llama-yarn-f16-sharded").run("plan", "--quantization lossless"), 2, &words);
    // This one's config says BF16.
    let folder = Folder::new("llama");
    rewrite(&folder, |tensors| {
        tensors.get_mut("model.layers.1.mlp.down_proj.weight").unwrap().dtype = "F16".into();
    });
    assert_refused(&folder.run("serve", "--port 0 --quantization lossless"), 2, &words);
}

#[test]
fn long_rope_gives_short_prompts_the_short_factors_unless_a_longer_context_is_asked_for() {
    let folder = Folder::new("phi3");
    let answer = |flags| logprobs(&folder.serve(flags), &[5, 6, 7, 8, 9, 10]);
    assert_eq!(answer(""), answer("--max-model-len 16"));
    assert_ne!(answer(""), answer("--max-model-len 128"));
    assert_eq!(folder.plan("")["max_model_len"], 32);
    assert!(folder.plan("--max-model-len 128")["notes"].to_string().contains("keep --max-model-len to 32"));
}

#[test]
fn the_older_file_of_special_tokens_wins_unless_the_settings_list_their_tokens() {
    let folder = Folder::new("llama");
    let write = |name: &str, json: Value| fs::write(folder.path().join(name), json.to_string()).unwrap();
    write("special_tokens_map.json", json!({"bos_token": "<start>", "eos_token": "<start>"}));
    let mut settings =
        json!({"eos_token": "<end>", "chat_template": "{{ bos_token }}{{ eos_token }}{{ messages[0].content }}"});
    let special_tokens = |settings: &Value| {
        write("tokenizer_config.json", settings.clone());
        let reply = folder.serve("").ask("/tokenize", &json!({"messages": [{"role": "user", "content": "a"}]})).1;
        reply["tokens"].as_array().unwrap().split_last().unwrap().1.to_vec()
    };
    assert_eq!(special_tokens(&settings), [0, 0]);
    settings["added_tokens_decoder"] = json!({});
    assert_eq!(special_tokens(&settings), [1]);
}

/// A BF16 matrix as signed bytes, and a scale for each row.
fn in_eight_bits(bytes: &[u8], columns: usize) -> [Tensor; 2] {
    let (mut codes, mut scales) = (Vec::new(), Vec::new());
    for row in bytes.chunks(2 * columns) {
        let values: Vec<f32> = row.chunks(2).map(|it| f32::from_le_bytes([0, 0, it[0], it[1]])).collect();
        let scale = values.iter().fold(0f32, |most, value| most.max(value.abs())) / 127.0;
        codes.extend(values.iter().map(|value| (value / scale).round() as i8 as u8));
        scales.extend(scale.to_le_bytes());
    }
    let rows = codes.len() / columns;
    [
        Tensor { dtype: "I8".into(), shape: vec![rows, columns], bytes: codes },
        Tensor { dtype: "F32".into(), shape: vec![rows, 1], bytes: scales },
    ]
}

#[test]
fn gemma_4_loads_quantised_experts_that_each_have_their_own_tensors() {
    let group = json!({"targets": [r"re:.*experts\.\d+\."], "weights": {"num_bits": 8, "strategy": "channel"}});
    let settings = json!({"quant_method": "compressed-tensors", "config_groups": {"experts": group}});
    let folder = Folder::new("gemma4").with_config(json!({ "quantization_config": settings }));
    rewrite(&folder, |tensors| {
        let fused: Vec<_> = tensors.extract_if(.., |name, _| name.contains(".experts.")).collect();
        assert!(!fused.is_empty());
        for (name, Tensor { shape, bytes, .. }) in fused {
            let (experts, projection) = name.rsplit_once('.').unwrap();
            let parts: &[&str] = if projection == "down_proj" { &["down"] } else { &["gate", "up"] };
            for (index, bytes) in bytes.chunks(bytes.len() / shape[0] / parts.len()).enumerate() {
                let name = format!("{experts}.{}.{}_proj.weight", index / parts.len(), parts[index % parts.len()]);
                let [codes, scales] = in_eight_bits(bytes, shape[2]);
                tensors.extend([(format!("{name}_scale"), scales), (name, codes)]);
            }
        }
    });
    assert_folder_agrees(&folder, "Gemma 4 with int8 experts", "", 0.06);
}
