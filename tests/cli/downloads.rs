//! `models` and the default model, on caches that are made here.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{BINARY, Folder, Ran, fixtures, run};

const COMMIT: &str = "0123456789012345678901234567890123456789";

fn write(path: PathBuf, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// Gives the snapshot's folder.
fn download(home: &Path, id: &str, model: &Folder) -> PathBuf {
    let repo = home.join("hub").join(format!("models--{}", id.replace('/', "--")));
    let snapshot = repo.join("snapshots").join(COMMIT);
    write(repo.join("refs/main"), COMMIT);
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        write(snapshot.join(file), fs::read(model.path().join(file)).unwrap());
    }
    snapshot
}

fn plimsoll(home: &Path, line: &str) -> Ran {
    let folders = [("HF_HUB_CACHE", home.join("hub")), ("OLLAMA_MODELS", home.join("ollama"))];
    run(Command::new(BINARY).args(line.split(' ')).args(["--device", "cpu"]).envs(folders).env("HF_HUB_OFFLINE", "1"))
}

#[test]
fn models_lists_whole_partial_and_unusable_downloads_and_passes_over_the_rest() {
    let (home, llama) = (tempfile::tempdir().unwrap(), Folder::new("llama"));
    let (home, gguf) = (home.path(), fs::read(fixtures().join("../gguf/llama.gguf")).unwrap());
    assert!(plimsoll(home, "models").out.contains("No model"));
    let without_weights = |id| {
        let snapshot = download(home, id, &llama);
        fs::remove_file(snapshot.join("model.safetensors")).unwrap();
        snapshot
    };
    let whole = download(home, "o/whole", &llama);
    download(
        home,
        "o/unknown",
        &Folder::new("llama").with_config(json!({"model_type": "new", "architectures": ["New"]})),
    );
    write(download(home, "o/damaged", &llama).join("config.json"), "{");
    fs::remove_file(download(home, "o/pinned", &llama).join("../../refs/main")).unwrap();
    write(without_weights("o/begun").join("../../blobs/0a.incomplete"), "abc");
    write(without_weights("o/pickled").join("pytorch_model.bin"), "abc");
    write(without_weights("o/small").join("m-Q8_0.gguf"), &gguf);
    std::os::unix::fs::symlink("absent", without_weights("o/planned").join("model.safetensors")).unwrap();
    for odd in ["hub/models--", "hub/models--o--file", "hub/datasets--o--d/refs/main", "ollama/manifests/.DS_Store"] {
        write(home.join(odd), "");
    }
    let manifest = json!({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:0a"}]});
    write(home.join("ollama/manifests/registry.ollama.ai/library/tiny/1b"), manifest.to_string());
    write(home.join("ollama/manifests/registry.ollama.ai/o/cut/latest"), "{");
    write(home.join("ollama/blobs/sha256-0a"), &gguf);

    let list = |line| serde_json::from_str::<Value>(&plimsoll(home, line).out).unwrap()["models"].take();
    let rows = list("models --json");
    let verdicts = rows.as_array().unwrap().iter().map(|row| json!([row["model"], row["fits"], row["partial"]]));
    let expected = json!([
        [format!("hf.co/o/pinned/tree/{COMMIT}"), true, false],
        ["o/begun", true, true],
        ["o/damaged", null, false],
        ["o/pickled", null, false],
        ["o/small/m-Q8_0.gguf", true, false],
        ["o/unknown", null, false],
        ["o/whole", true, false],
        ["ollama:o/cut:latest", null, false],
        ["ollama:tiny:1b", true, false],
    ]);
    assert_eq!(Value::from_iter(verdicts), expected, "{rows:#}");
    let bytes: u64 = fs::read_dir(whole).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert_eq!([&rows[6]["bytes"], &rows[8]["bytes"]], [bytes, gguf.len() as u64]);
    assert_eq!(list("models --json --memory-limit 1MiB")[6]["fits"], false);
    let text = plimsoll(home, "models");
    assert!(text.status == 0 && text.out.lines().count() == 10 && text.err.is_empty(), "{}{}", text.out, text.err);

    let ran = plimsoll(home, "plan https://huggingface.co/o/whole/blob/main/model.safetensors?download=true");
    assert_eq!(ran.status, 0, "{}", ran.err);
}

#[test]
fn the_default_is_the_best_download_that_fits() {
    let (home, long) = (tempfile::tempdir().unwrap(), json!({"max_position_embeddings": 8192}));
    let taken = |flags: &str| {
        let ran = plimsoll(home.path(), &format!("chat -p a --max-tokens 1{flags}"));
        (ran.status, ran.err.lines().find(|line| line.contains("for another model")).unwrap().to_owned())
    };
    let (status, line) = taken("");
    assert!(status == 2 && line.contains("taking HuggingFaceTB/SmolLM2-360M-Instruct (a download of"), "{line}");
    download(home.path(), "HuggingFaceTB/SmolLM2-360M-Instruct", &Folder::new("llama").with_config(long.clone()));
    download(home.path(), "HuggingFaceTB/SmolLM2-1.7B-Instruct", &Folder::new("llama").with_config(long));
    let huge = json!({"max_position_embeddings": 8192, "intermediate_size": 1 << 22});
    download(home.path(), "ibm-granite/granite-3.3-2b-instruct", &Folder::new("llama").with_config(huge));
    for (flags, bits) in [("", " in 8 bits"), (" --quantization none", "")] {
        let (status, line) = taken(&format!(" --memory-limit 300MiB{flags}"));
        assert!(status == 0 && line.contains(&format!("taking HuggingFaceTB/SmolLM2-1.7B-Instruct{bits}, ")), "{line}");
    }
}
