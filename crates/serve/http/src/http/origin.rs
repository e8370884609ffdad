//! Which web page sent a request, if any did.
//!
//! A browser lets any page send a POST to any address, and a page whose host name is rebound to this machine can also
//! read the replies. `Host` alone cannot tell such a page from a reverse proxy or a container, so a request is judged
//! only by the headers that browsers add.

use std::net::IpAddr;

use hyper::header::{self, AsHeaderName, HeaderMap};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Uri};

const FETCH_SITE: &str = "sec-fetch-site";

/// The origin of the page that sent `request`, unless that is the server's own.
pub fn foreign_page<B>(request: &Request<B>, has_key: bool) -> Option<String> {
    let headers = request.headers();
    let host = text(headers, header::HOST);
    if let Some(origin) = headers.get(header::ORIGIN) {
        let origin = origin.to_str().unwrap_or("null");
        let is_own = match origin.split_once("://") {
            // We do not speak TLS, so the browser reached a proxy that has this name's certificate.
            Some(("https", page)) => page == host || text(headers, FETCH_SITE) == "same-origin",
            Some(("http", page)) => page == host && !can_be_rebound(host),
            _ => false,
        };
        return (!is_own).then(|| origin.to_owned());
    }
    let referrer = text(headers, header::REFERER);
    // The GET for an image or a script has no `Origin`.
    if text(headers, "sec-fetch-mode") == "no-cors" && matches!(text(headers, FETCH_SITE), "cross-site" | "same-site") {
        let page =
            referrer.parse::<Uri>().ok().and_then(|uri| Some(format!("{}://{}", uri.scheme()?, uri.authority()?)));
        return Some(page.unwrap_or_else(|| "null".into()));
    }
    // A page's GET to its own host name has none either, and over plain HTTP no `Sec-Fetch-Site`.
    let is_browser = !referrer.is_empty() || text(headers, header::USER_AGENT).contains("Gecko");
    let reads = matches!(*request.method(), Method::GET | Method::HEAD);
    let is_plain = !headers.contains_key(FETCH_SITE) || referrer.starts_with(&format!("http://{host}/"));
    (is_browser && reads && is_plain && !has_key && can_be_rebound(host)).then(|| format!("http://{host}"))
}

/// Whether a stranger's DNS server could decide what `host` stands for.
fn can_be_rebound(host: &str) -> bool {
    host.parse::<Authority>().map_or(!host.is_empty(), |authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.parse::<IpAddr>().is_err() && name.rsplit('.').next() != Some("localhost")
    })
}

fn text(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
