//! What every request passes before its route: keys, origins, and the prefix of its path.

use std::sync::Arc;

use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Request, StatusCode};
use subtle::{ConditionallySelectable, ConstantTimeEq};

use super::access_line::REQUEST_ID;
use super::intake::Intake;
use super::origin::foreign_page;
use super::page::PageFile;
use super::root_path;
use super::routes::{self, Audience, RefusalShape, Response, early_refusal, with};
use crate::state::State;
use crate::{Access, ApiError};

const PROBES: [&str; 2] = ["/health", "/ping"];

pub async fn respond(
    state: &Arc<State>,
    is_for_metrics: bool,
    mut request: Request<Incoming>,
    intake: Intake,
) -> Response {
    let (line, prefix) = (intake.line.clone(), &state.config.root_path);
    let redirect = root_path::redirect(request.uri(), prefix).filter(|_| !is_for_metrics);
    root_path::strip(&mut request, prefix);
    let shape = RefusalShape::at(request.uri().path());
    let mut response = match redirect {
        Some(redirect) => redirect,
        None if is_for_metrics => respond_for_metrics(state, request, intake).await,
        None => respond_for_api(state, request, intake).await,
    };
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        line.note_error(&error);
        shape.apply(&error, &mut response);
    }
    line.note_status(response.status());
    let id = line.id().and_then(|id| HeaderValue::try_from(id).ok());
    response.headers_mut().extend(id.map(|id| (HeaderName::from_static(REQUEST_ID), id)));
    response
}

async fn respond_for_api(state: &Arc<State>, request: Request<Incoming>, intake: Intake) -> Response {
    let access = &state.config.access;
    let tenant = place_among(&access.api_keys, request.headers());
    let audience = access.operator_key.as_ref().map_or(Audience::Clients, |_| routes::audience(request.uri().path()));
    let is_operator =
        audience != Audience::Clients && place_among(access.operator_key.as_slice(), request.headers()).is_some();
    let page = foreign_page(&request, tenant.is_some() || is_operator);
    let origin = page.as_deref().and_then(|page| access.allowed_origin(page));
    let is_guarded = !PROBES.contains(&request.uri().path().trim_end_matches('/'));
    let file = PageFile::at(request.uri().path(), request.headers());
    let file = file.filter(|_| matches!(*request.method(), Method::GET | Method::HEAD));
    if file.is_some() && request.uri().path() != "/" {
        intake.line.note_routine();
    }
    let mut response = match page.filter(|_| origin.is_none()) {
        _ if origin.is_some() && request.method() == Method::OPTIONS => preflight(request.headers()),
        _ if let Some(file) = file => file.respond(request.headers()),
        _ if audience == Audience::Operator && !is_operator => {
            early_refusal(&ApiError::new(StatusCode::FORBIDDEN, "this route needs the key of --operator-key"))
        }
        _ if is_guarded && tenant.is_none() && !is_operator && !access.api_keys.is_empty() => unauthorised(),
        Some(page) if is_guarded => forbidden(&page, "add that origin to --allowed-origins"),
        _ => routes::respond(state, request, intake, tenant.unwrap_or(0)).await,
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("x-request-id, retry-after"));
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}

/// This port asks for no key, so no other site's page may use it, whatever the other port allows.
async fn respond_for_metrics(state: &Arc<State>, request: Request<Incoming>, intake: Intake) -> Response {
    let path = request.uri().path().trim_end_matches('/');
    if let Some(page) = foreign_page(&request, false) {
        forbidden(&page, "the port for metrics is for programs")
    } else if PROBES.contains(&path) && state.is_draining() {
        early_refusal(&ApiError::shutting_down())
    } else if path == "/metrics" || PROBES.contains(&path) {
        routes::respond(state, request, intake, 0).await
    } else {
        let message = "this port has only /metrics, /health and /ping; the API is on --port";
        early_refusal(&ApiError::new(StatusCode::NOT_FOUND, message))
    }
}

impl Access {
    /// The value of `Access-Control-Allow-Origin` for a page that may call the server.
    fn allowed_origin(&self, page: &str) -> Option<HeaderValue> {
        let allowed = self.allowed_origins.iter().find(|&allowed| allowed == "*" || allowed == page)?;
        HeaderValue::from_str(allowed).ok()
    }
}

/// The place of the request's key among these, from 1. The time taken shows at most whether a guess has a key's length.
fn place_among(keys: &[String], headers: &HeaderMap) -> Option<u64> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
    });
    let offered = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
    let mut tenant = 0;
    for offered in offered.filter(|offered| !offered.is_empty()) {
        for (place, key) in (1..).zip(keys) {
            tenant.conditional_assign(&place, key.as_bytes().ct_eq(offered));
        }
    }
    (tenant != 0).then_some(tenant)
}

/// A browser sends no key with this question.
fn preflight(asked: &HeaderMap) -> Response {
    let mut response = Response::new(Either::Left(Full::default()));
    *response.status_mut() = StatusCode::NO_CONTENT;
    let names = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    response.headers_mut().extend(names.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
    with(with(response, header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"), header::ACCESS_CONTROL_MAX_AGE, "600")
}

fn forbidden(page: &str, cure: &str) -> Response {
    let message = format!("web pages from {page:?} may not call this server; {cure}");
    early_refusal(&ApiError::new(StatusCode::FORBIDDEN, message).with_code("origin_not_allowed"))
}

fn unauthorised() -> Response {
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    let error = ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key");
    with(early_refusal(&error), header::WWW_AUTHENTICATE, "Bearer")
}
