//! Adapters in company: slots, the prefix cache, the routes and the ledger.

use std::fs;

use serde_json::{Value, json};

use super::{load, lora, open_server, request, saved};
use crate::harness::{Folder, Server, line, random_prompt, together};

const NAMES: [&str; 4] = ["a", "b", "c", "m"];

/// Requests with the same `index / NAMES.len()` differ only in their adapters.
fn ask(server: &Server, index: usize) -> Value {
    let (model, kind) = (NAMES[index % NAMES.len()], index / NAMES.len());
    let prompt = [random_prompt(99, 35), random_prompt(kind, 3 + 20 * kind)].concat();
    let mut request = json!({"model": model, "prompt": prompt, "max_tokens": 60, "logprobs": 2, "seed": kind});
    let variety = match kind {
        0 => json!({"temperature": 0}),
        // With three letters to choose from, n-grams are often right.
        1 => json!({"n": 2, "allowed_token_ids": [66, 67, 68]}),
        _ => json!({"n": 3, "use_beam_search": true, "max_tokens": 10}),
    };
    request.as_object_mut().unwrap().extend(variety.as_object().unwrap().clone());
    server.choices(&request)
}

#[test]
fn no_bit_depends_on_company_slots_their_size_chunks_prefixes_or_drafts() {
    const REQUESTS: usize = 3 * NAMES.len();
    let (model, adapters) = (Folder::new("llama"), ["llama-all", "llama-patterns", "llama-tables"].map(saved));
    let named = Vec::from_iter(NAMES.into_iter().zip(&adapters));
    for common in ["--quantization int8", "-tp 2"] {
        let plain = format!("{common} --no-enable-prefix-caching --threads 1 -sc off");
        let ample = model.serve(&lora(&format!("{plain} --max-loras 3 --max-lora-rank 18"), &named));
        let alone = Vec::from_iter((0..REQUESTS).map(|index| ask(&ample, index)));
        assert!((1..NAMES.len()).all(|index| !alone[..index].contains(&alone[index])));
        let without = model.serve(&format!("{plain} --max-model-len 160"));
        assert!((NAMES.len() - 1..REQUESTS).step_by(NAMES.len()).all(|index| ask(&without, index) == alone[index]));

        let flags = format!("{common} --max-num-batched-tokens 29 --threads 4 -sc.method ngram -sc.adaptive false");
        let cache = 2 * line(&model.plan(&format!("{flags} --max-model-len 160 --max-num-seqs 1")), "kv_cache");
        let flags =
            format!("{flags} --max-num-seqs 8 --kv-cache-memory-bytes {cache} --max-loras 2 --max-lora-rank 64");
        let tight = model.serve(&lora(&flags, &named));
        for (index, got) in together(2 * REQUESTS, |index| ask(&tight, index % REQUESTS)).into_iter().enumerate() {
            assert!(got == alone[index % REQUESTS], "with {common}, request {index} differs");
        }
        let measured = &tight.memory()["measured"];
        assert!(
            ["preemptions", "prefix_hit_tokens", "accepted_draft_tokens"].iter().all(|key| measured[key] != 0),
            "{measured}"
        );
    }
}

#[test]
fn the_prefix_cache_follows_an_adapters_contents_and_not_its_name() {
    let (model, [first, copy, second]) =
        (Folder::new("llama"), ["llama-all", "llama-all", "llama-first-layer"].map(saved));
    let server = open_server(&model, "");
    let answer = |name: &str, adapter: &Folder| {
        assert_eq!(load(&server, name, adapter).0, 200);
        let hits = || server.memory()["measured"]["prefix_hit_tokens"].as_u64().unwrap();
        let (before, choices) = (hits(), server.choices(&request(name)));
        (choices, hits() - before)
    };
    server.choices(&request("m"));
    let (original, hits) = answer("a", &first);
    assert_eq!(hits, 0);
    let (replaced, hits) = answer("a", &second);
    assert!(replaced != original && hits == 0);
    assert_eq!(answer("b", &copy), (original.clone(), 32));

    let mut config = copy.json("adapter_config.json");
    config["lora_alpha"] = json!(3);
    fs::write(copy.path().join("adapter_config.json"), config.to_string()).unwrap();
    let (rescaled, hits) = answer("b", &copy);
    assert!(rescaled != original && hits == 0);
}

#[test]
fn files_that_change_or_vanish_fail_only_their_own_requests() {
    let (model, adapters) = (Folder::new("llama"), ["llama-all", "llama-first-layer"].map(saved));
    let server = model.serve(&lora("-tp 2", &[("a", &adapters[0]), ("b", &adapters[1])]));
    let answers = ["a", "b", "m"].map(|name| server.choices(&request(name)));
    let path = adapters[0].path().join("adapter_model.safetensors");
    let sound = fs::read(&path).unwrap();
    let mut changed = sound.clone();
    changed[sound.len() - 2] ^= 1;
    for damage in [Some(&changed[..]), Some(&sound[..sound.len() / 2]), None] {
        damage.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
        let replies = together(3, |index| server.post(&request(["a", "b", "m"][index])));
        assert!(replies[0].0 == 500 && replies[0].1.to_string().contains("changed or vanished"), "{:?}", replies[0]);
        assert!([1, 2].iter().all(|&index| replies[index].1["choices"] == answers[index]));
    }
    fs::write(&path, sound).unwrap();
    assert_eq!(server.choices(&request("a")), answers[0]);
}

