//! An answer about pictures does not depend on its company, nor on what was cached.

use std::process::Command;

use serde_json::{Value, json};

use super::{answer, question, with};
use crate::adapters::{lora, saved};
use crate::checkpoints::rewrite_file;
use crate::harness::{BINARY, Folder, Server, line, together};
use crate::speculation::drafting;

const REQUESTS: usize = 6;

fn ask(server: &Server, index: usize) -> Value {
    let pictures: [&[usize]; REQUESTS] = [&[0], &[1], &[0, 1], &[], &[2, 0], &[0]];
    let variety = match index {
        1 => json!({ "n": 2, "temperature": 1, "seed": 1 }),
        2 => json!({ "prompt_logprobs": 1 }),
        4 => json!({ "n": 2, "use_beam_search": true, "max_tokens": 8 }),
        // With two letters to choose from, n-grams are often right.
        _ => json!({ "allowed_token_ids": [66, 67], "max_tokens": 90 }),
    };
    answer(server, &with(question(pictures[index], &"Why? ".repeat(index)), variety))
}

fn assert_invariant(name: &str, ranks: usize, step_tokens: usize) {
    let (folder, common) = (Folder::tower(name), format!("--max-model-len 256 -tp {ranks}"));
    let ample = folder.serve(&format!("{common} --no-enable-prefix-caching --no-in-place --threads 1 -sc off"));
    let alone = Vec::from_iter((0..REQUESTS).map(|index| ask(&ample, index)));

    let common = format!("{common} --max-num-batched-tokens {step_tokens} -sc.method ngram -sc.adaptive false");
    let cache = 5 * line(&folder.plan(&format!("{common} --max-num-seqs 1")), "kv_cache") / 4;
    let tight = folder.serve(&format!("{common} --max-num-seqs 6 --kv-cache-memory-bytes {cache}"));
    let crowded = together(3 * REQUESTS, |index| ask(&tight, index % REQUESTS));
    for (index, got) in crowded.into_iter().enumerate() {
        assert!(got == alone[index % REQUESTS], "request {index} differs");
    }
    let measured = &tight.memory()["measured"];
    assert!(["preemptions", "prefix_hit_tokens", "draft_tokens"].iter().all(|&key| measured[key] != 0), "{measured}");
}

#[test]
fn tiles_give_the_same_bits_alone_crowded_preempted_and_cached() {
    assert_invariant("idefics3", 1, 7);
}

#[test]
fn so_do_three_axes_with_a_recurrent_state() {
    assert_invariant("qwen3_5", 1, 11);
}

#[test]
fn so_do_deep_features_on_two_ranks() {
    assert_invariant("qwen3_vl", 2, 29);
}

#[test]
fn so_do_spans_that_nearly_fill_a_step() {
    assert_invariant("gemma3", 1, 26);
    assert_invariant("gemma4-standardised", 1, 70);
}

#[test]
fn a_second_question_skips_the_tower_and_another_picture_of_that_size_does_not() {
    for name in ["idefics3", "qwen3_5", "gemma3", "gemma4-standardised"] {
        let (folder, flags) = (Folder::tower(name), "--max-model-len 512 --max-num-batched-tokens 70");
        let (cold, server) = (folder.serve(&format!("{flags} --no-enable-prefix-caching")), folder.serve(flags));
        // Returns the crops that the tower ran for it.
        let ask = |request: Value| {
            let crops = || server.memory()["measured"]["tower_crops"].as_u64().unwrap();
            let before = crops();
            assert_eq!(answer(&server, &request), answer(&cold, &request), "{name}");
            crops() - before
        };
        let crops = ask(question(&[0], "What?"));
        assert!(crops > 0 && ask(question(&[1], "What?")) == crops, "{name}");
        assert_ne!(answer(&cold, &question(&[0], "What?")), answer(&cold, &question(&[1], "What?")), "{name}");
        // These push the first picture's rows out of the media buffer.
        for salt in ["a", "b", "c"] {
            assert_eq!(ask(with(question(&[0], "What?"), json!({ "cache_salt": salt }))), crops, "{name}");
        }
        assert_eq!(ask(question(&[0], "Is it a boat?")), 0, "{name}");
    }
}

