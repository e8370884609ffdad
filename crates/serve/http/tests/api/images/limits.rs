use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::*;
use crate::fixture::{receive, wait_until};

/// A small picture in a file of this size. A body may have 1 MiB, and the files of all requests 1.75 MiB.
fn padded(bytes: usize) -> Value {
    let mut file = file("plain.png");
    file.resize(bytes, 0);
    part(&data_url(&file))
}

/// A PNG's header, with its checksum, that declares 50,000 by 50,000 pixels.
fn enormous() -> Vec<u8> {
    let mut png = file("plain.png");
    png[16..24].copy_from_slice(&50_000_u32.to_be_bytes().repeat(2));
    png[29..33].copy_from_slice(&0xc4cd_aa9d_u32.to_be_bytes());
    png.resize(100_000, 0);
    png
}

#[test]
fn bad_parts_get_a_400_that_names_them_even_in_a_stream() {
    let (server, png, jpeg) = (server(), file("plain.png"), file("plain.jpg"));
    let mut corrupt = png.clone();
    corrupt[60] ^= 1;
    let audio = json!({"type": "input_audio", "input_audio": {"data": "A".repeat(500_000), "format": "wav"}});
    let cases = [
        (part(&data_url(&jpeg[..jpeg.len() - 40])), "is cut short or damaged"),
        (part(&data_url(&corrupt)), "is cut short or damaged"),
        (part(&data_url(&enormous())), "is 50000 by 50000 pixels, and the limit is 268435456 pixels"),
        (part(&data_url(b"only some text")), "is in no known format; send PNG, JPEG, WebP or GIF"),
        (part("data:image/png;base64,b'AAAA'"), "is not valid base64"),
        (part("data:image/svg+xml,<svg/>"), "has a URL without `;base64,`"),
        (part(""), "has no image in it"),
        (part("photos/cat.png"), "has no URL that can be read"),
        (audio, "is a part of type \"input_audio\"; send only text and images"),
        (json!({"type": "video_url", "video_url": {"url": "data:,"}}), "is a part of type \"video_url\""),
    ];
    for (bad, expected) in cases {
        let body = crate::tools::merged(asking([part(&data_url(&png)), bad]), json!({"stream": true}));
        let refusal = refusal(&server, &body);
        assert!(refusal.starts_with(&format!("400 `messages[0].content[1]` {expected}")), "{refusal}");
    }
    let expected =
        "400 `messages[0].content[3]` is one image more than the 3 allowed (--limit-mm-per-prompt); send fewer";
    assert_eq!(refusal(&server, &asking(vec![part(&data_url(&png)); 4])), expected);
    assert!(
        refusal(&server, &asking([json!({"type": "input_image", "file_id": "f"})])).contains("without a URL or data")
    );
    assert!(server.engine.last.lock().unwrap().is_none());
    assert_eq!(server.gauge("plimsoll:helper_exits"), 0.0);
}

#[test]
fn only_images_may_make_a_body_large() {
    let (server, text) = (server(), "a".repeat(400_000));
    assert_eq!(served(&server, CHAT, &asking([padded(700_000)])).images.len(), 1);
    assert!(refusal(&server, &asking([padded(800_000)])).starts_with("413 the request is over the 1048576 bytes"));
    let as_text = json!({"type": "text", "text": format!("data:image/png;base64,{text}")});
    assert!(refusal(&server, &asking([padded(1000), as_text])).contains("(--max-body-bytes)"));
    for target in [crate::COMPLETE, "POST /detokenize", "POST /v1/load_lora_adapter"] {
        assert_eq!(server.json(target, json!({"prompt": text})).0, 413, "{target}");
    }

    let (mut stream, body) = (TcpStream::connect(server.address).unwrap(), asking([padded(700_000)]).to_string());
    write!(stream, "{CHAT} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n").unwrap();
    write!(stream, "{:x}\r\n{body}\r\n0\r\n\r\n", body.len()).unwrap();
    assert_eq!(receive(stream).0, 200);
}

#[test]
fn photos_wait_for_room_and_others_pass_them() {
    let (server, photo) = (server(), asking([padded(700_000)]));
    // As an engine holds its requests.
    let held = [(); 2].map(|()| served(&server, CHAT, &photo));
    let waiting = server.send(CHAT, &photo);
    wait_until(|| server.gauge("vllm:num_requests_waiting{") == 1.0);
    served(&server, CHAT, &asking([padded(1000)]));
    assert_eq!(server.json("POST /detokenize", json!({"tokens": [97], "unused": "a".repeat(100_000)})).0, 200);
    assert_eq!(server.gauge("vllm:num_requests_waiting{"), 1.0);
    drop(held);
    assert_eq!(receive(waiting).0, 200);
}

#[test]
fn photos_that_are_no_larger_than_text_may_be_leave_its_room_free() {
    let server = start(MediaAccess::default(), Caps { body_bytes: Some(1 << 20), ..Caps::DEFAULT });
    let photo = asking([padded(700_000)]);
    let held = [(); 2].map(|()| served(&server, CHAT, &photo));
    std::thread::scope(|scope| {
        let waiting = [(); 5].map(|()| scope.spawn(|| server.json("POST /tokenize", &photo).0));
        wait_until(|| server.gauge("vllm:num_requests_waiting{") == 5.0);
        let mut text = server.send("POST /detokenize", json!({"tokens": [97], "unused": "a".repeat(40_000)}));
        text.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        let answered = text.read(&mut [0]);
        drop(held);
        assert!(answered.is_ok(), "the text waited for the photos");
        assert_eq!(waiting.map(|client| client.join().unwrap()), [200; 5]);
    });
}

#[test]
fn a_part_that_is_spelled_with_escapes_cannot_use_an_image_again() {
    let server = server();
    let body = asking([part(&data_url(&file("plain.png"))), json!({"KEY": "0"}), json!("a")]).to_string();
    let (status, reply) = server.json(CHAT, body.replace("KEY", "image\\u005furl"));
    assert!(status == 400 && reply.to_string().contains("without a URL or data"), "{reply}");
}
