//! HTTP: one connection for each request, straight to the server.

use std::io::{BufReader, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::http::{HeaderValue, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use crate::acceptance::DraftCounters;
use crate::error::Error;
use crate::reply::{TimedReply, complaint, describe};

const ERROR_BYTES_MAX: u64 = 64 << 10;
/// A run does without the server's metrics, rather than wait long for them.
const METRICS_TIME: Duration = Duration::from_secs(5);

pub struct Client {
    agent: Agent,
    /// What comes before `/v1`.
    root: String,
    authorization: Option<HeaderValue>,
}

impl Client {
    /// `url` may end in `/v1`. No wait for the server lasts longer than `patience`.
    pub fn new(url: &str, api_key: Option<&str>, patience: Duration) -> Result<Self, Error> {
        let is_plain = |uri: Uri| matches!(uri.scheme_str(), Some("http" | "https")) && !url.contains(['@', '?', '#']);
        if !url.parse().is_ok_and(is_plain) {
            return Err(Error::BadInput(
                "--url must look like http://127.0.0.1:8000, with no password or query; a key goes in --api-key",
            ));
        }
        let authorization = api_key.map(|key| HeaderValue::try_from(format!("Bearer {}", key.trim()))).transpose();
        let authorization =
            authorization.map_err(|_| Error::BadInput("--api-key holds a control character; paste the key again"))?;
        #[allow(deprecated, reason = "it is the provider that downloads use")]
        let ring = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(ring);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            // A proxy's buffering would be measured as the server's.
            .proxy(None)
            // So would a kept connection that the server has just closed, as its failure.
            .max_idle_connections(0)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_resolve(Some(patience))
            .timeout_connect(Some(patience))
            .timeout_per_write(Some(patience))
            .timeout_per_read(Some(patience));
        let root = url.trim_end_matches('/').trim_end_matches("/v1").to_owned();
        Ok(Self { agent: config.build().into(), root, authorization })
    }

    /// The first model that the server lists.
    pub fn model(&self) -> Result<String, Error> {
        let url = format!("{}/v1/models", self.root);
        let failed = |why: String| Error::Failed(format!("cannot list the models at {url}: {why}"));
        let mut response = accepted(self.authorized(self.agent.get(&url)).call()).map_err(failed)?;
        let body = response.body_mut().read_to_vec().map_err(|error| failed(describe(error)))?;
        let list: Value = serde_json::from_slice(&body).unwrap_or_default();
        let model = list["data"][0]["id"].as_str().map(str::to_owned);
        model.ok_or_else(|| failed("the answer names none; give one with --model".into()))
    }

    /// `None` if the server has no such counters, or does not show them.
    pub(crate) fn draft_counters(&self) -> Option<DraftCounters> {
        let request = self.authorized(self.agent.get(format!("{}/metrics", self.root)));
        let mut response = accepted(request.config().timeout_global(Some(METRICS_TIME)).build().call()).ok()?;
        DraftCounters::read(&response.body_mut().read_to_string().ok()?)
    }

    /// Sends a request and times its stream, or says why that failed. Times count from when it was `due`, or else sent.
    pub(crate) fn stream(&self, path: &str, body: &Value, due: Option<Instant>) -> Result<TimedReply, String> {
        let request = self.authorized(self.agent.post(format!("{}{path}", self.root))).content_type("application/json");
        let (body, sent) = (body.to_string(), Instant::now());
        let response = accepted(request.send(&body))?;
        let due = due.unwrap_or(sent);
        let reply = TimedReply::read(BufReader::new(response.into_body().into_reader()), || due.elapsed())?;
        Ok(TimedReply { sent: sent.saturating_duration_since(due), ..reply })
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        self.authorization.iter().fold(request, |request, key| request.header("authorization", key))
    }
}

fn accepted(response: Result<Response<Body>, ureq::Error>) -> Result<Response<Body>, String> {
    let response = response.map_err(describe)?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let mut body = Vec::new();
    // The status is the news, so a body that breaks off is quoted as far as it came.
    let _ = response.into_body().into_reader().take(ERROR_BYTES_MAX).read_to_end(&mut body);
    let cure = match status.as_u16() {
        300..=399 => " (give --url the address that it redirects to)",
        401 | 403 => " (check --api-key)",
        404 => " (check --url, --endpoint and --model)",
        429 => " (lower --max-concurrency)",
        _ => "",
    };
    Err(format!("HTTP {}: {}{cure}", status.as_u16(), complaint(&body)))
}
