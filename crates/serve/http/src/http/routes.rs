use std::rc::Rc;
use std::sync::Arc;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{ALLOW, CACHE_CONTROL, CONNECTION, CONTENT_TYPE, HeaderName, HeaderValue, RETRY_AFTER};
use hyper::{Method, Request, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::intake::{Caller, Intake, Upload};
use super::{AccessLine, Receipt, adapters, ollama, openapi, sleep, upload};
use crate::parse::{AdapterRoute, Api, Lookup, PoolRoute};
use crate::reply::{self, Health, ModelCard, Pieces, ServerLoad, ServerVersion};
use crate::state::State;
use crate::{ApiError, metrics, pooling};

const JSON: &str = "application/json";

pub type Response = hyper::Response<Either<Full<Bytes>, Pieces>>;

enum Resource<'a> {
    Post(Post),
    Adapter(AdapterRoute),
    Models,
    Model(&'a str),
    Health,
    Ping,
    Load,
    TokenizerInfo,
    Memory,
    Metrics,
    Version,
    OpenApi,
    Sleep,
    WakeUp,
    IsSleeping,
}

/// Whose key opens a route, where the operator has one of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Clients,
    Both,
    Operator,
}

#[derive(Deserialize)]
struct ModelQuery {
    model: Option<String>,
}

#[derive(Clone, Copy)]
enum Post {
    Generate(Api),
    Pool(PoolRoute),
    LookUp(Lookup),
}

/// Each API's clients show a refusal only in that API's shape.
#[derive(Clone, Copy)]
pub enum RefusalShape {
    OpenAi,
    Anthropic,
    Ollama,
}

pub fn exists(path: &str) -> bool {
    Resource::at(path).is_some()
}

pub fn audience(path: &str) -> Audience {
    match Resource::at(path) {
        Some(Resource::Sleep | Resource::WakeUp | Resource::Adapter(_)) => Audience::Operator,
        Some(Resource::IsSleeping) => Audience::Both,
        _ => Audience::Clients,
    }
}

pub async fn respond(state: &Arc<State>, request: Request<Incoming>, intake: Intake, tenant: u64) -> Response {
    let (head, body) = request.into_parts();
    let (method, path) = (head.method.clone(), head.uri.path().to_owned());
    let query = head.uri.query().unwrap_or_default().to_owned();
    let exposition = metrics::Exposition::accepted(&head.headers);
    drop(head);
    let Some(target) = Resource::at(&path) else {
        let message = format!("there is no route {path}; /openapi.json lists those that there are");
        let advice = ollama::advice(&path, &state.config.root_path);
        return early_refusal(&advice.unwrap_or_else(|| ApiError::new(StatusCode::NOT_FOUND, message)));
    };
    if matches!(target, Resource::Health | Resource::Ping | Resource::Load | Resource::Memory | Resource::Metrics) {
        intake.line.note_routine();
    }
    // As SageMaker may send it. Its body is not read, so the connection cannot carry another request.
    if matches!(target, Resource::Ping) && method == Method::POST {
        return with(health(state), CONNECTION, "close");
    }
    let is_post = matches!(target, Resource::Post(_) | Resource::Adapter(_) | Resource::Sleep | Resource::WakeUp);
    let allowed = if is_post { "POST" } else { "GET" };
    if method != allowed && !(method == Method::HEAD && allowed == "GET") {
        let error = ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{path} takes {allowed}, not {method}"));
        return with(early_refusal(&error), ALLOW, allowed);
    }
    let document = match target {
        Resource::Post(work) => {
            return tokio::select! {
                biased;
                response = post(state, work, body, intake, tenant) => response,
                error = state.closed() => refusal(&error),
            };
        }
        Resource::Adapter(route) => {
            return tokio::select! {
                biased;
                response = change_adapter(state, route, body, intake, tenant) => response,
                error = state.closed() => refusal(&error),
            };
        }
        Resource::Models => {
            return with(Response::new(Either::Right(reply::models(state.clone()))), CONTENT_TYPE, JSON);
        }
        Resource::Model(name) => {
            let name = name.replace("%2F", "/");
            ModelCard::called(state, &name).map(|card| json!(card))
        }
        // Their bodies are not read, so the connection cannot carry another request.
        Resource::Sleep => return with(reply_or_refusal(sleep::sleep(state, &query).await), CONNECTION, "close"),
        Resource::WakeUp => return with(reply_or_refusal(sleep::wake(state, &query).await), CONNECTION, "close"),
        Resource::IsSleeping => return reply_or_refusal(sleep::state(state)),
        Resource::Health | Resource::Ping => return health(state),
        Resource::Load => Ok(json!(ServerLoad { server_load: state.places.open() })),
        Resource::TokenizerInfo => return tokenizer_info(state, &query).unwrap_or_else(|error| refusal(&error)),
        Resource::Memory => Ok(state.memory()),
        Resource::Version => Ok(json!(ServerVersion { version: openapi::VERSION })),
        Resource::OpenApi => {
            let document = state.openapi.get_or_init(|| openapi::document(&state.config.root_path).into());
            return with(Response::new(Either::Left(document.clone().into())), CONTENT_TYPE, JSON);
        }
        Resource::Metrics => {
            return with(
                Response::new(Either::Right(metrics::page(state.clone(), exposition))),
                CONTENT_TYPE,
                exposition.content_type(),
            );
        }
    };
    reply_or_refusal(document)
}