#[test]
fn an_adapter_is_a_model_with_a_parent_and_clients_cannot_load_one_by_default() {
    let (model, adapter) = (Folder::new("llama"), saved("llama-all"));
    let module = json!({"name": "org/a", "path": adapter.path(), "base_model_name": "m"});
    let server = model.serve(&format!("--enable-lora --lora-modules {module}"));
    let get = |route| serde_json::from_str::<Value>(&server.exchange(route, None).1).unwrap();
    let cards = get("/v1/models")["data"].take();
    assert_eq!(json!([cards[0]["id"], cards[0]["parent"], cards[2]]), json!(["m", null, null]));
    assert_eq!(json!([cards[1]["id"], cards[1]["parent"], cards[1]["root"]]), json!(["org/a", "m", adapter.path()]));
    assert_eq!(get("/v1/models/org/a"), cards[1]);

    let messages = json!([{"role": "user", "content": "a"}]);
    for route in ["/v1/chat/completions", "/v1/messages", "/v1/responses"] {
        let body =
            json!({"model": "org/a", "messages": messages, "input": "a", "max_tokens": 2, "max_output_tokens": 2});
        assert_eq!(server.ask(route, &body).1["model"], "org/a", "{route}");
    }
    let (status, refusal) = server.post(&request("b"));
    assert!(status == 404 && refusal["error"]["message"].as_str().unwrap().contains(r#"["m", "org/a"]"#), "{refusal}");
    let (status, refusal) = load(&server, "b", &adapter);
    assert!(status == 404 && refusal.contains("VLLM_ALLOW_RUNTIME_LORA_UPDATING"), "{refusal}");
    assert_eq!(server.exchange("/v1/unload_lora_adapter", Some(json!({"lora_name": "org/a"}))).0, 404);
    let metrics = server.exchange("/metrics", None).1;
    assert!(metrics.contains(r#"max_lora="1",running_lora_adapters="",waiting_lora_adapters="""#), "{metrics}");
}

#[test]
fn clients_load_and_unload_a_bounded_number_of_adapters() {
    let (model, adapter) = (Folder::new("llama"), saved("llama-first-layer"));
    let server = open_server(&model, "");
    let add = |name: &str| {
        server.exchange("/v1/load_lora_adapter", Some(json!({"lora_name": name, "lora_path": adapter.path()})))
    };
    let unload = |name: &str| server.exchange("/v1/unload_lora_adapter", Some(json!({"lora_name": name}))).0;
    assert_eq!(add("a"), (200, "Success: LoRA adapter 'a' added successfully.".into()));
    for (name, cause) in [("a", "load_inplace"), ("m", "model itself"), ("", "name must"), ("x\",y", "name must")] {
        let (status, refusal) = add(name);
        assert!(status == 400 && refusal.contains(cause), "{refusal}");
    }
    assert!((1..256).all(|index| add(&format!("a{index}")).0 == 200));
    assert!(add("b").1.contains("256 adapters"));
    assert_eq!(server.exchange("/v1/models", None).1.matches(r#""parent":"m""#).count(), 256);
    assert_eq!(
        [server.post(&request("a")).0, unload("a"), server.post(&request("a")).0, unload("a")],
        [200, 200, 404, 404]
    );
    assert_eq!(add("b").0, 200);
}

#[test]
fn slots_are_a_line_of_the_plan_on_any_device_and_serve_takes_that() {
    let model = Folder::new("llama");
    let plan = |flags: &str| model.plan(&format!("--max-model-len 160 --memory-limit 300MiB {flags}"));
    let (plain, one) = (plan(""), plan("--enable-lora"));
    assert!(!plain["ranks"].to_string().contains("adapters") && line(&plain, "weights") == line(&one, "weights"));
    let bytes = |flags: &str| line(&plan(&format!("--enable-lora {flags}")), "adapters");
    assert_eq!(bytes("--max-loras 3"), 3 * bytes(""));
    assert!(bytes("--lora-target-modules q_proj") < bytes("-tp 2") && bytes("-tp 2") < bytes(""));
    assert!(bytes("") < bytes("--max-lora-rank 17"));
    let served = model.serve("--max-model-len 160 --memory-limit 300MiB --enable-lora").memory();
    assert_eq!([&served["ranks"], &served["host"]], [&one["ranks"], &one["host"]]);
    let crowded = "--enable-lora --max-loras 1024 --max-lora-rank 256";
    let fixes = plan(crowded)["fixes"].take();
    let fewer = fixes.as_array().unwrap().iter().find(|fix| fix["flags"][0] == "--max-loras").unwrap();
    assert_eq!(plan(&format!("{crowded} --max-loras {}", fewer["flags"][1].as_str().unwrap()))["fits"], true);
    let ran = model.run("plan", "--gpu H100 --enable-lora --max-loras 2 --json");
    assert!(line(&serde_json::from_str(&ran.out).unwrap(), "adapters") > 0);
}
