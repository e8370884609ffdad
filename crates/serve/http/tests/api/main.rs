//! The front end as its clients see it, over loopback.

mod endings;
mod families;
mod fixture;
mod guided;
mod images;
mod operations;
mod page;
mod pooling;
mod probes;
mod quoting;
mod replies;
mod requests;
mod speculation;
mod tools;
mod waiting;

use std::ops::ControlFlow;

use fixture::{LIMITS, Server, events, front_end, receive, text, wait_until};
use plimsoll_http::Message;
use plimsoll_request::Stopped;
use serde_json::{Value, json};

const COMPLETE: &str = "POST /v1/completions";
const CHAT: &str = "POST /v1/chat/completions";

#[test]
fn streamed_and_whole_text_agree_with_either_decoder() {
    let cases = [
        (json!({"prompt": "안 \"🙂\n", "max_tokens": 11}), "안 \"🙂\n\u{fffd}", "length"),
        (json!({"prompt": "5, 6, 7, 8, 9", "stop": ["7, 8", "6, 9"]}), "5, 6, ", "stop"),
        (json!({"prompt": "abcd", "stop": "bc", "include_stop_str_in_output": true}), "abc", "stop"),
        (json!({"prompt": "abc", "stop": "b", "min_tokens": 3}), "abca", "stop"),
        (json!({"prompt": "abc", "stop_token_ids": [99]}), "ab", "stop"),
        (json!({"prompt": [257, 299, 257, 256]}), " hi hi", "stop"),
        (json!({"prompt": [256], "ignore_eos": true, "skip_special_tokens": false, "max_tokens": 1}), "</s>", "length"),
        (json!({"prompt": [97, 257], "echo": true, "max_tokens": 0}), "a hi", "length"),
    ];
    for server in [false, true].map(text).map(Server::start) {
        for (mut body, expected, reason) in cases.clone() {
            let whole = server.json(COMPLETE, &body).1;
            let choice = &whole["choices"][0];
            assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!(expected), &json!(reason)), "{body}");
            (body["stream"], body["stream_options"]) = (json!(true), json!({"include_usage": true}));
            let chunks = events(server.send(COMPLETE, &body));
            let streamed: String = chunks.iter().filter_map(|chunk| chunk["choices"][0]["text"].as_str()).collect();
            assert_eq!((&*streamed, &chunks.last().unwrap()["usage"]), (expected, &whole["usage"]), "{body}");
        }
    }
}

#[test]
fn logprobs_come_in_each_shape() {
    let server = Server::start(text(false));
    let body =
        json!({"prompt": ["xy", "z"], "n": 2, "max_tokens": 1, "echo": true, "logprobs": 1, "prompt_logprobs": 0});
    let choices = &server.json(COMPLETE, body).1["choices"];
    let expected = json!({"tokens": ["x", "y", "x"], "token_logprobs": [null, -2.0, -2.0], "text_offset": [0, 1, 2],
        "top_logprobs": [null, {"A": -0.5, "y": -2.0}, {"A": -0.5, "x": -2.0}]});
    assert_eq!(choices[1]["logprobs"], expected);
    assert_eq!(
        choices[1]["prompt_logprobs"],
        json!([null, {"121": {"logprob": -2.0, "rank": 7, "decoded_token": "y"}}])
    );
    assert_eq!((&choices[3]["index"], &choices[3]["text"]), (&json!(3), &json!("zz")));

    let body = json!({"messages": [{"role": "user", "content": [{"type": "text", "text": "x"}]}], "logprobs": true,
        "return_token_ids": true, "return_tokens_as_token_ids": true, "chat_template_kwargs": {"mark": "!"}});
    let reply = server.json(CHAT, body).1;
    let entry = json!({"token": "token_id:120", "logprob": -2.0, "bytes": [120], "top_logprobs": []});
    assert_eq!(reply["choices"][0]["logprobs"]["content"][0], entry);
    assert_eq!(reply["choices"][0]["message"], json!({"role": "assistant", "content": "x!", "refusal": null}));
    assert_eq!(reply["prompt_token_ids"], json!([120, 33, 256]));

    let long = server.json(COMPLETE, json!({"prompt": vec![65; 490], "echo": true, "logprobs": 20})).1;
    assert_eq!(long["choices"][0]["logprobs"]["top_logprobs"].as_array().unwrap().len(), 506);
}

#[test]
fn the_engine_gets_the_fields_and_the_models_defaults() {
    let server = Server::start(text(false));
    let body = json!({"messages": [{"role": "user", "content": "ab"}], "continue_final_message": true, "seed": -2,
        "top_k": -1, "top_p": null, "tools": [], "novel": 1, "logit_bias": {"9": 1, "10": -200}, "bad_words": ["a"],
        "allowed_token_ids": [5, 4, 5]});
    assert_eq!(server.json(CHAT, body).0, 200);
    let request = server.engine.last.lock().unwrap().take().unwrap();
    assert_eq!((&*request.prompt, request.max_tokens), (&[97, 98][..], 510));
    let expected = plimsoll_request::Sampling {
        temperature: 0.5,
        logit_bias: vec![(9, 1.0), (10, -100.0)],
        allowed_tokens: vec![4, 5],
        bad_words: vec![vec![97], vec![32, 97]],
        stop_tokens: vec![256],
        seed: u64::MAX - 1,
        ..Default::default()
    };
    assert_eq!(*request.sampling, expected);
}

