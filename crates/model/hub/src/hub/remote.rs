//! What the Hub says about one model's files, and what its refusals mean.

use std::io::Read;
use std::thread;
use std::time::Duration;

use serde::Deserialize;

use super::http::{Ask, Http, Response, describe, encode, header};
use crate::{CONFIG, Error, HubSettings, names};

/// The waits before the second and later attempts at one thing.
pub(super) const PAUSES: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(500), Duration::from_secs(2)];
/// With a copy in the cache, a start should not wait long to learn that there is no network.
const HURRIED_TIMEOUT_MAX: Duration = Duration::from_secs(3);
const ETAG_BYTES_MAX: usize = 128;
const COMMIT: &str = "x-repo-commit";
const LINKED_SIZE: &str = "x-linked-size";

pub(super) struct Remote {
    http: Http,
    model: String,
    etag_timeout: Duration,
    download_timeout: Duration,
}

/// A file on the Hub. Its commit and etag are safe to use as names in the cache.
pub(super) struct RemoteFile {
    pub name: String,
    pub commit: String,
    pub etag: String,
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Effort {
    /// One short attempt, for when the cache can stand in.
    Hurried,
    Persistent,
}

#[derive(Deserialize)]
struct Listing {
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Remote {
    pub fn new(model: &str, settings: &HubSettings) -> Result<Remote, Error> {
        let &HubSettings { etag_timeout, download_timeout, .. } = settings;
        Ok(Remote { http: Http::new(settings)?, model: model.to_owned(), etag_timeout, download_timeout })
    }

    /// The commit that `revision` stands for. Every model has a config, and the answer about it names the commit.
    pub fn resolve(&self, revision: &str, effort: Effort) -> Result<String, Error> {
        let response = self.head(revision, CONFIG, COMMIT, effort)?.ok_or_else(|| self.absent(revision, CONFIG))?;
        let commit = header(&response, COMMIT).filter(|commit| names::is_commit(commit));
        commit.map(str::to_owned).ok_or_else(|| self.failure(CONFIG, "its answer has no valid commit, so it is no Hub"))
    }

    /// `None` if the commit has no such file.
    pub fn find(&self, commit: &str, name: &str, effort: Effort) -> Result<Option<RemoteFile>, Error> {
        let Some(response) = self.head(commit, name, LINKED_SIZE, effort)? else { return Ok(None) };
        let file = metadata(&response, commit, name);
        file.map(Some).ok_or_else(|| self.failure(name, "its answer has no valid etag and size"))
    }

    /// The file's bytes from `start`, or from 0 where the server cannot resume; and which of the two it is.
    pub fn content(&self, file: &RemoteFile, start: u64) -> Result<(impl Read + use<>, u64), Error> {
        let response = self.request(Ask::Get { start }, &file.commit, &file.name, self.download_timeout)?;
        let resumes = header(&response, "content-range").is_some_and(|range| range.contains(&format!(" {start}-")));
        let start = match response.status().as_u16() {
            200 => 0,
            206 if resumes => start,
            _ => return Err(self.unexpected(&file.name, &response)),
        };
        Ok((response.into_body().into_reader(), start))
    }

    /// At most this many bytes from the file's start, even from a server that ignores ranges.
    pub fn first_bytes(&self, file: &RemoteFile, bytes: u64) -> Result<Vec<u8>, Error> {
        let response = self.request(Ask::First { bytes }, &file.commit, &file.name, self.download_timeout)?;
        if !matches!(response.status().as_u16(), 200 | 206) {
            return Err(self.unexpected(&file.name, &response));
        }
        let mut start = Vec::new();
        let read = response.into_body().into_reader().take(bytes).read_to_end(&mut start);
        read.map(|_| start).map_err(|cause| self.failure(&file.name, describe(cause)))
    }

    /// Explains a missing file by the files that are there. A mirror answers alike for a missing model or revision.
    pub fn absent(&self, revision: &str, name: &str) -> Error {
        let (model, endpoint) = (&self.model, self.http.endpoint());
        Error::BadInput(match self.list(revision) {
            Some(files) => format!("{model} has no {name}; {}", names::explain_absence(&files)),
            None => format!(
                "{model} is no folder here, and {endpoint} has no {name} for it at revision {revision:?}; \
                 check the model's name and --revision"
            ),
        })
    }

    pub fn failure(&self, name: &str, cause: impl Into<String>) -> Error {
        let what = format!("{name} of {}", self.model);
        Error::Network { what, endpoint: self.http.endpoint(), cause: cause.into() }
    }

    fn head(&self, revision: &str, name: &str, until: &'static str, effort: Effort) -> Result<Option<Response>, Error> {
        let (mut pauses, patience) = match effort {
            Effort::Hurried => ([].iter(), self.etag_timeout.min(HURRIED_TIMEOUT_MAX)),
            Effort::Persistent => (PAUSES.iter(), self.etag_timeout),
        };
        loop {
            let error = match self.request(Ask::Head { until }, revision, name, patience) {
                Ok(response) if response.status() == 404 => return Ok(None),
                Ok(response) if response.status().as_u16() < 400 => return Ok(Some(response)),
                Ok(response) => self.unexpected(name, &response),
                Err(error @ Error::Network { .. }) => error,
                Err(refusal) => return Err(refusal),
            };
            thread::sleep(*pauses.next().ok_or(error)?);
        }
    }

    fn list(&self, revision: &str) -> Option<Vec<String>> {
        let path = format!("api/models/{}/revision/{}", self.model, encode(revision, b""));
        let mut response = self.http.send(Ask::Get { start: 0 }, &path, self.etag_timeout).ok()?;
        let listing: Listing = serde_json::from_slice(&response.body_mut().read_to_vec().ok()?).ok()?;
        Some(listing.siblings.into_iter().map(|sibling| sibling.rfilename).collect())
    }

    fn request(&self, ask: Ask, revision: &str, name: &str, patience: Duration) -> Result<Response, Error> {
        let path = format!("{}/resolve/{}/{}", self.model, encode(revision, b""), encode(name, b"/"));
        let response = self.http.send(ask, &path, patience).map_err(|cause| self.failure(name, cause))?;
        self.refusal(&response, revision).map_or(Ok(response), |message| Err(Error::BadInput(message)))
    }

    fn refusal(&self, response: &Response, revision: &str) -> Option<String> {
        let (model, endpoint) = (&self.model, self.http.endpoint());
        let token_cure = match self.http.has_token() {
            true => "check that HF_TOKEN, or the token file, holds a valid token that may read it",
            false => "set HF_TOKEN to a token that may read it",
        };
        match (header(response, "x-error-code"), response.status().as_u16()) {
            (Some("GatedRepo"), _) => {
                Some(format!("{model} is gated; accept its terms at {endpoint}/{model}, and {token_cure}"))
            }
            (Some("RevisionNotFound"), _) => {
                Some(format!("{model} has no revision {revision:?}; give --revision a branch, a tag or a commit"))
            }
            (Some("RepoNotFound"), _) | (_, 401 | 403) => Some(format!(
                "{model} is no folder here, and no model that {endpoint} will show; \
                 check the name or, if it is private, {token_cure}"
            )),
            _ => None,
        }
    }

    fn unexpected(&self, name: &str, response: &Response) -> Error {
        self.failure(name, format!("it answered {}", response.status()))
    }
}

/// A large file is answered with a redirect to its storage, and the `x-linked` headers describe it.
fn metadata(response: &Response, commit: &str, name: &str) -> Option<RemoteFile> {
    let either = |linked, plain| header(response, linked).or_else(|| header(response, plain));
    let etag = either("x-linked-etag", "etag")?.trim_start_matches("W/").trim_matches('"');
    let bytes = either(LINKED_SIZE, "content-length")?.parse().ok()?;
    let is_safe = (1..=ETAG_BYTES_MAX).contains(&etag.len())
        && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    is_safe.then(|| RemoteFile { name: name.to_owned(), commit: commit.to_owned(), etag: etag.to_owned(), bytes })
}
