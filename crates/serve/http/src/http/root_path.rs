//! `--root-path`: every route also answers under a prefix, whether or not the proxy in front takes it off.

use http_body_util::{Either, Full};
use hyper::header::{HeaderValue, LOCATION};
use hyper::{Request, StatusCode, Uri};

use super::page::PageFile;
use super::routes::{self, Response};

/// Takes `prefix` off the request's path. A route keeps its own path, even if that starts with the prefix.
pub fn strip<B>(request: &mut Request<B>, prefix: &str) {
    let uri = request.uri();
    let rest = uri.path_and_query().and_then(|whole| whole.as_str().strip_prefix(prefix));
    let is_own = routes::exists(uri.path()) || PageFile::at(uri.path(), request.headers()).is_some();
    let rest = rest.filter(|rest| !prefix.is_empty() && rest.starts_with('/') && !is_own);
    if let Some(rest) = rest.and_then(|rest| Uri::builder().path_and_query(rest).build().ok()) {
        *request.uri_mut() = rest;
    }
}

/// For the bare prefix. A page's relative URLs stay under the prefix only if its own ends with a slash.
pub fn redirect(uri: &Uri, prefix: &str) -> Option<Response> {
    if prefix.is_empty() || uri.path() != prefix || routes::exists(prefix) {
        return None;
    }
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let mut response = Response::new(Either::Left(Full::default()));
    *response.status_mut() = StatusCode::TEMPORARY_REDIRECT;
    response.headers_mut().insert(LOCATION, HeaderValue::try_from(format!("{prefix}/{query}")).ok()?);
    Some(response)
}