#[test]
fn bad_requests_name_their_cause() {
    let server = Server::start(text(true));
    let check = |target, body: String, status, words| {
        let (got, reply) = server.json(target, body);
        assert!(got == status && reply["error"]["message"].as_str().unwrap().contains(words), "{words}: {got} {reply}");
    };
    let cases = [
        (json!({"prompt": [300]}), 400, "below 300"),
        (json!({"prompt": [-1]}), 400, "`prompt`"),
        (json!({"prompt": []}), 400, "at least one token"),
        (json!({"prompt": "word ".repeat(5000)}), 400, "maximum context length"),
        (json!({"prompt": "a".repeat(8 << 20)}), 413, "bytes allowed"),
        (json!({"max_tokens": 512}), 400, "maximum context length"),
        (json!({"top_p": 2}), 400, "`top_p`"),
        (json!({"model": "other"}), 404, "`model`"),
        (json!({"response_format": {"type": "xml"}}), 400, "`response_format`"),
        (json!({"use_beam_search": true, "n": 5}), 400, "limit is 4"),
        (json!({"use_beam_search": true, "stop": "a"}), 400, "`stop`"),
        (json!({"n": 1000, "max_tokens": 500, "logprobs": 20}), 400, "lower `max_tokens`"),
    ];
    for (mut body, status, words) in cases {
        body.as_object_mut().unwrap().entry("prompt").or_insert(json!("a"));
        check(COMPLETE, body.to_string(), status, words);
    }
    check(COMPLETE, "{".into(), 400, "not a JSON object");
    check(COMPLETE, "[".repeat(100_000), 400, "send fewer");
    check(CHAT, "{}".into(), 400, "no chat template");
    check("GET /v1/completions", String::new(), 405, "takes POST");
    check("GET /nowhere", String::new(), 404, "no route");
    assert_eq!(server.json("GET /v1/models", "").1["data"][0]["max_model_len"], 512);
    assert_eq!(server.json("GET /memory", "").1["fits"], true);
}

#[test]
fn a_request_waits_for_room_and_hanging_up_cancels() {
    let server = Server::start(text(false));
    for stream in [true, false] {
        let large = |prompt| json!({"prompt": prompt, "n": 48, "max_tokens": 500, "logprobs": 20, "stop": "a", "stream": stream});
        let first = server.send(COMPLETE, large("~"));
        wait_until(|| server.open_tickets() == 1);
        let second = server.send(COMPLETE, large("a"));
        drop(first);
        wait_until(|| server.open_tickets() == 0);
        assert_eq!(server.engine.last.lock().unwrap().as_ref().unwrap().prompt[0], u32::from(b'~'));
        server.engine.held.lock().unwrap().clear();
        assert_eq!(receive(second).0, 200);
    }
}

#[test]
fn a_full_server_says_so_and_a_stopped_engine_ends_every_request() {
    let caps = plimsoll_http::Caps { queued_requests: Some(132), ..LIMITS.caps };
    let server = Server::with(text(false), fixture::config(plimsoll_http::Limits { caps, ..LIMITS }));
    let open = |index| server.send(COMPLETE, json!({"prompt": "~", "max_tokens": 511, "stream": index == 0}));
    let mut clients: Vec<_> = (0..136).map(open).collect();
    wait_until(|| server.gauge("plimsoll:open_requests") == 136.0 && server.open_tickets() == 68);
    assert_eq!((receive(open(1)).0, server.json("GET /health", "").0), (429, 200));
    *server.engine.stopped.lock().unwrap() = Some(Stopped { reason: "rank 2 stalled".into() });
    let last: Value = events(clients.remove(0)).remove(0);
    assert_eq!(last["error"]["message"], "the engine has stopped: rank 2 stalled");
    assert!(clients.into_iter().all(|client| receive(client).0 == 503));
    assert!(server.thread.join().unwrap().unwrap_err().to_string().contains("rank 2 stalled"));
}

#[test]
fn chat_works_without_http() {
    let front_end = front_end(Default::default(), text(false), LIMITS);
    let mut said = String::new();
    let mut ask = |content: String| {
        front_end.chat(&[&Message { role: "user".into(), content, images: Vec::new() }], false, &mut |piece| {
            let plimsoll_http::ChatPiece::Answer(text) = piece else { panic!("it has no reasoning") };
            said.push_str(text);
            ControlFlow::Continue(())
        })
    };
    assert_eq!(ask("안".into()).unwrap(), plimsoll_http::ChatEnd::Done);
    assert!(ask("a".repeat(600)).unwrap_err().is_context_too_long());
    assert_eq!(said, "안");
}
