use super::*;

const RESPONSES: &str = "POST /v1/responses";
const MESSAGES: &str = "POST /v1/messages";

/// An image token is `#`, and the tokens around a run are `[` and `]`.
fn spelled(request: &Request) -> String {
    request
        .prompt
        .iter()
        .map(|&token| u8::try_from(token).unwrap_or_else(|_| b"#[]"[token as usize - 258]) as char)
        .collect()
}

#[test]
fn every_api_gives_the_same_prompt_digests_and_counts() {
    let (server, files) = (server(), [file("plain.png"), file("turned-6.jpg")]);
    let [wide, tall] = files.each_ref().map(|file| data_url(file));
    let text = |text| json!({"type": "text", "text": text});
    let chat = asking([text("a"), text("b"), part(&wide), json!({"image_url": tall}), text("c")]);
    let responses = json!({"max_output_tokens": 1, "input": [{"role": "user", "content": [text("a\nb"),
        {"type": "input_image", "image_url": wide, "detail": "auto"},
        {"type": "input_image", "image_url": tall}, text("c")]}]});
    let messages = asking([
        text("a\nb"),
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/gif",
            "data": STANDARD.encode(&files[0])}}),
        json!({"type": "image", "source": {"type": "url", "url": tall}}),
        text("c"),
    ]);
    let first = served(&server, CHAT, &chat);
    assert_eq!(spelled(&first), "user:a\nb(######)(######)c;");
    let crops =
        Vec::from_iter(first.images.iter().flat_map(|image| &image.crops).map(|it| [it.start, it.rows, it.columns]));
    assert_eq!(crops, [[9, 2, 3], [17, 3, 2]]);
    assert_ne!(first.images[0].digest, first.images[1].digest);
    for (target, body) in [(RESPONSES, &responses), (MESSAGES, &messages)] {
        let request = served(&server, target, body);
        assert_eq!(request.prompt, first.prompt);
        assert!(request.images.iter().map(|it| it.digest).eq(first.images.iter().map(|it| it.digest)));
    }
    assert_eq!(server.json("POST /tokenize", &chat).1["tokens"], json!(first.prompt));
    assert_eq!(server.json("POST /v1/messages/count_tokens", &messages).1["input_tokens"], first.prompt.len());

    // The picture's top left corner is blue, and it is turned to the right.
    let [wide, tall] = [0, 1].map(|index| pixels(&first.images[index]).remove(0));
    assert_eq!([wide.len(), wide.capacity(), tall.len()], [24 * 16 * 3; 3]);
    assert!([&wide[..3], &tall[15 * 3..][..3]].iter().all(|pixel| pixel[0] < 60 && pixel[1] < 60 && pixel[2] > 200));
}

#[test]
fn a_tool_s_result_may_have_images() {
    let (server, url) = (server(), data_url(&file("plain.png")));
    let bodies = [
        (CHAT, json!({"messages": [{"role": "tool", "tool_call_id": "1", "content": ["a", part(&url)]}]})),
        (
            RESPONSES,
            json!({"input": [{"type": "function_call_output", "call_id": "1",
            "output": ["a", {"type": "input_image", "image_url": url}]}]}),
        ),
        (
            MESSAGES,
            asking([json!({"type": "tool_result", "tool_use_id": "1",
            "content": ["a", {"type": "image", "source": {"type": "url", "url": url}}]})]),
        ),
    ];
    for (target, body) in bodies {
        assert_eq!(spelled(&served(&server, target, &body)), "user:<tool_response>\na(######)\n</tool_response>;");
    }
}

#[test]
fn a_typed_placeholder_is_text_and_any_role_may_have_an_image() {
    let (server, url) = (server(), data_url(&file("plain.png")));
    let body = json!({"messages": [{"role": "system", "content": ["<image>", part(&url)]},
        {"role": "user", "content": [url, "<image>", part(&url)]}, {"role": "assistant", "content": "<image><boi>"}],
        "max_tokens": 1});
    let short = body.to_string().replacen(&format!("[{:?},", url), "[\"data:,\",", 1);
    let request = served(&server, CHAT, &serde_json::from_str(&short).unwrap());
    assert_eq!(spelled(&request), "system:<image>[######];user:data:,\n<image>(######);assistant:<image>[;");
}

