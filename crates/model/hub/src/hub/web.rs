//! Downloads from hosts other than the Hub, with its certificates and proxies but never its token.

use std::io::{self, Read};
use std::time::Instant;

use ureq::http::{Request, Uri};
use ureq::{Agent, BodyReader};

use super::http::{agent, describe, encode, header, join};
use super::proxy::Proxies;

const REDIRECTS_MAX: usize = 5;
/// The characters that mean something in a URL. Any others are percent-encoded, as a browser does.
const RESERVED: &[u8] = b":/?#[]@!$&'()*+,;=%";

pub struct WebClient {
    agent: Agent,
    proxies: Proxies,
}

/// A reply's body. Reading it fails after the deadline.
pub struct WebFile {
    /// If the host has said so.
    pub bytes: Option<u64>,
    body: BodyReader<'static>,
}

/// None of these quotes a path or a query, which may hold a secret.
#[derive(Debug, PartialEq, Eq)]
pub enum WebError {
    /// The URL, or a redirect, leads to this host and port.
    Forbidden(String),
    /// Why, as a clause about the host.
    Failed(String),
}

impl WebClient {
    pub fn from_env() -> Self {
        Self { agent: agent(), proxies: Proxies::new(|name| std::env::var(name).ok()) }
    }

    /// `allows` is asked about each host and port before anything is sent there.
    pub fn get(&self, url: &str, allows: impl Fn(&str, u16) -> bool, deadline: Instant) -> Result<WebFile, WebError> {
        let (mut url, failed) = (url.to_owned(), |reason: &str| WebError::Failed(reason.to_owned()));
        for _ in 0..=REDIRECTS_MAX {
            let uri = encode(&url, RESERVED).parse::<Uri>().map_err(|_| failed("its URL is not valid"))?;
            let (host, port) = match (uri.host(), uri.scheme_str()) {
                (Some(host), Some("http")) => (host, uri.port_u16().unwrap_or(80)),
                (Some(host), Some("https")) => (host, uri.port_u16().unwrap_or(443)),
                _ => return Err(failed("its URL is not valid")),
            };
            if !allows(host, port) {
                return Err(WebError::Forbidden(uri.port().map_or(host.to_owned(), |port| format!("{host}:{port}"))));
            }
            let request = Request::get(&uri).body(()).map_err(|_| failed("its URL is not valid"))?;
            let request = (self.agent.configure_request(request))
                .proxy(self.proxies.for_url(&uri).map_err(failed)?)
                .timeout_global(Some(deadline.saturating_duration_since(Instant::now())));
            let response = self.agent.run(request.build()).map_err(|error| WebError::Failed(describe(error)))?;
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() => url = join(&uri, location),
                _ if response.status().is_success() => {
                    let body = response.into_body();
                    return Ok(WebFile { bytes: body.content_length(), body: body.into_reader() });
                }
                _ => return Err(WebError::Failed(format!("it answered {}", response.status()))),
            }
        }
        Err(WebError::Failed(format!("it redirects more than {REDIRECTS_MAX} times")))
    }
}

impl Read for WebFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.body.read(buffer).map_err(|error| io::Error::new(error.kind(), describe(error)))
    }
}
