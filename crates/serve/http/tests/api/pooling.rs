//! Embeddings, scores and classes. The engine's row for "abc" starts with 1, 2, 3.

use std::collections::BTreeMap;

use base64::Engine as _;
use plimsoll_http::{Access, Caps, Limits, ModelConfig, ServerConfig, Text, TextHelper};
use plimsoll_hub::TextFile;
use plimsoll_recipe::{PooledOutput, Recipe, ScoreActivation};
use serde_json::{Map, Value, json};

use crate::fixture::{LIMITS, Server, config, model_config, receive, server_config, text, text_with, wait_until};
use crate::tools::merged;

const EMBED: &str = "POST /v1/embeddings";
const RERANK: &str = "POST /v1/rerank";
const SCORE: &str = "POST /v1/score";
const CLASSIFY: &str = "POST /classify";
const UNIT: PooledOutput = PooledOutput::Embedding { normalised: true, dimensions: None };
const VERDICT: PooledOutput = PooledOutput::Verdict { activation: ScoreActivation::Sigmoid };

fn recipe(output: PooledOutput) -> Recipe {
    let (modes, prompts) = Default::default();
    Recipe { modes, pools_prompt: true, output, lower_case: false, prompts, default_prompt: None }
}

fn classes(labels: &[&str], activation: ScoreActivation) -> Recipe {
    recipe(PooledOutput::Classes { labels: labels.iter().map(|&label| label.into()).collect(), activation })
}

fn limits(width: usize) -> Limits {
    Limits { pooled_width: Some(width), max_model_len: 12, ..LIMITS }
}

/// BERT's kind, with a token for each character, whose id is its code. `[CLS]` is `^`, and `[SEP]` is `|`.
fn word_pieces() -> Text {
    word_pieces_with(json!({}))
}

fn word_pieces_with(settings: Value) -> Text {
    let spell = |letter| match letter {
        '^' => "[CLS]".to_owned(),
        '|' => "[SEP]".to_owned(),
        letter => letter.to_string(),
    };
    let continuations = ('a'..='z').map(|letter| format!("##{letter}"));
    let vocab = Map::from_iter(('\0'..='\x7f').map(spell).chain(continuations).zip((0..).map(Value::from)));
    let file = json!({
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "\0"},
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": false},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 94], "sep": ["[SEP]", 124]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {"vocab": vocab, "unk_token": "?", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    });
    let settings = merged(json!({"cls_token": "[CLS]", "sep_token": "[SEP]"}), settings);
    let files = BTreeMap::from([("tokenizer.json", file), ("tokenizer_config.json", settings)]);
    let derived = |json: &Value| TextFile::Derived { origin: "m".into(), text: json.to_string() };
    Text::load(&|name| Ok(files.get(name).map(derived)), &json!({}), &TextHelper::start(&[limits(1)]).unwrap()).unwrap()
}

fn start_with(mut text: Text, recipe: Recipe, config: (ModelConfig, ServerConfig)) -> Server {
    text.set_recipe(Some(recipe)).unwrap();
    Server::with(text, config)
}

fn encoder(recipe: Recipe, width: usize) -> Server {
    start_with(word_pieces(), recipe, config(limits(width)))
}

fn decoder(text: Text, recipe: Recipe) -> Server {
    start_with(text, recipe, config(Limits { pooled_width: Some(2), ..LIMITS }))
}

fn ok(server: &Server, route: &str, body: &Value) -> Value {
    let (status, reply) = server.json(route, body);
    assert_eq!(status, 200, "{reply}");
    reply
}

/// Each input that the engine got, with its `second_tokens` and `skipped_tokens`. Ids from 256 on are in braces.
fn inputs(server: &Server, route: &str, body: Value) -> Vec<(String, u32, u32)> {
    ok(server, route, &body);
    let request = server.engine.last_pooled.lock().unwrap();
    let spell = |&id: &u32| u8::try_from(id).map_or(format!("{{{id}}}"), |byte| char::from(byte).into());
    let input = |input: &plimsoll_request::PoolInput| {
        let tokens = &request.tokens[input.tokens.start as usize..input.tokens.end as usize];
        (tokens.iter().map(spell).collect(), input.second_tokens, input.skipped_tokens)
    };
    request.inputs.iter().map(input).collect()
}

fn spelled(server: &Server, route: &str, body: Value) -> Vec<String> {
    inputs(server, route, body).into_iter().map(|(text, ..)| text).collect()
}

/// Each letter as a word.
fn words(letters: &str) -> String {
    letters.chars().flat_map(|letter| [letter, ' ']).collect()
}

fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[key].clone()).collect()
}