#[test]
fn tiles_and_markers_follow_the_processor_with_any_template() {
    let idefics3 = json!({"model_type": "idefics3", "image_token_id": 258, "image_processor": {"size": {"longest_edge": 16}},
        "vision_config": {"patch_size": 4, "image_size": 8}});
    let gemma3 = json!({"model_type": "gemma3", "image_token_index": 258, "boi_token_index": 259, "eoi_token_index": 260,
        "mm_tokens_per_image": 4, "vision_config": {"patch_size": 4, "image_size": 8}});
    let tiles = "~<row_1_col_1>#~<row_1_col_2>#\n~<row_2_col_1>#~<row_2_col_2>#\n\n~<global-img>#~a";
    for (config, expected, crops) in [(idefics3, tiles, 5), (gemma3, "\n\n[####]\n\na", 1)] {
        let limits = Limits { images: Some(IMAGES), ..LIMITS };
        let server = start_with(&config, "{{ messages[0].content }}", MediaAccess::default(), limits);
        let request = served(&server, CHAT, &asking([part(&data_url(&file("plain.png"))), json!("a")]));
        assert_eq!(spelled(&request).replace("<fake_token_around_image>", "~"), expected);
        assert_eq!(Vec::from_iter(pixels(&request.images[0]).iter().map(Vec::capacity)), vec![8 * 8 * 3; crops]);
    }
}

#[test]
fn options_change_the_size_and_the_digest_within_the_cap() {
    let (server, body) = (server(), asking([part(&data_url(&file("plain.png")))]));
    let with = |options| crate::tools::merged(body.clone(), json!({"mm_processor_kwargs": options}));
    let images = [json!({}), json!({"max_pixels": 128}), json!({"min_pixels": 1e6})]
        .map(|options| served(&server, CHAT, &with(options)).images.remove(0));
    assert_eq!(images.each_ref().map(Image::tokens), [6, 1, 12]);
    assert_ne!(images[0].digest, images[1].digest);
    assert!(refusal(&server, &with(json!({"patch_size": 2}))).starts_with("400 `mm_processor_kwargs` is not valid"));

    let config = json!({"model_type": "gemma4", "image_token_id": 258, "boi_token_id": 259, "eoi_token_id": 260,
        "vision_config": {}});
    let limits = Limits { images: Some(ImageLimits { tokens: 280, pixel_bytes: 2 << 20, ..IMAGES }), ..LIMITS };
    let server = start_with(&config, TEMPLATE, MediaAccess::default(), limits);
    let detailed = |detail| json!({"image_url": {"url": data_url(&file("plain.png")), "detail": detail}});
    assert_eq!(
        ["low", "high"].map(|detail| served(&server, CHAT, &asking([detailed(detail)])).images[0].tokens()),
        [60, 260]
    );
    assert!(refusal(&server, &asking([detailed("some")])).contains("`detail` \"some\""));
    assert!(refusal(&server, &asking(["high"; 2].map(detailed))).contains("at least 520 for its images"));
}

#[test]
fn a_template_that_drops_an_image_or_a_model_without_a_tower_refuses_it() {
    let config = json!({"model_type": "qwen3_vl", "vision_config": {"patch_size": 4}, "image_token_id": 258,
        "vision_start_token_id": 259, "vision_end_token_id": 260});
    let template = "{% for p in messages[0].content[:2] %}{{ p.text or '<image>' }}{% endfor %}";
    let server = start_with(&config, template, MediaAccess::default(), Limits { images: Some(IMAGES), ..LIMITS });
    let body = asking(vec![part(&data_url(&file("plain.png"))); 3]);
    assert!(refusal(&server, &body).contains("has images for 3 places, but the chat template made 2"));
    let last = asking([json!("a"), part(&data_url(&file("plain.png")))]);
    assert!(refusal(&server, &last).contains("ends inside an image"));
    assert_eq!(server.json("GET /v1/models/m", "").1["max_images"], 3);
    let expected = "400 `messages` has an image, but this model takes no images; send only text";
    assert_eq!(refusal(&Server::start(text_with(false, &[])), &body), expected);
}

#[test]
fn the_processor_s_template_comes_before_the_tokenizer_s() {
    let helper = plimsoll_http::TextHelper::start(&[LIMITS]).unwrap();
    for name in ["chat_template.json", "processor_config.json"] {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        std::fs::copy(
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/towers/tokenizer.json"),
            at("tokenizer.json"),
        )
        .unwrap();
        for name in [name, "tokenizer_config.json"] {
            std::fs::write(at(name), json!({"chat_template": name}).to_string()).unwrap();
        }
        let file = |name: &str| Ok(Some(at(name)).filter(|path| path.exists()));
        let server = Server::start(plimsoll_http::Text::load(&file, &json!({"vision_config": {}}), &helper).unwrap());
        assert_eq!(server.json("GET /tokenizer_info", "").1["chat_template"], name);
    }
}
