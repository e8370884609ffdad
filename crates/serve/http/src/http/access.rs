//! What every request passes before its route: keys, origins, an id, and a line in the log.

use std::sync::Arc;
use std::time::Instant;

use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Request, StatusCode};
use subtle::{ConditionallySelectable, ConstantTimeEq};

use super::Receipt;
use super::intake::Intake;
use super::origin::foreign_page;
use super::page::PageFile;
use super::routes::{self, Response, early_refusal, with};
use crate::state::State;
use crate::{Access, ApiError};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Of an id, a method or a path, as far as it is kept for the log.
const WORD_BYTES: usize = 128;

/// A request's line in the log, written when its reply ends. It holds nothing of the body or the query.
pub struct AccessLine {
    id: String,
    method: String,
    path: String,
    /// 499, as in nginx, while there is none: the client may leave first.
    status: u16,
    arrived: Instant,
    quiet: bool,
    receipt: Receipt,
}

pub async fn respond(state: &Arc<State>, request: Request<Incoming>, intake: Intake) -> (Response, AccessLine) {
    let (access, mut entry) = (&state.config.access, AccessLine::new(&request, &intake, state.config.access.quiet));
    let tenant = access.tenant(request.headers());
    let page = foreign_page(&request, tenant.is_some());
    let origin = page.as_deref().and_then(|page| access.allowed_origin(page));
    let is_guarded = entry.path.trim_end_matches('/') != "/health";
    let file = PageFile::at(request.uri().path(), request.headers());
    let file = file.filter(|_| matches!(*request.method(), Method::GET | Method::HEAD));
    entry.quiet |= file.is_some() && entry.path != "/";
    let mut response = match (entry.path.trim_end_matches('/'), page.filter(|_| origin.is_none())) {
        _ if origin.is_some() && request.method() == Method::OPTIONS => preflight(request.headers()),
        _ if let Some(file) = file => file.respond(request.headers()),
        _ if is_guarded && tenant.is_none() && !access.api_keys.is_empty() => unauthorised(),
        (_, Some(page)) if is_guarded => forbidden(&page),
        (path, _) if path != "/metrics" && intake.is_too_late => early_refusal(&ApiError::shutting_down()),
        _ => routes::respond(state, request, intake, tenant.unwrap_or(0)).await,
    };
    routes::reshape_refusal(&entry.path, &mut response);
    entry.status = response.status().as_u16();
    state.metrics.answered(entry.status);
    let headers = response.headers_mut();
    headers.extend(HeaderValue::from_str(&entry.id).map(|id| (REQUEST_ID, id)));
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("x-request-id, retry-after"));
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    (response, entry)
}

impl Access {
    /// The place of the request's key among ours, from 1. The time taken shows at most whether a guess has a key's length.
    fn tenant(&self, headers: &HeaderMap) -> Option<u64> {
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
        });
        let offered = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        let mut tenant = 0;
        for offered in offered.filter(|offered| !offered.is_empty()) {
            for (place, key) in (1..).zip(&self.api_keys) {
                tenant.conditional_assign(&place, key.as_bytes().ct_eq(offered));
            }
        }
        (tenant != 0).then_some(tenant)
    }

    /// The value of `Access-Control-Allow-Origin` for a page that may call the server.
    fn allowed_origin(&self, page: &str) -> Option<HeaderValue> {
        let allowed = self.allowed_origins.iter().find(|&allowed| allowed == "*" || allowed == page)?;
        HeaderValue::from_str(allowed).ok()
    }
}

impl AccessLine {
    fn new(request: &Request<Incoming>, intake: &Intake, quiet: bool) -> Self {
        let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
        let given = given.filter(|id| (1..=WORD_BYTES).contains(&id.len()));
        let word = |text: &str| text[..text.floor_char_boundary(WORD_BYTES)].to_owned();
        let path = request.uri().path();
        Self {
            id: given.map_or_else(|| format!("{:032x}", fastrand::u128(..)), str::to_owned),
            method: word(request.method().as_str()),
            // The mark also keeps a long path from passing for one that needs no key.
            path: word(path) + if path.len() > WORD_BYTES { "…" } else { "" },
            status: 499,
            arrived: intake.arrived,
            quiet,
            receipt: intake.receipt.clone(),
        }
    }
}

impl Drop for AccessLine {
    fn drop(&mut self) {
        let Self { id, method, path, status, arrived, quiet, receipt } = &*self;
        // Probes, polls and scrapes would drown the rest.
        let is_routine = *status == 200 && matches!(path.as_str(), "/health" | "/memory" | "/metrics");
        if !(*quiet || is_routine || receipt.wanted_bytes().is_some()) {
            tracing::info!(id, method, path, status, ms = arrived.elapsed().as_millis(), "request");
        }
    }
}

/// A browser sends no key with this question.
fn preflight(asked: &HeaderMap) -> Response {
    let mut response = Response::new(Either::Left(Full::default()));
    *response.status_mut() = StatusCode::NO_CONTENT;
    let names = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    response.headers_mut().extend(names.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
    with(with(response, header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"), header::ACCESS_CONTROL_MAX_AGE, "600")
}

fn forbidden(page: &str) -> Response {
    let message = format!("web pages from {page:?} may not call this server; add that origin to --allowed-origins");
    early_refusal(&ApiError::new(StatusCode::FORBIDDEN, message).with_code("origin_not_allowed"))
}

fn unauthorised() -> Response {
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    let error = ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key");
    with(early_refusal(&error), header::WWW_AUTHENTICATE, "Bearer")
}
