//! The page at `/`. Its files are in the binary and hold no secret, so anyone may load them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use http_body_util::{Either, Full};
use hyper::StatusCode;
use hyper::header::{self, HeaderMap, HeaderValue};

use super::routes::{Response, with};

/// No inline code, nothing from elsewhere, no frame around it, and no string that becomes markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

macro_rules! embed {
    ($media_type:literal: $($name:literal),+) => {
        &[$((
            concat!("/page/", $name),
            PageFile { media_type: $media_type, text: include_str!(concat!("../../page/", $name)) },
        )),+]
    };
}

const FILES: [&[(&str, PageFile)]; 4] = [
    embed!("text/css; charset=utf-8": "base.css", "chat.css", "ledger.css"),
    embed!("text/javascript; charset=utf-8": "api.js", "attachments.js", "chat.js", "chats.js", "dom.js", "format.js",
        "images.js", "ledger.js", "load.js", "main.js", "markdown.js", "models.js", "problems.js", "settings.js",
        "storage.js", "turn.js", "vendor/markdown-it.js"),
    embed!("text/plain; charset=utf-8": "vendor/LICENSES.txt"),
    embed!("image/svg+xml": "icon.svg"),
];
const INDEX: PageFile =
    PageFile { media_type: "text/html; charset=utf-8", text: include_str!("../../page/index.html") };
/// The links are relative, as the page's are, so that they hold behind a proxy.
const SIGNPOST: PageFile = PageFile {
    media_type: "application/json",
    text: concat!(
        r#"{"server":"plimsoll","message":"open this address in a browser to chat, or add v1 to it for an OpenAI client","#,
        r#""links":{"models":"v1/models","health":"health","memory":"memory","openapi":"openapi.json"}}"#
    ),
};

#[derive(Clone, Copy)]
pub struct PageFile {
    media_type: &'static str,
    text: &'static str,
}

impl PageFile {
    pub fn at(path: &str, headers: &HeaderMap) -> Option<Self> {
        if path == "/" {
            return Some(if mentions(headers, header::ACCEPT, "text/html") { INDEX } else { SIGNPOST });
        }
        FILES.into_iter().flatten().find(|(own, _)| *own == path).map(|&(_, file)| file)
    }

    /// The socket reads the body straight from the binary, so it takes none of the memory for replies.
    pub fn respond(self, headers: &HeaderMap) -> Response {
        let tag = format!("\"{:x}\"", BuildHasherDefault::<DefaultHasher>::new().hash_one(self.text));
        let mut response = Response::new(Either::Left(Full::from(self.text)));
        if mentions(headers, header::IF_NONE_MATCH, &tag) {
            *response.status_mut() = StatusCode::NOT_MODIFIED;
            *response.body_mut() = Either::Left(Full::default());
        }
        response.headers_mut().extend(HeaderValue::try_from(tag).map(|tag| (header::ETAG, tag)));
        let fixed = [
            (header::CONTENT_TYPE, self.media_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "same-origin"),
            // A browser asks again at each load, so it never mixes the files of two releases.
            (header::CACHE_CONTROL, "no-cache"),
            (header::VARY, "accept"),
        ];
        fixed.into_iter().fold(response, |response, (name, value)| with(response, name, value))
    }
}

fn mentions(headers: &HeaderMap, name: header::HeaderName, word: &str) -> bool {
    headers.get_all(name).iter().any(|value| value.to_str().is_ok_and(|value| value.contains(word)))
}
