//! `chat` in a pipe. `tests/clients/test_terminal.py` has it in a terminal.

use std::fs::{self, File};
use std::process::Command;

use crate::bad_input::assert_refused;
use crate::harness::{BINARY, Folder, Ran, run, run_with_input};

/// Ends the chat with an error that shows the conversation, once a message asks for that.
const TELLER: &str = "{% set all %}{% for m in messages %}[{{ m.role }} {{ m.content | tojson }}]\
    {% endfor %}{% endset %}{{ raise_exception(all) if 'told?' in all else all }}";

fn chat(folder: &Folder, flags: &[&str], input: impl AsRef<[u8]>) -> Ran {
    let path = folder.path().join("input");
    fs::write(&path, input).unwrap();
    let mut command = Command::new(BINARY);
    command.arg("chat").arg(folder.path()).args(["--device", "cpu", "--max-tokens", "12"]).args(flags);
    run_with_input(&mut command, File::open(path).unwrap().into())
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn piped_input_goes_before_the_prompt_however_it_was_saved() {
    let (folder, flags) = (Folder::new("llama"), ["--chat-template", TELLER, "--system", "s", "-p", "told?"]);
    for input in [b"a\nb\n".to_vec(), "\u{feff}a\r\nb".into(), utf16("a\r\nb\r\n")] {
        assert_refused(&chat(&folder, &flags, input), 1, &[r#"[system "s"][user "a\nb\n\ntold?"]"#]);
    }
    assert_refused(&chat(&folder, &flags, "\n"), 1, &[r#"[user "told?"]"#]);
    assert_refused(&chat(&folder, &flags, b"a\0\xff"), 2, &["standard input", "UTF-8"]);
    assert_refused(&chat(&folder, &flags, "a".repeat(1 << 20)), 2, &["standard input", "send less"]);
}

#[test]
fn without_a_prompt_each_line_is_a_turn_or_a_command() {
    let (folder, flags) = (Folder::new("llama"), ["--chat-template", TELLER, "--system", "s"]);
    let ran = chat(&folder, &flags, utf16("a\r\n/clear\r\n\r\nb\r\ntold?"));
    assert_refused(&ran, 1, &[r#"[system "s"][user "b"][assistant "#, r#"][user "told?"]"#]);
    for leave in ["/bye", "/exit"] {
        let ran = chat(&folder, &flags, format!("/help\n{leave}\ntold?\n"));
        assert!(ran.status == 0 && ran.out.is_empty() && ran.err.contains("/clear"), "{}", ran.err);
    }
}

#[test]
fn the_temperature_is_the_flags_or_the_models_or_low() {
    let folder = Folder::new("llama");
    let answer = |flags: &[&str]| chat(&folder, &[&["--seed", "1", "-p", "a"], flags].concat(), "").out;
    let [low, high] = ["0.2", "5"].map(|temperature| answer(&["--temperature", temperature]));
    assert!(answer(&[]) == low && low != high && low != answer(&["--temperature", "1"]));
    fs::write(folder.path().join("generation_config.json"), r#"{"do_sample": true, "temperature": 5}"#).unwrap();
    assert_eq!([answer(&[]), answer(&["--temperature", "0.2"])], [high, low]);
}

#[test]
fn reasoning_is_kept_out_of_the_answer() {
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}<think>";
    let flags = ["--chat-template", template, "--reasoning-parser", "deepseek_r1", "--seed", "3", "-p", "a"];
    let ran = chat(&Folder::new("llama"), &flags, "");
    assert!(ran.out == "\n" && ran.err.contains("(Reasoning)") && ran.err.contains("--max-tokens"), "{}", ran.err);
}

#[test]
fn its_help_leaves_out_the_servers_flags_which_it_still_takes() {
    let help = run(Command::new(BINARY).args(["chat", "--help"])).out;
    assert!(["--system", "--max-tokens", "--memory-limit"].iter().all(|flag| help.contains(flag)), "{help}");
    assert!(["--port", "--api-key", "--max-connections"].iter().all(|flag| !help.contains(flag)), "{help}");
    let ran = chat(&Folder::new("llama"), &["--port", "1", "--max-connections", "9", "--api-key", "k", "-p", "a"], "");
    assert_eq!(ran.status, 0, "{}", ran.err);
}