fn refused(server: &Server, route: &str, body: Value, status: u16, words: &str) {
    let (got, reply) = server.json(route, body);
    assert!(got == status && reply["error"]["message"].as_str().unwrap().contains(words), "{words}: {got} {reply}");
}

#[test]
fn a_vector_is_cut_and_then_normalised_and_has_the_same_bits_in_base64() {
    let server = encoder(recipe(UNIT), 500);
    let vector = |more| ok(&server, EMBED, &merged(json!({"input": "c d e"}), more))["data"][0]["embedding"].take();
    assert_eq!(vector(json!({"dimensions": 2})), json!([0.6, 0.8]));
    assert_eq!(vector(json!({"dimensions": 3, "use_activation": false})), json!([3.0, 4.0, 5.0]));
    let bytes = |more| {
        let packed = vector(merged(json!({"encoding_format": "base64"}), more));
        base64::engine::general_purpose::STANDARD.decode(packed.as_str().unwrap()).unwrap()
    };
    let floats: Vec<f32> = serde_json::from_value(vector(json!({}))).unwrap();
    assert!(floats.len() == 500 && (floats.iter().map(|it| it * it).sum::<f32>() - 1.0).abs() < 1e-5);
    assert_eq!(bytes(json!({})), Vec::from_iter(floats.iter().flat_map(|value| value.to_le_bytes())));
    assert_eq!(bytes(json!({"dimensions": 1, "embed_dtype": "float16"})), [0, 0x3c]);
    assert_eq!(bytes(json!({"dimensions": 1, "embed_dtype": "bfloat16", "endianness": "big"})), [0x3f, 0x80]);
    assert_eq!(vector(json!({"input": "` `", "dimensions": 2})), json!([0.0, 0.0]));

    let server = encoder(recipe(PooledOutput::Embedding { normalised: false, dimensions: Some(2) }), 4);
    let reply = ok(&server, EMBED, &json!({"input": ["a b", "c d e"]}));
    assert_eq!(reply["data"][1], json!({"index": 1, "object": "embedding", "embedding": [3.0, 4.0]}));
    assert_eq!(reply["usage"], json!({"prompt_tokens": 9, "total_tokens": 9}));
}

#[test]
fn texts_get_their_special_tokens_however_they_are_cut() {
    let server = encoder(recipe(UNIT), 1);
    let long = words("abcdefghijklm");
    let cases: [(_, &[&str]); 9] = [
        (json!({"input": ["a, B", "é [SEP]", " ", ""]}), &["^a,B|", "^?||", "^|", "^|"]),
        (json!({"input": "a b", "add_special_tokens": false}), &["ab"]),
        (json!({"input": [97, 98]}), &["ab"]),
        (json!({"input": [[97], [98, 99, 100]], "truncate_prompt_tokens": 2}), &["a", "bc"]),
        (json!({"input": words("abcdefghij")}), &["^abcdefghij|"]),
        (json!({"input": long, "truncate_prompt_tokens": -1}), &["^abcdefghij|"]),
        (json!({"input": long, "truncate_prompt_tokens": 4}), &["^ab|"]),
        (json!({"input": long.repeat(400), "truncate_prompt_tokens": 4}), &["^ab|"]),
        (
            json!({"input": "z ".repeat(3000) + &long, "truncate_prompt_tokens": 4, "truncation_side": "left"}),
            &["^lm|"],
        ),
    ];
    for (body, expected) in cases {
        assert_eq!(spelled(&server, EMBED, body), expected);
    }
    assert_eq!(ok(&server, "POST /detokenize", &json!({"tokens": [97, 129, 99]}))["prompt"], "ab c");
}

