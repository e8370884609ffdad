//! Templates and grammars that would take any amount of memory or time, and helpers that die.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Map, Value, json};

use crate::harness::{Folder, Server, together};

const FLAGS: &str = "--memory-limit 256MiB --max-model-len 256";
const ENDLESS: &str = "start: p::0x0\np::_: \"z\"\n  | p::incr([0:40]) \"a\"\n";

fn guided(server: &Server, constraint: &Value, max_tokens: usize) -> (u16, Value) {
    let fields = json!({"prompt": "a", "max_tokens": max_tokens, "seed": 1, "ignore_eos": false, "logprobs": 0,
        "structured_outputs": constraint});
    server.post(&fields)
}

fn assert_refused((status, reply): (u16, Value), words: &str) {
    assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(words), "{status} {reply}");
}

fn fields(count: usize) -> Map<String, Value> {
    (0..count).map(|index| (format!("field_{index}"), json!({"type": "string"}))).collect()
}

/// A schema of 1 KB whose expansion has ten million parts.
fn explosive() -> Value {
    let names = Map::from_iter(('a'..='j').map(|name| (name.into(), json!({}))));
    let wrap = |inner| json!({"type": "object", "additionalProperties": inner, "allOf": [{"properties": names}]});
    json!({"json": (0..7).fold(json!({"type": "string"}), |inner, _| wrap(inner))})
}

fn helpers(server: &Server) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{}/task", server.process.id())).unwrap();
    let children = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("children")).ok());
    children.flat_map(|ids| Vec::from_iter(ids.split_whitespace().map(String::from))).collect()
}

fn is_running(process: &str) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
}

fn signal(name: &str, processes: &[String]) {
    Command::new("sh").args(["-c", "kill \"$@\"", "sh", name]).args(processes).output().unwrap();
}

#[test]
fn a_costly_grammar_is_refused_and_the_helpers_stay_inside_their_line() {
    let server = Folder::new("llama").serve(&format!("{FLAGS} --fence-timeout-seconds 600"));
    let modest = json!({"regex": "[0-9]{20}"});
    let before = guided(&server, &modest, 20).1["choices"].take();
    let processes = BTreeSet::from_iter(helpers(&server));
    assert_refused(guided(&server, &explosive(), 4), "--fence-memory");
    let chain = String::from_iter((0..9000).map(|index| format!("a{index}: a{}\n", index + 1)));
    let (status, reply) = guided(&server, &json!({"grammar": format!("start: a0\n{chain}a9000: \"x\"")}), 4);
    assert!(matches!(status, 200 | 400), "{reply}");
    assert!(before.is_array() && guided(&server, &modest, 20).1["choices"] == before);

    let resident = |helper: &String| -> u64 {
        let status = fs::read_to_string(format!("/proc/{helper}/status")).unwrap();
        status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    };
    let ledger = server.memory();
    let fence = ledger["host"]["lines"].as_array().unwrap().iter().find(|line| line["name"] == "fence").unwrap();
    assert_eq!((processes.len(), &processes), (2, &BTreeSet::from_iter(helpers(&server))), "nothing was spawned");
    assert!(1024 * helpers(&server).iter().map(resident).sum::<u64>() <= fence["bytes"].as_u64().unwrap());
}

#[test]
fn endless_grammars_run_out_of_time_and_others_pass_them() {
    let server = Folder::new("llama").serve(&format!("{FLAGS} --fence-timeout-seconds 1 --fence-memory 64MiB"));
    let replies = together(6, |index| match index {
        0 => guided(&server, &json!({"choice": ["yes"]}), 9),
        _ => guided(&server, &json!({"grammar": format!("{ENDLESS}# {index}")}), 4),
    });
    assert_eq!(replies[0].1["choices"][0]["text"], "yes");
    replies.into_iter().skip(1).for_each(|reply| assert_refused(reply, "--fence-timeout-seconds"));
}

#[test]
fn a_template_is_held_to_its_memory_and_its_time() {
    let folder = Folder::new("llama");
    let template = "{% set it = namespace(text=messages[0].content) %}\
        {% if it.text == 'large' %}{% for _ in range(40) %}{% set it.text = it.text ~ it.text %}{% endfor %}{% endif %}\
        {% if it.text.startswith('slow') %}{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}{% endif %}\
        {{ it.text }}";
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = folder.serve(&format!("{FLAGS} --fence-timeout-seconds 1 --fence-memory 24MiB"));
    let chat = |content: &str| {
        server
            .ask("/v1/chat/completions", &json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1}))
    };
    assert_refused(chat("large"), "--fence-memory");
    let [now, peak] = ["resident_bytes", "peak_bytes"].map(|key| server.memory()["measured"][key].as_u64().unwrap());
    assert!(peak > now + (8 << 20), "the peak of {peak} has forgotten the helper that ended, with {now} resident");
    assert_refused(chat(&"slow".repeat(20_000)), "--fence-timeout-seconds");
    assert_eq!(chat("plain").0, 200);
}

#[test]
fn ordinary_schemas_are_served_on_default_flags() {
    let server = Folder::new("llama").serve("--max-model-len 256 --fence-timeout-seconds 600");
    let tool = |index| {
        json!({"type": "object", "properties": {"name": {"const": format!("tool_{index}")},
        "arguments": {"type": "object", "properties": fields(8)}}, "required": ["name", "arguments"]})
    };
    let constraints = [
        json!({"json": {"anyOf": Value::from_iter((0..40).map(tool))}}),
        json!({"json": {"type": "object", "properties": fields(150)}}),
        json!({"choice": Value::from_iter((0..2000).map(|index| format!("category {} of goods", index * 7919)))}),
    ];
    for constraint in constraints {
        let (status, reply) = guided(&server, &constraint, 40);
        assert_eq!(status, 200, "{reply}");
    }
}

#[test]
fn no_output_changes_when_helpers_die_or_others_break_them() {
    let server = Folder::new("llama").serve(&format!("{FLAGS} --fence-timeout-seconds 600"));
    let schemas = [
        json!({"regex": "[a-z]{200}"}),
        json!({"json": {"type": "array", "items": {"type": "boolean"}, "minItems": 99}}),
    ];
    let outputs = || together(4, |index| guided(&server, &schemas[index % 2], 100).1["choices"].take());
    let (calm, is_over) = (outputs(), AtomicBool::new(false));
    assert!(calm.iter().all(Value::is_array), "{calm:?}");
    let troubled = thread::scope(|scope| {
        scope.spawn(|| {
            for name in ["-KILL", "-STOP", "-TERM"].iter().cycle().take_while(|_| !is_over.load(Ordering::Relaxed)) {
                signal(name, &helpers(&server));
                assert_refused(guided(&server, &explosive(), 4), "--fence-memory");
            }
        });
        let troubled = outputs();
        is_over.store(true, Ordering::Relaxed);
        troubled
    });
    assert_eq!(troubled, calm);
}

#[test]
fn the_helpers_end_with_a_server_that_is_killed() {
    let server = Folder::new("llama").serve(&format!("{FLAGS} --fence-timeout-seconds 600"));
    assert_eq!(guided(&server, &json!({"choice": ["yes"]}), 9).0, 200);
    let helpers = helpers(&server);
    assert!(helpers.len() == 2 && helpers.iter().all(|helper| is_running(helper)));
    signal("-STOP", &helpers[..1]);
    drop(server);
    let have_ended = |_| {
        thread::sleep(Duration::from_millis(10));
        !helpers.iter().any(|helper| is_running(helper))
    };
    assert!((0..6000).any(have_ended));
}
