//! Models that pool, against sentence-transformers, on the checkpoints that `scripts/make_pooling.py` writes.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::families::numbers;
use crate::harness::{BINARY, Folder, Server, random_prompt, run, together};
use crate::memory::assert_serve_takes_what_plan_prints;

const QWEN_OVERRIDES: &str = r#"--hf-overrides {"architectures":["Qwen3ForSequenceClassification"],"classifier_from_token":["no","yes"],"is_original_qwen3_reranker":true}"#;

pub fn names() -> Vec<String> {
    let entries = fs::read_dir(Folder::pooling_fixtures()).unwrap().map(|entry| entry.unwrap());
    let folders = entries.filter(|entry| entry.path().is_dir());
    let names: Vec<String> = folders.map(|entry| entry.file_name().into_string().unwrap()).collect();
    assert!(names.len() >= 16);
    names
}

/// The field of each entry of the reply, in the order of the inputs.
fn rows(server: &Server, route: &str, mut body: Value, field: &str) -> Vec<Vec<f64>> {
    body["model"] = json!("m");
    let (status, reply) = server.ask(route, &body);
    assert_eq!(status, 200, "{reply}");
    let row = |entry: &Value| entry[field].as_f64().map_or_else(|| numbers(&entry[field]), |score| vec![score]);
    reply["data"].as_array().unwrap().iter().map(row).collect()
}

fn embeddings(server: &Server, input: Value) -> Vec<Vec<f64>> {
    rows(server, "/v1/embeddings", json!({ "input": input }), "embedding")
}

/// What the server makes of the fixture's texts, and what it should.
fn answers(folder: &Folder, flags: &str) -> [Vec<Vec<f64>>; 2] {
    let (expected, server) = (folder.json("expected.json"), folder.serve(flags));
    let (texts, listed) =
        (&expected["texts"], |key: &str| expected[key].as_array().unwrap().iter().map(numbers).collect());
    if expected["embeddings"].is_array() {
        [embeddings(&server, texts.clone()), listed("embeddings")]
    } else if expected["probs"].is_array() {
        [rows(&server, "/classify", json!({ "input": texts }), "probs"), listed("probs")]
    } else {
        [rows(&server, "/score", json!({ "text_1": expected["query"], "text_2": texts }), "score"), listed("scores")]
    }
}

/// The distance between two rows, as a share of the expected one's length where that is over 1.
fn error(got: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(got.len(), expected.len());
    let squares: f64 = got.iter().zip(expected).map(|(got, expected)| (got - expected).powi(2)).sum();
    (squares / expected.iter().map(|value| value * value).sum::<f64>().max(1.0)).sqrt()
}

fn assert_rows_agree([got, expected]: [Vec<Vec<f64>>; 2], tolerance: f64, case: &str) {
    assert_eq!(got.len(), expected.len(), "{case}");
    for (index, (got, expected)) in got.iter().zip(&expected).enumerate() {
        let error = error(got, expected);
        assert!(error < tolerance, "{case}: input {index} is off by {error}: {got:?}, and not {expected:?}");
    }
}

/// `flags` may name another device.
pub fn assert_pools_as_expected(name: &str, flags: &str, tolerance: f64) {
    assert_rows_agree(answers(&Folder::pooling(name), flags), tolerance, &format!("{name} {flags}"));
}

fn write(folder: &Folder, file: &str, change: impl FnOnce(&mut Value)) {
    let mut value = folder.json(file);
    change(&mut value);
    fs::write(folder.path().join(file), value.to_string()).unwrap();
}

fn assert_refused(folder: &Folder, subcommand: &str, flags: &str, words: &str) {
    let ran = folder.run(subcommand, &format!("--device cpu --port 0 {flags}"));
    assert!(ran.status == 2 && ran.err.contains(words), "{flags}: no {words:?} in {}", ran.err);
}

#[test]
fn every_family_and_head_agrees_on_one_rank() {
    names().iter().for_each(|name| assert_pools_as_expected(name, "", 0.003));
}