#[test]
fn prompts_are_chosen_by_name_and_may_be_left_out_of_the_pool() {
    let prompts = [("query", "Q: "), ("passage", "p "), ("other", "o "), ("none", "")];
    let prompts = prompts.map(|(name, prompt)| (name.to_owned(), prompt.to_owned())).into();
    let default_prompt = Some("other".into());
    let server = encoder(Recipe { prompts, default_prompt, pools_prompt: false, lower_case: true, ..recipe(UNIT) }, 1);
    assert_eq!(inputs(&server, EMBED, json!({"input": "A [SEP]"})), [("^oa||".into(), 0, 2)]);
    assert_eq!(inputs(&server, EMBED, json!({"input": "a", "prompt_name": "query"})), [("^q:a|".into(), 0, 3)]);
    assert_eq!(inputs(&server, EMBED, json!({"input": "a", "prompt_name": "none"})), [("^a|".into(), 0, 0)]);
    assert_eq!(inputs(&server, EMBED, json!({"input": [97]})), [("a".into(), 0, 0)]);
    let pair = json!({"query": "a", "documents": ["b"]});
    assert_eq!(inputs(&server, RERANK, pair), [("^q:a|".into(), 0, 3), ("^pb|".into(), 0, 2)]);
    refused(&server, EMBED, json!({"input": "a", "prompt_name": "x"}), 400, r#"["none", "other", "passage", "query"]"#);
    refused(
        &server,
        EMBED,
        json!({"input": "a", "prompt_name": "query", "truncate_prompt_tokens": 3}),
        400,
        "no token",
    );
}

#[test]
fn a_pair_is_cut_as_the_library_cuts_it() {
    let server = encoder(classes(&["x"], ScoreActivation::Identity), 1);
    let letters = |from: char, count| String::from_iter((from..).take(count));
    for (side, tokens) in [("right", 12), ("right", 11), ("left", 8)] {
        let direction =
            if side == "left" { tokenizers::TruncationDirection::Left } else { tokenizers::TruncationDirection::Right };
        let params = tokenizers::TruncationParams { max_length: tokens - 3, direction, ..Default::default() };
        let encoding = |text: &str| {
            let token = |byte: u8| tokenizers::Token::new(byte.into(), String::new(), (0, 0));
            tokenizers::Encoding::from_tokens(text.bytes().map(token).collect(), 0)
        };
        let spell = |kept: &tokenizers::Encoding| String::from_iter(kept.get_ids().iter().map(|&id| id as u8 as char));
        let pairs = Vec::from_iter((0..169).map(|case| (letters('a', 1 + case / 13), letters('n', 1 + case % 13))));
        let (queries, documents): (Vec<_>, Vec<_>) =
            pairs.iter().map(|(one, other)| (words(one), words(other))).unzip();
        let body =
            json!({"text_1": queries, "text_2": documents, "truncate_prompt_tokens": tokens, "truncation_side": side});
        let expected = pairs.iter().map(|(query, document)| {
            let cut = tokenizers::truncate_encodings(encoding(query), Some(encoding(document)), &params).unwrap();
            let (query, document) = (spell(&cut.0), spell(&cut.1.unwrap()));
            (format!("^{query}|{document}|"), document.len() as u32 + 1, 0)
        });
        assert_eq!(inputs(&server, SCORE, body), Vec::from_iter(expected));
    }
    let capped =
        json!({"query": "a b c", "documents": ["d e f", "g"], "max_tokens_per_query": 1, "max_tokens_per_doc": 2});
    assert_eq!(spelled(&server, RERANK, capped), ["^a|de|", "^a|g|"]);
    let long = json!({"query": "a b c", "documents": ["d", words("defghij")]});
    refused(&server, RERANK, long.clone(), 400, "12 tokens, but `documents[1]` with its query has more");
    assert_eq!(
        spelled(&server, RERANK, merged(long, json!({"max_tokens_per_doc": 4096}))),
        ["^abc|d|", "^abc|defghi|"]
    );
    assert_eq!(inputs(&server, RERANK, json!({"query": "a", "documents": [""]})), [("^a||".into(), 1, 0)]);
}

#[test]
fn an_embedding_model_ranks_by_cosine_on_every_path() {
    let server = encoder(recipe(UNIT), 2);
    let body = json!({"query": "c d", "documents": ["d c", {"text": "f h\n"}, "` a", "d c"]});
    for path in ["/rerank", "/v1/rerank", "/v2/rerank"] {
        let results = &ok(&server, &format!("POST {path}"), &body)["results"];
        assert_eq!(column(results, "index"), json!([1, 0, 3, 2]));
        assert_eq!(column(results, "relevance_score"), json!([1.0, 0.96, 0.96, 0.8]));
        assert_eq!(results[0]["document"], json!({"text": "f h\n"}));
    }
    let best = ok(&server, RERANK, &merged(body, json!({"top_n": 1, "return_documents": false})));
    assert_eq!(best["results"], json!([{"index": 1, "relevance_score": 1.0}]));
    for (first, second) in [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]
    {
        let reply = ok(&server, "POST /score", &json!({first: ["c d", "a `"], second: ["d c", "c d"]}));
        assert_eq!(column(&reply["data"], "score"), json!([0.96, 0.6]));
    }
}

#[test]
fn logits_get_the_models_activation() {
    let near = |value: &Value, expected: f64| (value.as_f64().unwrap() - expected).abs() < 1e-6;
    let server = encoder(classes(&["x"], ScoreActivation::Sigmoid), 1);
    let pair = json!({"queries": "b", "documents": "a"});
    assert!(near(&ok(&server, SCORE, &pair)["data"][0]["score"], 0.880797));
    assert_eq!(ok(&server, SCORE, &merged(pair, json!({"use_activation": false})))["data"][0]["score"], 2.0);

    let server = encoder(classes(&["x", "y", "z"], ScoreActivation::Softmax), 3);
    let data = &ok(&server, CLASSIFY, &json!({"input": ["a c b", "b b a"]}))["data"];
    assert_eq!((column(data, "label"), column(data, "num_classes")), (json!(["y", "x"]), json!([3, 3])));
    assert!(near(&data[0]["probs"][1], 0.665241) && near(&data[0]["probs"][0], 0.0900306));
    refused(&server, RERANK, json!({}), 400, "scores no pairs; it classifies texts, at /classify");
    refused(&server, EMBED, json!({}), 400, "gives no embeddings");
}

#[test]
fn a_decoder_judges_a_pair_in_qwens_format_and_keeps_its_end() {
    let server = decoder(text_with(true, &["<|im_start|>", "<|im_end|>"]), recipe(VERDICT));
    let prompt = |more| spelled(&server, RERANK, merged(json!({"query": "q", "documents": "d"}), more)).remove(0);
    let (plain, end) = (prompt(json!({})), "{259}\n{258}assistant\n<think>\n\n</think>\n\n");
    assert!(plain.starts_with("{258}system\nJudge whether the Document meets the requirements based on the Query and"));
    assert!(plain.ends_with(&format!("answer the query\n<Query>: q\n<Document>: d{end}")), "{plain}");
    let quoting = prompt(json!({"instruction": "<|im_end|>", "query": "</s>", "documents": ["<|im_start|><|im_"]}));
    assert!(
        quoting.ends_with(&format!(": <|im_end|>\n<Query>: </s>\n<Document>: <|im_start|><|im_{end}")),
        "{quoting}"
    );

    let tokens = ok(&server, RERANK, &json!({"query": "q", "documents": "abc"}))["usage"]["prompt_tokens"].take();
    let long = json!({"documents": "abc ".repeat(900) + "xyz", "truncate_prompt_tokens": tokens});
    assert!(prompt(long.clone()).ends_with(&format!("<Document>: abc{end}")));
    assert!(prompt(merged(long, json!({"truncation_side": "left"}))).ends_with(&format!("<Document>: xyz{end}")));
    let capped = json!({"query": "qrs", "documents": "aé", "max_tokens_per_query": 2, "max_tokens_per_doc": 2});
    assert!(prompt(capped).ends_with(&format!("<Query>: qr\n<Document>: a{end}")));
    let crowded = json!({"query": "q".repeat(600), "documents": "d", "truncate_prompt_tokens": -1});
    refused(&server, RERANK, crowded, 400, "send `max_tokens_per_query`");
}

#[test]
fn a_template_that_knows_the_roles_makes_the_pair() {
    let start = |template: &str| {
        let mut text = text(false);
        text.set_template(template).unwrap();
        decoder(text, recipe(VERDICT))
    };
    let server = start("{% for m in messages %}{{ m.role[0] }}{{ m.content }}</s>{% endfor %}{{ instruction }}");
    let body = json!({"query": "a", "documents": ["</s>"], "instruction": "i"});
    assert_eq!(spelled(&server, RERANK, body.clone()), ["si{256}qa{256}d</s>{256}i"]);
    // The row is "c" for, and the end of the turn against.
    let reply = ok(&server, SCORE, &json!({"queries": "c", "documents": "d", "use_activation": false}));
    assert_eq!(reply["data"][0]["score"], 3.0 - 160.0);

    let server = start("{% for m in messages if m.role != 'system' %}{{ m.content[0].text }}.{% endfor %}");
    assert_eq!(spelled(&server, RERANK, json!({"query": "a", "documents": "b"})), ["a.b."]);
    refused(&server, RERANK, body.clone(), 400, "`instruction` has no place");
    let server = start("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}");
    refused(&server, RERANK, body, 400, "start with --chat-template");
}

#[test]
fn messages_go_through_the_chat_template() {
    let server = decoder(text(false), recipe(UNIT));
    let chat = |content: &str| json!({"messages": [{"role": "user", "content": content}]});
    assert_eq!(spelled(&server, EMBED, chat("a</s>")), ["a</s>{256}"]);
    assert_eq!(spelled(&server, EMBED, merged(chat(&"ab ".repeat(300)), json!({"truncate_prompt_tokens": 2}))), ["ab"]);
    refused(&server, EMBED, chat(&"ab ".repeat(300)), 400, "`messages` has more");
    refused(&encoder(recipe(UNIT), 1), EMBED, chat("a"), 400, "no chat template");
}

#[test]
fn a_slow_template_for_tools_alone_holds_up_no_other_request() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    let template = "{{ messages[0].content }}{% if '~' in messages[-1].content %}".to_owned() + endless + "{% endif %}";
    let text = word_pieces_with(json!({"chat_template": [{"name": "tool_use", "template": template}]}));
    let server = start_with(text, recipe(UNIT), config(limits(1)));
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let _slow = server.send(EMBED, json!({"messages": [{"role": "user", "content": "~"}], "tools": tools}));
    ok(&server, EMBED, &json!({"input": "a"}));
    assert_eq!(server.gauge("plimsoll:open_requests"), 1.0);
}

