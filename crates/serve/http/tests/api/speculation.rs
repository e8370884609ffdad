//! What a client sees of an engine that verifies drafts.

use plimsoll_request::{DraftStats, Event, Logprobs};
use serde_json::{Value, json};

use crate::COMPLETE;
use crate::fixture::{Server, events, receive, text, wait_until};

#[test]
fn tokens_that_come_with_a_stop_string_and_after_it_change_no_reply() {
    let server = Server::start(text(false));
    let ask = |stream: bool, output: &str| -> Vec<Value> {
        let body = json!({"prompt": "~", "stop": "예!", "logprobs": 0, "return_token_ids": true, "max_tokens": 12,
            "stream": stream, "stream_options": stream.then(|| json!({"include_usage": true}))});
        let client = server.send(COMPLETE, body);
        wait_until(|| !server.engine.held.lock().unwrap().is_empty());
        let mut sink = server.engine.held.lock().unwrap().remove(0);
        for token in output.bytes().map(u32::from) {
            let logprobs = Some(Logprobs { logprob: -(token as f32), rank: 1, top: Vec::new() });
            sink.send(Event::Token { choice: 0, token, logprobs });
        }
        let replies = if stream { events(client) } else { vec![serde_json::from_str(&receive(client).1).unwrap()] };
        replies.iter().map(|reply| json!([reply["choices"], reply["usage"]])).collect()
    };
    for stream in [false, true] {
        let exact = ask(stream, "a예b예!");
        assert_eq!(exact.last().unwrap()[1]["completion_tokens"], 9);
        // The last of these reaches `max_tokens`.
        assert_eq!(ask(stream, "a예b예!xyz"), exact);
    }
}

#[test]
fn drafts_have_vllms_counters_only_with_speculation() {
    let server = Server::start(text(false));
    let series = || {
        let page = receive(server.send("GET /metrics", "")).1.replace(r#"model_name="m",engine="0""#, "*");
        let mut lines = Vec::from_iter(page.lines().filter_map(|it| it.strip_prefix("vllm:spec_decode_num_")));
        lines.sort_unstable();
        lines.join("\n")
    };
    assert_eq!(series(), "");
    let mut drafts = DraftStats { max_tokens: 3, ..DraftStats::default() };
    drafts.drafted[..3].copy_from_slice(&[10, 8, 1]);
    drafts.accepted[..2].copy_from_slice(&[7, 4]);
    server.engine.stats.lock().unwrap().drafts = drafts;
    let expected = [
        r#"accepted_tokens_per_pos_total{*,position="0"} 7"#,
        r#"accepted_tokens_per_pos_total{*,position="1"} 4"#,
        r#"accepted_tokens_per_pos_total{*,position="2"} 0"#,
        "accepted_tokens_total{*} 11",
        "draft_tokens_total{*} 19",
        "drafts_total{*} 10",
        r#"verified_tokens_per_pos_total{*,position="0"} 10"#,
        r#"verified_tokens_per_pos_total{*,position="1"} 8"#,
        r#"verified_tokens_per_pos_total{*,position="2"} 1"#,
        "verified_tokens_total{*} 19",
    ];
    assert_eq!(series(), expected.join("\n"));
}