fn reply_or_refusal(outcome: Result<impl Serialize, ApiError>) -> Response {
    outcome.map_or_else(|error| refusal(&error), |document| json_response(&json!(document)))
}

fn tokenizer_info(state: &State, query: &str) -> Result<Response, ApiError> {
    let ModelQuery { model } = serde_urlencoded::from_str(query).map_err(ApiError::bad_request)?;
    let model = model.map_or(Ok(&state.models[0]), |name| state.model_called(&name))?;
    Ok(with(Response::new(Either::Right(reply::tokenizer_info(model.clone()))), CONTENT_TYPE, JSON))
}

impl Post {
    fn has_conversation(self) -> bool {
        !matches!(self, Self::Generate(Api::Completion) | Self::Pool(_) | Self::LookUp(Lookup::Detokenize))
    }

    /// A request that names no model goes to one that has this among its routes.
    fn route(self) -> &'static str {
        match self {
            Self::Generate(Api::Completion) => "/v1/completions",
            Self::Generate(_) | Self::LookUp(Lookup::CountTokens) => "/v1/chat/completions",
            Self::Pool(PoolRoute::Embed) => "/v1/embeddings",
            Self::Pool(PoolRoute::Rerank | PoolRoute::Score) => "/v1/score",
            Self::Pool(PoolRoute::Classify) => "/classify",
            Self::LookUp(_) => "",
        }
    }
}

impl<'a> Resource<'a> {
    fn at(path: &'a str) -> Option<Self> {
        Some(match path.trim_end_matches('/') {
            "/v1/chat/completions" => Self::Post(Post::Generate(Api::Chat)),
            "/v1/completions" => Self::Post(Post::Generate(Api::Completion)),
            "/v1/responses" => Self::Post(Post::Generate(Api::Responses)),
            "/v1/messages" => Self::Post(Post::Generate(Api::Messages)),
            "/v1/messages/count_tokens" => Self::Post(Post::LookUp(Lookup::CountTokens)),
            "/v1/embeddings" => Self::Post(Post::Pool(PoolRoute::Embed)),
            "/rerank" | "/v1/rerank" | "/v2/rerank" => Self::Post(Post::Pool(PoolRoute::Rerank)),
            "/score" | "/v1/score" => Self::Post(Post::Pool(PoolRoute::Score)),
            "/classify" => Self::Post(Post::Pool(PoolRoute::Classify)),
            "/tokenize" => Self::Post(Post::LookUp(Lookup::Tokenize)),
            "/detokenize" => Self::Post(Post::LookUp(Lookup::Detokenize)),
            "/v1/load_lora_adapter" => Self::Adapter(AdapterRoute::Load),
            "/v1/unload_lora_adapter" => Self::Adapter(AdapterRoute::Unload),
            "/version" => Self::Version,
            "/openapi.json" => Self::OpenApi,
            "/v1/models" => Self::Models,
            "/health" => Self::Health,
            "/ping" => Self::Ping,
            "/load" => Self::Load,
            "/tokenizer_info" => Self::TokenizerInfo,
            "/memory" => Self::Memory,
            "/metrics" => Self::Metrics,
            "/sleep" => Self::Sleep,
            "/wake_up" => Self::WakeUp,
            "/is_sleeping" => Self::IsSleeping,
            other => Self::Model(other.strip_prefix("/v1/models/")?),
        })
    }
}

fn health(state: &State) -> Response {
    state.health().map_or_else(|error| refusal(&error), |()| json_response(&json!(Health { status: "ok" })))
}