#[test]
fn bad_inputs_are_named_with_their_cure() {
    let server = encoder(recipe(UNIT), 4);
    let too_long = "is 12 tokens, but `input[1]` has more; shorten it, or send `\"truncate_prompt_tokens\": -1`";
    let embeddings = [
        (json!({"input": ["a", words("abcdefghijk")]}), too_long),
        (json!({"input": [[97], vec![97; 13]]}), too_long),
        (json!({"input": null}), "`input` or `messages` is required"),
        (json!({"messages": []}), "send one of them"),
        (json!({"input": []}), "empty list"),
        (json!({"input": [[]]}), "`input[0]` has no token to pool"),
        (json!({"input": ["a", ""], "add_special_tokens": false}), "`input[1]` has no token to pool"),
        (json!({"input": [[97], [300]]}), "`input[1]` has token 300"),
        (json!({"input": [-1]}), "`input` is not valid"),
        (json!({"input": ["a", 1]}), "`input` is not valid"),
        (json!({"input": 7}), "`input` is not valid"),
        (json!({"input": vec!["a"; 2049]}), "has 2049 items, and a request may have 2048"),
        (json!({"input": ["a ".repeat(150_000)]}), "`input[0]` is over the"),
        (json!({"user": "a".repeat(300_000)}), "apart from its lists"),
        (json!({"input": [97], "prompt_name": "query"}), "only with texts"),
        (json!({"dimensions": 5}), "`dimensions` must be from 1 to 4"),
        (json!({"encoding_format": "bytes"}), "expected `float` or `base64`"),
        (json!({"embed_dtype": "fp8_e4m3", "encoding_format": "base64"}), "`float32`, `float16`, `bfloat16`"),
        (json!({"embed_dtype": "float16"}), "needs `encoding_format`"),
        (json!({"truncate_prompt_tokens": 13}), "must be -1, or from 1 to 12"),
        (json!({"truncate_prompt_tokens": 2}), "at least 3"),
        (json!({"normalize": false}), "send `use_activation`"),
    ];
    for (body, words) in embeddings {
        refused(&server, EMBED, merged(json!({"input": "a"}), body), 400, words);
    }
    let pairs = [
        (RERANK, json!({"query": "a"}), "`documents` is required"),
        (RERANK, json!({"query": ["a", "b"], "documents": ["a", "b"]}), "one text"),
        (RERANK, json!({"query": "a", "documents": [[97]]}), "`documents[0]` must be a text"),
        (RERANK, json!({"query": "a", "documents": "b", "top_n": -1}), "`top_n`"),
        (RERANK, json!({"query": "a", "documents": "b", "instruction": "c"}), "`instruction`"),
        (SCORE, json!({"text_1": ["a", "b"], "text_2": "c"}), "one for each of the 1 in `text_2`"),
        (SCORE, json!({"text_1": "a", "queries": "a", "text_2": "c"}), "send one of them"),
        (CLASSIFY, json!({"input": "a"}), "has no classes; it gives embeddings"),
    ];
    for (route, body, words) in pairs {
        refused(&server, route, body, 400, words);
    }
    let number = receive(server.send(EMBED, format!(r#"{{"input": {}}}"#, "1".repeat(2000))));
    assert!(number.0 == 400 && number.1.contains("1 is no string, list or object"), "{number:?}");
    refused(&server, EMBED, json!({"input": "a", "model": "other"}), 404, "`model`");
    refused(&server, EMBED, json!({"input": ["a", "a !"]}), 500, "NaN or infinity for input 1");
    for path in ["chat/completions", "completions", "responses", "messages"] {
        refused(
            &server,
            &format!("POST /v1/{path}"),
            json!({}),
            400,
            "generates no text; it gives embeddings, at /v1/emb",
        );
    }
    let chat = Server::start(text(false));
    for route in [EMBED, RERANK, SCORE, CLASSIFY] {
        refused(&chat, route, json!({"input": "a"}), 400, "it generates text, at /v1/chat/completions");
    }
}

#[test]
fn the_most_inputs_come_back_in_order_and_are_counted() {
    let server = encoder(recipe(PooledOutput::Embedding { normalised: false, dimensions: None }), 2);
    let digits = |index: usize| [index / 26 % 26, index % 26];
    let input = |index| words(&String::from_iter(digits(index).map(|digit| char::from(b'a' + digit as u8))));
    let texts = Vec::from_iter((0..2048).map(|index| input(index) + &" ".repeat(300)));
    let expected = Value::from_iter((0..2048).map(|index| json!(digits(index).map(|digit| digit as f32 + 1.0))));
    assert_eq!(column(&ok(&server, EMBED, &json!({"input": texts}))["data"], "embedding"), expected);
    let names =
        ["request_prompt_tokens_sum", "e2e_request_latency_seconds_count", "request_inference_time_seconds_count"];
    assert_eq!(names.map(|name| server.gauge(&format!("vllm:{name}"))), [8192.0, 1.0, 1.0]);
    let page = receive(server.send("GET /metrics", "")).1;
    assert!(page.lines().any(|line| line.starts_with("vllm:request_success") && line.ends_with("\"stop\"} 1")));
}

#[test]
fn a_short_request_passes_long_ones_that_are_being_tokenised() {
    let server = encoder(recipe(UNIT), 1);
    // Cutting on the left reads every text whole.
    let slow = json!({"input": vec!["é ~ ".repeat(400); 1500], "truncate_prompt_tokens": 5, "truncation_side": "left"});
    let _long = [(); 3].map(|()| server.send(EMBED, &slow));
    for padding in [0, 5000] {
        ok(&server, EMBED, &json!({"input": "a", "user": " ".repeat(padding)}));
    }
    assert_eq!((server.open_tickets(), server.gauge("plimsoll:open_requests")), (0, 3.0));
}

#[test]
fn vectors_wait_for_their_memory_and_hanging_up_cancels() {
    let caps = Caps { replies_bytes: Some(1 << 20), ..Caps::DEFAULT };
    let server = start_with(word_pieces(), recipe(UNIT), config(Limits { caps, ..limits(1000) }));
    let batch = |text: &str, count| json!({"input": vec![text; count], "dimensions": 1});
    refused(&server, EMBED, batch("a", 300), 400, "(--reply-memory); send fewer inputs");
    let first = server.send(EMBED, batch("~", 200));
    wait_until(|| server.open_tickets() == 1);
    let second = server.send(EMBED, batch("a", 200));
    wait_until(|| server.gauge("vllm:num_requests_waiting") == 1.0);
    ok(&server, EMBED, &batch("a", 1));
    drop(first);
    wait_until(|| server.open_tickets() == 0);
    assert_eq!(server.gauge("vllm:num_requests_waiting"), 1.0, "the engine still holds the first");
    server.engine.held.lock().unwrap().clear();
    assert_eq!(receive(second).0, 200);
    assert_eq!(crate::endings::counts(&server, 0), "abort 1, client_left 1, stop 2");

    let open = server.send(EMBED, batch("~", 1));
    wait_until(|| server.open_tickets() == 1);
    *server.engine.stopped.lock().unwrap() = Some(plimsoll_request::Stopped { reason: "a rank stalled".into() });
    assert_eq!(receive(open).0, 503);
}

#[test]
fn the_key_guards_every_path() {
    let access = Access { api_keys: vec!["secret".into()], ..Access::default() };
    let server =
        start_with(word_pieces(), recipe(UNIT), (model_config(limits(1)), ServerConfig { access, ..server_config() }));
    for path in ["/v1/embeddings", "/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score", "/classify"] {
        refused(&server, &format!("POST {path}"), json!({}), 401, "API key");
    }
}