#[test]
fn every_family_and_head_agrees_on_two_ranks() {
    names().iter().for_each(|name| assert_pools_as_expected(name, "-tp 2", 0.003));
}

#[test]
fn int8_and_padded_heads_stay_close() {
    for name in ["bert-reranker", "mpnet", "modernbert", "nomic", "qwen3-reranker", "embeddinggemma"] {
        assert_pools_as_expected(name, "--quantization int8 -tp 3", 0.08);
    }
}

#[test]
fn a_model_that_generates_can_be_converted() {
    let states: Value =
        serde_json::from_slice(&fs::read(Folder::pooling_fixtures().join("converted.json")).unwrap()).unwrap();
    for (name, state) in states.as_object().unwrap() {
        let folder = Folder::new(name);
        let server = folder.serve("--convert embed --pooler-config.use_activation false --max-model-len 128");
        let got = embeddings(&server, folder.json("expected.json")["prompt"].clone());
        assert_rows_agree([got, vec![numbers(state)]], 0.02, name);
    }
}

#[test]
fn vllms_overrides_make_a_reranker_and_its_runner_flag_unmakes_one() {
    let folder = Folder::pooling("qwen3-reranker");
    let request = json!({ "prompt": [7, 8], "max_tokens": 1 });
    assert_eq!([folder.serve("").post(&request).0, folder.serve("--runner generate").post(&request).0], [400, 200]);

    fs::remove_file(folder.path().join("modules.json")).unwrap();
    let [got, logits] = answers(&folder, QWEN_OVERRIDES);
    let chances = logits.iter().map(|logit| vec![1.0 / (1.0 + (-logit[0]).exp())]).collect();
    assert_rows_agree([got, chances], 0.005, "overrides");
    assert_refused(&folder, "plan", &QWEN_OVERRIDES.replace("yes", "aye"), "\"aye\", which is no token");
}