async fn post(state: &Arc<State>, work: Post, body: Incoming, intake: Intake, tenant: u64) -> Response {
    let Intake { arrived, room, receipt, line } = intake;
    // One that ends before it is read counts as the first model's.
    if !matches!(work, Post::LookUp(_)) {
        line.note_model(&state.models[0].metrics);
    }
    match async { upload::receive(state, body, room?, Caller { arrived, tenant }).await }.await {
        Ok(upload) => answer(state, work, upload, &receipt, line).await.unwrap_or_else(|error| refusal(&error)),
        Err(error) => early_refusal(&error),
    }
}

async fn change_adapter(state: &State, route: AdapterRoute, body: Incoming, intake: Intake, tenant: u64) -> Response {
    let Intake { arrived, room, receipt, .. } = intake;
    let upload = match async { upload::receive(state, body, room?, Caller { arrived, tenant }).await }.await {
        Ok(upload) => upload,
        Err(error) => return early_refusal(&error),
    };
    receipt.take();
    if let Err(error) = state.limits.roomiest.check_body_size(upload.bytes.len()) {
        return refusal(&error);
    }
    match adapters::change(state, route, upload).await {
        Ok(text) => with(Response::new(Either::Left(text.into())), CONTENT_TYPE, "text/plain; charset=utf-8"),
        Err(error) => refusal(&error),
    }
}

async fn answer(
    state: &Arc<State>,
    work: Post,
    upload: Upload,
    receipt: &Receipt,
    line: Rc<AccessLine>,
) -> Result<Response, ApiError> {
    let response = |pieces, kind| with(Response::new(Either::Right(pieces)), CONTENT_TYPE, kind);
    let upload = Arc::new(upload);
    let model = state.route(work.route(), &upload).await?;
    let mut upload = Arc::into_inner(upload).expect("a worker lets go before it answers");
    let takes_images = work.has_conversation() && model.config.limits.images.is_some();
    if !takes_images {
        model.config.limits.check_body_size(upload.bytes.len())?;
    }
    if !matches!(work, Post::LookUp(_)) {
        line.note_model(&model.metrics);
        state.refuse_if_asleep()?;
        state.take_seat(&model, receipt).await?;
    }
    if takes_images {
        upload = state.take_images(model.config.limits, upload, receipt).await?;
    }
    let mut generation = match work {
        Post::Generate(route) => state.admit(&model, route, upload, receipt).await?,
        Post::Pool(route) => {
            let arrived = upload.caller.arrived;
            let (job, lease) = state.admit_inputs(&model, route, upload, receipt).await?;
            let rows = pooling::run(&model, job, lease, arrived, &line).await?;
            return Ok(response(reply::pooled(model, rows), JSON));
        }
        Post::LookUp(lookup) => {
            let (found, claims) = state.look_up(&model, lookup, upload, receipt).await?;
            return Ok(response(reply::found(model, lookup, found, claims), JSON));
        }
    };
    generation.line = Some(line);
    Ok(if generation.job.format.stream {
        with(response(reply::stream(generation), "text/event-stream"), CACHE_CONTROL, "no-cache")
    } else {
        response(reply::whole(generation).await?, JSON)
    })
}

impl RefusalShape {
    pub fn at(path: &str) -> Self {
        match path {
            _ if path.starts_with("/v1/messages") => Self::Anthropic,
            _ if path.starts_with(ollama::PREFIX) => Self::Ollama,
            _ => Self::OpenAi,
        }
    }

    /// To a response that has `error` in OpenAI's shape.
    pub fn apply(self, error: &ApiError, response: &mut Response) {
        let document = match self {
            Self::OpenAi => return,
            Self::Anthropic => json!(error.to_anthropic_json()),
            Self::Ollama => json!({"error": error.to_string()}),
        };
        *response.body_mut() = json_response(&document).into_body();
    }
}

fn refusal(error: &ApiError) -> Response {
    let mut response = json_response(&json!(error.to_json()));
    *response.status_mut() = error.status;
    response.extensions_mut().insert(error.clone());
    if error.status == StatusCode::TOO_MANY_REQUESTS { with(response, RETRY_AFTER, "1") } else { response }
}

/// The body has not been read, so the connection cannot carry another request.
pub fn early_refusal(error: &ApiError) -> Response {
    with(refusal(error), CONNECTION, "close")
}

fn json_response(document: &Value) -> Response {
    with(Response::new(Either::Left(document.to_string().into())), CONTENT_TYPE, JSON)
}

pub fn with(mut response: Response, name: HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}
