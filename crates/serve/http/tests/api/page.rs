//! The page's files, and what it reads of the server. `tests/browser` runs the page itself.

use std::path::Path;

use plimsoll_http::{Access, ServerConfig};
use serde_json::json;

use crate::fixture::{LIMITS, Server, model_config, server_config, text};
use crate::operations::transcript;

fn locked() -> Server {
    let access = Access { api_keys: vec!["secret".into()], ..Access::default() };
    Server::with(text(false), (model_config(LIMITS), ServerConfig { access, ..server_config() }))
}

fn ask(server: &Server, target: &str, header: &str) -> String {
    transcript(server, &format!("{target} HTTP/1.0\r\nHost: gpu-box\r\nUser-Agent: Gecko\r\n{header}\r\n\r\n"))
}

#[test]
fn every_file_of_the_page_is_served_without_a_key_and_nothing_else_is() {
    let (server, folder) = (locked(), Path::new(env!("CARGO_MANIFEST_DIR")).join("page"));
    let entries = [folder.clone(), folder.join("vendor")].into_iter().flat_map(|it| it.read_dir().unwrap());
    let files = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file() && path.extension().is_some());
    for file in files {
        let name = file.strip_prefix(&folder).unwrap().to_str().unwrap();
        let path = if name == "index.html" { "/".into() } else { format!("/page/{name}") };
        let reply = ask(&server, &format!("GET {path}"), "Accept: text/html,*/*;q=0.8");
        assert!(reply.ends_with(&std::fs::read_to_string(&file).unwrap()), "{path} is not embedded");
        let guards = ["options: nosniff", "policy: default-src 'none'", "frame-ancestors 'none'"];
        assert!(guards.iter().all(|guard| reply.contains(guard)), "{path}");
    }
    for target in ["GET /page/", "GET /page/../memory", "GET /page/main.js/x", "POST /", "GET /version"] {
        assert!(ask(&server, target, "A: b").starts_with("HTTP/1.0 401"), "{target}");
    }
}

#[test]
fn a_file_is_sent_again_only_if_the_browser_has_another() {
    let server = locked();
    let head = ask(&server, "HEAD /page/main.js", "A: b");
    let tag = head.lines().find_map(|line| line.strip_prefix("etag: ")).unwrap();
    let known = format!("If-None-Match: W/{tag}");
    assert!(ask(&server, "GET /page/main.js", &known).starts_with("HTTP/1.0 304"));
    assert!(ask(&server, "GET /page/chat.js", &known).starts_with("HTTP/1.0 200"));
}

#[test]
fn a_program_gets_links_that_work() {
    let server = Server::start(text(false));
    let (status, signpost) = server.json("GET /", "");
    assert_eq!((status, &signpost["server"]), (200, &json!("plimsoll")));
    for link in signpost["links"].as_object().unwrap().values() {
        assert_eq!(server.json(&format!("GET /{}", link.as_str().unwrap()), "").0, 200, "{link}");
    }
}

#[test]
fn a_models_card_has_its_routes_and_its_sampling_defaults() {
    let card = |text| Server::start(text).json("GET /v1/models/m", "").1;
    let chat = card(text(false));
    assert_eq!(chat["routes"][0], "/v1/chat/completions");
    assert_eq!(chat["default_sampling"], json!({"temperature": 0.5}));
    let mut without_template = text(true);
    without_template.clear_defaults();
    let base = card(without_template);
    assert_eq!((&base["routes"], &base["default_sampling"]), (&json!(["/v1/completions"]), &json!({})));
}
