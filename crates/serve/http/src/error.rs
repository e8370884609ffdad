use std::fmt::Display;

use hyper::StatusCode;
use plimsoll_request::Stopped;
use schemars::JsonSchema;
use serde::Serialize;

/// Messages may quote a request, and must not grow with it.
const MESSAGE_BYTES: usize = 1024;
const CONTEXT_TOO_LONG: &str = "context_length_exceeded";

/// Why a request got no answer.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub(crate) status: StatusCode,
    message: String,
    param: Option<Box<str>>,
    pub(crate) code: Option<&'static str>,
    /// Unless the request was refused.
    pub(crate) interruption: Option<Interruption>,
}

/// Why a request that could have been served did not finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interruption {
    ClientLeft,
    /// It took nothing of its reply for too long.
    SlowClient,
    Shutdown,
    Engine,
    Grammar,
    /// The server was asleep, or the model could not be loaded.
    Unavailable,
}

#[derive(Serialize, JsonSchema)]
pub struct ErrorReply {
    error: ErrorDetails,
}

#[derive(Serialize, JsonSchema)]
struct ErrorDetails {
    message: String,
    r#type: &'static str,
    param: Option<Box<str>>,
    code: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
pub struct AnthropicErrorReply {
    r#type: &'static str,
    error: AnthropicErrorDetails,
}

#[derive(Serialize, JsonSchema)]
struct AnthropicErrorDetails {
    r#type: &'static str,
    message: String,
}

/// Why a model's tokenizer or its settings could not be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The caller's own reason for not supplying a file.
    #[error("{0}")]
    Fetch(String),
    #[error("the model has no tokenizer.json; save its tokenizer with a recent transformers to get one")]
    NoTokenizer,
    #[error("cannot read {}: {reason}; repair the file, or delete it and download it again", path.display())]
    Unreadable { path: std::path::PathBuf, reason: String },
    #[error("cannot start a thread: {0}; raise the limit on processes")]
    Thread(#[from] std::io::Error),
    #[error("{0}")]
    Helper(String),
}

/// Why serving ended, other than by a signal.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("cannot serve HTTP: {0}")]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Engine(#[from] Stopped),
}

impl Interruption {
    pub const ALL: [Self; 6] =
        [Self::ClientLeft, Self::SlowClient, Self::Shutdown, Self::Engine, Self::Grammar, Self::Unavailable];

    pub fn name(self) -> &'static str {
        ["client_left", "slow_client", "shutdown", "engine", "grammar", "unavailable"][self as usize]
    }
}

impl ApiError {
    /// As in nginx.
    pub(crate) const CLIENT_LEFT: StatusCode = match StatusCode::from_u16(499) {
        Ok(status) => status,
        Err(_) => unreachable!(),
    };

    pub(crate) const TOO_MANY_IMAGES: &str = "too_many_images";

    /// Whether the request is at fault, and not the server.
    pub fn is_refusal(&self) -> bool {
        self.status.is_client_error()
    }

    /// Whether a shorter prompt would have been served.
    pub fn is_context_too_long(&self) -> bool {
        self.code == Some(CONTEXT_TOO_LONG)
    }

    /// Whether a conversation with fewer turns might have been served.
    pub fn is_too_much(&self) -> bool {
        self.is_context_too_long() || self.code == Some(Self::TOO_MANY_IMAGES)
    }

    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        let whole = message.to_string();
        let message = whole[..whole.floor_char_boundary(MESSAGE_BYTES)].to_owned();
        Self { status, message, param: None, code: None, interruption: None }
    }

    pub(crate) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// A fault in one field. `complaint` continues a sentence that starts with the field's name.
    pub(crate) fn field(param: &str, complaint: impl Display) -> Self {
        Self { param: Some(param.into()), ..Self::bad_request(format_args!("`{param}` {complaint}")) }
    }

    pub(crate) fn too_long(max_model_len: usize, fault: impl Display) -> Self {
        let message = format!("this model's maximum context length is {max_model_len} tokens, but {fault}");
        Self::bad_request(message).with_code(CONTEXT_TOO_LONG)
    }

    /// For a request's images.
    pub(crate) fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message).with_code(Self::TOO_MANY_IMAGES)
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub(crate) fn shutting_down() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down").caused_by(Interruption::Shutdown)
    }

    pub(crate) fn client_left() -> Self {
        Self::new(Self::CLIENT_LEFT, "the client closed its side of the connection").caused_by(Interruption::ClientLeft)
    }

    pub(crate) fn engine_failed(message: impl Display) -> Self {
        Self::internal(message).caused_by(Interruption::Engine)
    }

    pub(crate) fn unavailable(reason: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, reason).caused_by(Interruption::Unavailable)
    }

    pub(crate) fn caused_by(self, interruption: Interruption) -> Self {
        Self { interruption: Some(interruption), ..self }
    }

    pub(crate) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub(crate) fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub(crate) fn to_json(&self) -> ErrorReply {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self.clone();
        ErrorReply { error: ErrorDetails { message, r#type: kind, param, code } }
    }

    pub(crate) fn to_anthropic_json(&self) -> AnthropicErrorReply {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // This shape has no code, so clients know by these words that they should compact their history.
        let lead = if self.is_context_too_long() { "prompt is too long: " } else { "" };
        let error = AnthropicErrorDetails { r#type: kind, message: format!("{lead}{self}") };
        AnthropicErrorReply { r#type: "error", error }
    }
}

impl From<Stopped> for ApiError {
    fn from(stopped: Stopped) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, stopped).caused_by(Interruption::Engine)
    }
}