#[test]
fn an_adapter_changes_its_own_answers_about_a_picture_and_no_others() {
    for (name, adapter) in [("qwen3_5", "qwen3_5_text"), ("gemma3", "gemma3")] {
        let (folder, adapter) = (Folder::tower(name), saved(adapter));
        // Its copy of the embeddings is another fixture's.
        let tensors = adapter.path().join("adapter_model.safetensors");
        rewrite_file(&tensors, |tensors| tensors.retain(|name, _| !name.contains("base_layer")));
        let ask = |server: &Server, model: usize, pictures: &[usize]| {
            answer(server, &with(question(pictures, "What?"), json!({ "model": (["m", "a"][model]) })))
        };
        let serve = |flags: &str| folder.serve(&lora(&format!("-tp 2 {flags}"), &[("a", &adapter)]));
        let (cold, text) = (serve("--no-enable-prefix-caching"), serve("--language-model-only"));
        let alone = [0, 1].map(|model| ask(&cold, model, &[0, 2]));
        assert_ne!(alone[0], alone[1], "{name}");
        assert_eq!(alone[0], ask(&folder.serve("-tp 2 --max-model-len 160"), 0, &[0, 2]), "{name}");
        // The tower's layers come first in the graph, and must not move the adapter's.
        assert_eq!(ask(&cold, 1, &[]), ask(&text, 1, &[]), "{name}");
        let crowded = serve("--max-num-batched-tokens 27");
        for (index, got) in together(4, |index| ask(&crowded, index % 2, &[0, 2])).into_iter().enumerate() {
            assert_eq!(got, alone[index % 2], "{name}");
        }
    }
}

/// A step of the tower overwrites the activations, in which the second drafter finds its features.
#[test]
fn no_drafter_changes_an_answer_about_pictures() {
    let (folder, flags) = (Folder::tower("qwen3_5"), "--max-model-len 256 --max-num-batched-tokens 13");
    let ask = |server: &Server, index: usize| answer(server, &question([&[0][..], &[2, 1], &[]][index], "What?"));
    let plain = folder.serve(&format!("{flags} -sc off"));
    let alone = [0, 1, 2].map(|index| ask(&plain, index));
    for (drafter, method) in [(&folder, "draft_model"), (&Folder::new("../drafters/eagle3-two-layers"), "eagle3")] {
        let server = folder.serve(&format!("{flags} -sc.method {method} {}", drafting(drafter.path())));
        assert_eq!(together(3, |index| ask(&server, index)), alone);
        assert!(server.draft_counts()[1] > 0);
    }
}

#[test]
fn two_models_and_a_sleep_change_no_answer() {
    let folders = ["qwen3_vl", "gemma3"].map(Folder::tower);
    let flags = "--max-model-len 256 --max-num-seqs 4";
    let alone = folders.each_ref().map(|folder| answer(&folder.serve(flags), &question(&[0, 2], "Which?")));
    let mut command = Command::new(BINARY);
    command.arg("serve").args(folders.iter().map(Folder::path)).args(flags.split(' '));
    let server = Server::start(command.args(["--device", "cpu", "--port", "0", "--enable-sleep-mode"]));
    for _ in 0..2 {
        let ask = |index: usize| with(question(&[0, 2], "Which?"), json!({ "model": folders[index % 2].path() }));
        for (index, got) in together(4, |index| answer(&server, &ask(index))).into_iter().enumerate() {
            assert_eq!(got, alone[index % 2]);
        }
        assert!(["/sleep", "/wake_up"].iter().all(|route| server.exchange(route, Some(json!({}))).0 == 200));
    }
}
