use plimsoll_vllm_forecast::{Version, VllmCommand};
use serde_json::json;

use crate::{dense, setup};

fn printed(line: &str) -> String {
    VllmCommand::parse(&[line]).unwrap().to_string()
}

#[test]
fn every_spelling_reads_alike() {
    let lines = [
        "vllm serve org/m --trust-remote-code -tp 2 --max-model-len 8K",
        "vllm serve --trust-remote-code org/m --tensor_parallel_size=2 \\\r\n  --max-model-len 8K 2>&1 | tee log",
        "uv run /opt/bin/vllm serve org/m -tp 4 --trust-remote-code \\ --tensor-parallel 2 --max-model-len 8K &",
        "python -m vllm.entrypoints.openai.api_server --trust-remote-code --model org/m -tp=2 --max-model-len 8K",
        "docker run --gpus all -p 80:8000 vllm/vllm-openai:v0.11.0 --model org/m --trust-remote-code -tp 2 --max-model-len 8K",
    ];
    for line in lines {
        assert_eq!(printed(line), "vllm serve org/m --trust-remote-code --tensor-parallel-size 2 --max-model-len 8K");
    }
    assert_eq!(VllmCommand::parse(&[lines[4]]).unwrap().version, Some(Version(0, 11, 0)));
}

#[test]
fn text_stays_text_in_the_printed_line() {
    let words = ["A=x y", "vllm", "serve", "m; reboot", "--served-model-name", "$(id)", "it's", "-cc.mode=0"];
    let command = VllmCommand::parse(&words).unwrap();
    let line = command.to_string();
    assert_eq!(
        line,
        r#"A='x y' vllm serve 'm; reboot' --served-model-name '$(id)' "it's" --compilation-config.mode 0"#
    );
    assert_eq!(VllmCommand::parse(&[line]), Ok(command));
}

#[test]
fn ignored_flags_are_named_and_those_about_memory_make_it_close() {
    let model = dense();
    let forecast = |flags| setup(&model, "H100", "0.35", flags).forecast().unwrap();
    let harmless = forecast("--port 80 --max-log-len 9 --enable-auto-tool-choice");
    assert_eq!((harmless.ignored.len(), harmless.ledger.close), (3, false));
    for flag in ["--enable-lora", "--max-model-length", "--decode-context-parallel-size", "--config"] {
        let forecast = forecast(flag);
        assert!(forecast.ledger.close && forecast.ignored[0].name == flag, "{flag}");
    }
}

#[test]
fn overrides_and_drafters_are_found() {
    let line = r#"vllm serve m --hf-overrides '{"a": {"b": 2}}' --speculative-config.model org/eagle3-m"#;
    let (command, mut config) = (VllmCommand::parse(&[line]).unwrap(), json!({"a": {"b": 1, "c": 1}}));
    command.override_config(&mut config);
    assert_eq!((config, command.drafter()), (json!({"a": {"b": 2, "c": 1}}), Some("org/eagle3-m".into())));
}

#[test]
fn bad_lines_name_their_fault() {
    let cases = [
        ("vllm serve m -tp 0", "from 1 to 1024"),
        ("vllm serve m --max-model-len 99999999999999999999", "--max-model-len"),
        ("vllm serve m --gpu-memory-utilization NaN", "from 0.001 to 1"),
        ("vllm serve m --max-num-seqs", "one value"),
        ("vllm serve m --hf-overrides {", "JSON"),
        ("vllm serve m 'open", "never closed"),
        ("vllm serve m other", "neither the model"),
        ("vllm serve m --x \u{1b}[2J", "control character"),
        ("-tp 2 vllm serve m", "after it"),
    ];
    for (line, words) in cases {
        let message = VllmCommand::parse(&[line]).unwrap_err().to_string();
        assert!(message.contains(words), "{line}: {message}");
    }
}

#[test]
fn what_vllm_refuses_is_refused() {
    let model = dense();
    let cases = [
        ("-tp 3", "one of 1, 2, 4"),
        ("-pp 29", "28 layers"),
        ("-tp 4 -dp 1024", "at most 1024"),
        ("--max-model-len 40000", "made for 32768"),
        ("--enable-chunked-prefill False --max-num-batched-tokens 2048", "raise --max-num-batched-tokens"),
        ("-q awq", "quantised checkpoint"),
    ];
    for (flags, words) in cases {
        let message = setup(&model, "H100", "0.19", flags).forecast().unwrap_err().to_string();
        assert!(message.contains(words), "{flags}: {message}");
    }
}
