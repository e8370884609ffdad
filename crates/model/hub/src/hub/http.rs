//! Requests to the Hub. Redirects are followed here, since the Hub's metadata rides on them and the token must not.

use std::sync::Arc;
use std::time::Duration;

use ureq::http::{HeaderValue, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::proxy::Proxies;
use crate::{Error, HubSettings};

const REDIRECTS_MAX: usize = 10;
const CONNECT_TIMEOUT_MAX: Duration = Duration::from_secs(10);

pub(super) type HubResponse = ureq::http::Response<Body>;

pub(super) struct Http {
    agent: Agent,
    endpoint: Uri,
    authorization: Option<HeaderValue>,
    proxies: Proxies,
}

#[derive(Clone, Copy)]
pub(super) enum Ask {
    /// Redirects are followed only until an answer has the header named `until`.
    Head {
        until: &'static str,
    },
    Get {
        start: u64,
    },
    Range {
        start: u64,
        end: u64,
    },
}

impl Http {
    pub fn new(settings: &HubSettings) -> Result<Http, Error> {
        let endpoint = settings.endpoint.parse::<Uri>().ok();
        let endpoint = endpoint.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https"))).ok_or_else(|| {
            Error::BadInput("HF_ENDPOINT is not a URL; give one such as https://huggingface.co, or unset it".into())
        })?;
        let authorization = settings.token.as_deref().map(bearer).transpose()?;
        Ok(Http { agent: agent(), endpoint, authorization, proxies: settings.proxies.clone() })
    }

    /// The endpoint without any password, for messages.
    pub fn endpoint(&self) -> String {
        let authority = self.endpoint.authority().and_then(|authority| authority.as_str().rsplit('@').next());
        let (scheme, path) = (self.endpoint.scheme_str().unwrap_or_default(), self.endpoint.path());
        format!("{scheme}://{}{}", authority.unwrap_or_default(), path.trim_end_matches('/'))
    }

    pub fn has_token(&self) -> bool {
        self.authorization.is_some()
    }

    /// Asks about `path` under the endpoint. No wait for the server lasts longer than `patience`.
    pub fn send(&self, ask: Ask, path: &str, patience: Duration) -> Result<HubResponse, String> {
        let mut url = format!("{}/{path}", self.endpoint.to_string().trim_end_matches('/'));
        for _ in 0..REDIRECTS_MAX {
            let uri = url.parse::<Uri>().map_err(|_| "it redirects to something that is not a URL")?;
            let response = self.send_once(ask, &uri, self.proxies.for_url(&uri)?, patience).map_err(describe)?;
            let is_answered = matches!(ask, Ask::Head { until } if header(&response, until).is_some());
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() && !is_answered => url = join(&uri, location),
                _ => return Ok(response),
            }
        }
        Err("it redirects in a loop".into())
    }

    fn send_once(
        &self,
        ask: Ask,
        uri: &Uri,
        proxy: Option<Proxy>,
        patience: Duration,
    ) -> Result<HubResponse, ureq::Error> {
        let mut request = match ask {
            Ask::Head { .. } => Request::head(uri),
            Ask::Get { start: 0 } => Request::get(uri),
            Ask::Get { start } => Request::get(uri).header("range", format!("bytes={start}-")),
            Ask::Range { start, end } => Request::get(uri).header("range", format!("bytes={start}-{}", end - 1)),
        };
        if let Some(authorization) = self.authorization.as_ref().filter(|_| origin(uri) == origin(&self.endpoint)) {
            request = request.header("authorization", authorization);
        }
        let connecting = Some(patience.min(CONNECT_TIMEOUT_MAX));
        let request = (self.agent.configure_request(request.body(())?))
            .proxy(proxy)
            .timeout_resolve(connecting)
            .timeout_connect(connecting)
            .timeout_per_write(Some(patience))
            .timeout_per_read(Some(patience));
        self.agent.run(request.build())
    }
}

/// It follows no redirect.
pub(super) fn agent() -> Agent {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but spares the build a large C library")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("plimsoll/", env!("CARGO_PKG_VERSION")))
        .accept_encoding("identity")
        .http_status_as_error(false)
        .max_redirects(0)
        // A pooled connection would keep its buffers for as long as the model is served.
        .max_idle_connections(0);
    config.build().into()
}

pub(super) fn header<'a>(response: &'a HubResponse, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Percent-encodes all but letters, digits, `-._~` and the bytes of `kept`.
pub(super) fn encode(text: &str, kept: &[u8]) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) || kept.contains(&byte);
    text.bytes().map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

pub(super) fn describe(error: impl Into<ureq::Error>) -> String {
    let cause = match error.into() {
        ureq::Error::Timeout(_) => "it did not answer in time".into(),
        ureq::Error::Io(cause) => cause.to_string(),
        other => other.to_string(),
    };
    if cause.contains("certificate") {
        format!("{cause} (SSL_CERT_FILE names the certificates to trust)")
    } else {
        cause
    }
}

fn bearer(token: &str) -> Result<HeaderValue, Error> {
    let value = HeaderValue::try_from(format!("Bearer {token}")).ok();
    let mut value = value.filter(|_| token.bytes().all(|byte| byte.is_ascii_graphic())).ok_or_else(|| {
        Error::BadInput("HF_TOKEN, or the token file, holds characters that no token has; paste the token again".into())
    })?;
    value.set_sensitive(true);
    Ok(value)
}

fn origin(uri: &Uri) -> String {
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    format!("{}://{authority}", uri.scheme_str().unwrap_or_default())
}

pub(super) fn join(base: &Uri, location: &str) -> String {
    if location.starts_with("https://") || location.starts_with("http://") {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{}:{location}", base.scheme_str().unwrap_or_default())
    } else if location.starts_with('/') {
        format!("{}{location}", origin(base))
    } else {
        let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
        format!("{}{folder}/{location}", origin(base))
    }
}