#[test]
fn the_pooler_config_overrules_the_recipe() {
    let folder = Folder::pooling("bert");
    let flagged = embeddings(&folder.serve(r#"--pooler-config {"pooling_type":"CLS","dimensions":9}"#), json!("keel"));
    write(&folder, "1_Pooling/config.json", |file| file["pooling_mode"] = json!("cls"));
    write(&folder, "config_sentence_transformers.json", |file| file["truncate_dim"] = json!(9));
    assert!(flagged[0].len() == 9 && flagged == embeddings(&folder.serve(""), json!("keel")));
}

#[test]
fn a_vector_has_the_same_bits_alone_and_in_any_batch() {
    for (name, flags) in [("mpnet", ""), ("modernbert", "-tp 2"), ("embeddinggemma", "--quantization int8")] {
        let folder = Folder::pooling(name);
        let server = folder.serve(&format!("--max-num-batched-tokens 150 {flags}"));
        let tokens = |seed: usize| Vec::from_iter(random_prompt(seed, 1 + seed * 37 % 120).iter().map(|id| id % 64));
        let inputs = Vec::from_iter((0..12).map(tokens));
        let alone = Vec::from_iter(inputs.iter().flat_map(|input| embeddings(&server, json!(input))));
        together(3, |first| assert_eq!(embeddings(&server, json!(inputs[first..])), alone[first..], "{name}"));
    }
}

#[test]
fn requests_of_2048_inputs_stay_within_the_plan() {
    let folder = Folder::pooling("bert");
    assert_serve_takes_what_plan_prints(&folder, "--memory-limit 200MiB -tp 2");
    let server = folder.serve("");
    let texts = Vec::from_iter((0..2048).map(|index| "deep keel ".repeat(1 + index % 3)));
    together(6, |_| assert_eq!(embeddings(&server, json!(texts)).len(), 2048));
    let ledger = server.memory();
    assert!(ledger["measured"]["peak_bytes"].as_u64().unwrap() <= ledger["total"].as_u64().unwrap(), "{ledger}");
}

#[test]
fn the_recipe_gives_the_context_and_a_flag_may_raise_it_to_the_positions() {
    let context = |name, flags| Folder::pooling(name).plan(flags)["max_model_len"].clone();
    assert_eq!([context("bert", ""), context("bert-old", ""), context("bert-reranker", "")], [120, 110, 128]);
    assert_eq!(context("mpnet", "--max-model-len 126"), 126);
    assert_refused(&Folder::pooling("mpnet"), "plan", "--max-model-len 127", "126 tokens");
}

#[test]
fn a_plan_has_no_cache_and_places_for_short_inputs() {
    let folder = Folder::pooling("qwen3-embedding");
    let ledger = folder.plan("--speculative-config.method ngram --kv-cache-memory-bytes 1M --kv-cache-dtype fp8");
    assert_eq!([&ledger["max_num_batched_tokens"], &ledger["max_num_seqs"]], [512, 128]);
    for flags in ["--device cpu", "--device cpu -tp 3", "--gpu H100", "--device cpu --memory-limit 8MiB"] {
        let ran = folder.run("plan", flags);
        assert!(ran.status < 2 && ran.out.contains("normalised embeddings of 32 values"), "{}{}", ran.out, ran.err);
        for word in ["cache", "sampler", "logits", "user", "tokens/s ", "draft"] {
            assert!(!ran.out.contains(word), "{flags}: {word:?} in {}", ran.out);
        }
    }
}

#[test]
fn what_would_give_a_wrong_vector_is_refused_by_name() {
    let cases = [
        ("modules.json", "/1/type", json!("sentence_transformers.models.LSTM"), "\"LSTM\""),
        ("modules.json", "/0/type", json!("custom_st.Transformer"), "custom_st.Transformer"),
        ("modules.json", "/2/path", json!("../2_Dense"), "outside its folder"),
        ("modules.json", "/1/path", json!("/1_Pooling"), "outside its folder"),
        ("modules.json", "/1/path", json!("1_Gone"), "1_Gone/config.json"),
        ("1_Pooling/config.json", "/pooling_mode", json!("median"), "\"median\""),
        ("2_Dense/config.json", "/activation_function", json!("torch.nn.Mish"), "\"Mish\""),
        ("2_Dense/config.json", "/out_features", json!(47), "2_Dense/linear.weight"),
        ("2_Dense/config.json", "/out_features", json!("48"), "out_features: invalid type"),
        ("2_Dense/config.json", "/module_input_name", json!("token_embeddings"), "token_embeddings"),
        ("config_sentence_transformers.json", "/model_type", json!("SparseEncoder"), "SparseEncoder"),
        ("config_sentence_transformers.json", "/default_prompt_name", json!("tide"), "\"tide\""),
    ];
    for (file, pointer, value, words) in cases {
        let folder = Folder::pooling("embeddinggemma");
        write(&folder, file, |file| *file.pointer_mut(pointer).unwrap() = value);
        assert_refused(&folder, "serve", "", words);
    }
    let bert = |changes| Folder::pooling("bert-reranker").with_config(changes);
    assert_refused(&bert(json!({ "position_embedding_type": "relative_key" })), "serve", "", "relative_key");
    assert_refused(&bert(json!({ "is_causal": true })), "serve", "", "is_causal");
    let folder = Folder::pooling("bert");
    write(&folder, "sentence_bert_config.json", |file| file["tokenizer_args"] = json!({ "do_lower_case": false }));
    assert_refused(&folder, "serve", "", "tokenizer_args");
    assert_refused(&bert(json!({ "architectures": ["BertForTokenClassification"] })), "plan", "", "TokenClass");
    for (name, words) in [
        ("qwen3_next", "recurrent"),
        ("inkling_text", "recurrent"),
        ("gemma4_text", "share"),
        ("deepseek_v3", "latent"),
    ] {
        assert_refused(&Folder::new(name), "plan", "--convert embed", words);
    }
}

#[test]
fn a_decoder_that_may_attend_both_ways_is_not_pooled_as_a_causal_one() {
    let qwen = |changes| Folder::pooling("qwen3-embedding").with_config(changes);
    assert_refused(&qwen(json!({ "use_bidirectional_attention": true })), "serve", "", "use_bidirectional_attention");
    let folder = qwen(json!({ "auto_map": { "AutoModel": "modeling_own.OwnModel" } }));
    assert_refused(&folder, "serve", "", "auto_map.AutoModel");
    assert_rows_agree(answers(&folder, r#"--hf-overrides {"auto_map":null}"#), 0.003, "without its code");
    assert_ne!(folder.plan("--runner generate")["kv_tokens"], 0);
}

#[test]
fn a_cache_that_may_lack_the_recipe_gets_a_warning() {
    let warns = |folder: Folder, is_marked_absent: bool| {
        let (cache, commit) = (tempfile::tempdir().unwrap(), "a".repeat(40));
        let put = |name: String, content: &str| {
            let path = cache.path().join("models--org--model").join(name);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
        };
        put("refs/main".into(), &commit);
        put(format!("snapshots/{commit}/config.json"), &folder.json("config.json").to_string());
        if is_marked_absent {
            put(format!(".no_exist/{commit}/modules.json"), "");
        }
        let mut command = Command::new(BINARY);
        command.args(["plan", "org/model"]).env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", cache.path());
        let ran = run(&mut command);
        assert_eq!(ran.status, 0, "{}", ran.err);
        ran.err.contains("modules.json")
    };
    assert!(warns(Folder::pooling("bert"), false));
    assert!(!warns(Folder::pooling("bert"), true) && !warns(Folder::new("llama"), false));
}

#[test]
fn a_plans_commands_keep_the_flags_that_pool_and_its_options_count_no_users() {
    for flags in ["--convert embed", "--runner pooling", "--task embed", r#"--pooler-config '{"task":"embed"}'"#] {
        let out =
            Folder::new("llama").run("plan", &format!("--price L4=2 --price H100=3 {}", flags.replace('\'', ""))).out;
        let commands = Vec::from_iter(out.lines().filter(|line| line.contains("plimsoll serve")));
        assert!(!commands.is_empty() && commands.iter().all(|line| line.contains(flags)), "{out}");
        let heading = out.lines().find(|line| line.contains("split")).unwrap().split_whitespace();
        assert_eq!(Vec::from_iter(heading), ["cards", "split", "types", "memory", "an", "hour"]);
    }
}

#[test]
fn doctor_reads_a_refusal_for_want_of_memory() {
    let folder = Folder::pooling("bert");
    let log = folder.path().join("log");
    fs::write(&log, folder.run("serve", "--device cpu --port 0 --memory-limit 8MiB").err).unwrap();
    let out = run(Command::new(BINARY).arg("doctor").arg(log)).out;
    assert!(out.contains("for the longest input") && out.contains("--memory-limit") && !out.contains("KV"), "{out}");
}

#[test]
fn flags_and_commands_that_do_not_suit_the_model_say_so() {
    let bert = Folder::pooling("bert");
    assert_refused(&bert, "chat", "", "embeddings of 32 values");
    assert_refused(&bert, "plan", "--runner generate", "cannot generate");
    assert_refused(&bert, "plan", "--users 4", "--users");
    assert_refused(&bert, "plan", "--pooler-config.dimensions 33", "cut to 33");
    assert_refused(&bert, "plan", "--pooler-config.pooling_type STEP", "STEP");
    assert_refused(&bert, "plan", "--pooler-config.enable_chunked_processing true", "enable_chunked_processing");
    assert_refused(&bert, "serve", "--task classify", "classifier.weight");
    assert_refused(&Folder::new("llama"), "plan", "--pooler-config.pooling_type LAST", "--runner pooling");
}
