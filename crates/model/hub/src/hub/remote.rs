//! What the Hub says about one model's files, and what its refusals mean.

use std::io::{self, Read};
use std::ops::Range;
use std::thread;
use std::time::Duration;

use serde_json::Value;

use super::http::{Ask, Http, HubResponse, describe, encode, header};
use crate::{Error, HubSettings, names};

/// The waits before the second and later attempts at one thing.
pub(super) const PAUSES: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(500), Duration::from_secs(2)];
/// With a copy in the cache, a start should not wait long to learn that there is no network.
const HURRIED_TIMEOUT_MAX: Duration = Duration::from_secs(3);
/// As often as `huggingface_hub` waits for a busy server.
const WAITS_MAX: u32 = 5;
/// The Hub counts requests in windows of five minutes. A far longer wait is reported, not sat out.
const WAIT_SECONDS_MAX: u64 = 600;
/// The Hub's storage refuses to send over 50 GB in one answer.
const RANGE_BYTES_MAX: u64 = 10_000_000_000;
const ETAG_BYTES_MAX: usize = 128;
const LISTING: &str = "the list of files";
const NO_COMMIT: &str = "its answer has no valid commit, so it is no Hub";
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

pub(super) enum Presence {
    Found(RemoteFile),
    /// The Hub itself says that the commit has no such file.
    Absent,
    /// A 404 that may be a mirror's or a proxy's own, and so holds for this run only.
    Unconfirmed,
}

impl Presence {
    pub fn file(self) -> Option<RemoteFile> {
        if let Presence::Found(file) = self { Some(file) } else { None }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    /// One short attempt, for when the cache can stand in.
    Hurried,
    Persistent,
}

impl Remote {
    pub fn new(model: &str, settings: &HubSettings) -> Result<Remote, Error> {
        let &HubSettings { etag_timeout, download_timeout, .. } = settings;
        Ok(Remote { http: Http::new(settings)?, model: model.to_owned(), etag_timeout, download_timeout })
    }

    /// The commit that `revision` stands for, which the answer about the config names. `None` without a config.
    pub fn resolve(&self, revision: &str, config: &str, effort: Effort) -> Result<Option<String>, Error> {
        let response = self.head(revision, config, COMMIT, effort)?;
        if response.status() == 404 {
            return Ok(None);
        }
        let commit = header(&response, COMMIT).filter(|commit| names::is_commit(commit));
        commit.map(|commit| Some(commit.to_owned())).ok_or_else(|| self.failure(config, NO_COMMIT))
    }

    /// The commit that `revision` stands for, and its files.
    pub fn listing(&self, revision: &str, effort: Effort) -> Result<(String, Vec<String>), Error> {
        let path = format!("api/models/{}/revision/{}", self.model, encode(revision, b""));
        let (mut pauses, patience) = self.attempts(effort);
        let mut response = loop {
            let error = match self.ask(Ask::Get { start: 0 }, &path, [revision, LISTING], patience, effort) {
                Ok(response) if response.status() == 200 => break response,
                Ok(response) if response.status() == 404 => return Err(self.unknown(revision, "files")),
                Ok(response) => self.unexpected(LISTING, &response),
                Err(error @ Error::Network { .. }) => error,
                Err(refusal) => return Err(refusal),
            };
            thread::sleep(*pauses.next().ok_or(error)?);
        };
        let body = response.body_mut().read_to_vec().map_err(|cause| self.failure(LISTING, describe(cause)))?;
        let listing: Value = serde_json::from_slice(&body).unwrap_or_default();
        let commit = listing["sha"].as_str().filter(|commit| names::is_commit(commit));
        let files = listing["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        Ok((commit.ok_or_else(|| self.failure(LISTING, NO_COMMIT))?.to_owned(), files.map(str::to_owned).collect()))
    }

    pub fn find(&self, commit: &str, name: &str, effort: Effort) -> Result<Presence, Error> {
        let response = self.head(commit, name, LINKED_SIZE, effort)?;
        if response.status() == 404 {
            let is_confirmed = is_entry_not_found(&response) && header(&response, COMMIT) == Some(commit);
            return Ok(if is_confirmed { Presence::Absent } else { Presence::Unconfirmed });
        }
        let file = metadata(&response, commit, name);
        file.map(Presence::Found).ok_or_else(|| self.failure(name, "its answer has no valid etag and size"))
    }

    /// The file's bytes from `start`, or from 0 where the server cannot resume; and which of the two it is.
    /// Those of a very large file end early, and the caller asks for more.
    pub fn content(&self, file: &RemoteFile, start: u64) -> Result<(impl Read + use<>, u64), Error> {
        let response = self.fetch(piece(file.bytes, start), file)?;
        let resumes = header(&response, "content-range").is_some_and(|range| range.contains(&format!(" {start}-")));
        let start = match response.status().as_u16() {
            200 => 0,
            206 if resumes => start,
            _ => return Err(self.unexpected(&file.name, &response)),
        };
        Ok((response.into_body().into_reader(), start))
    }

    /// The file's bytes from the start of `range`, to its end or, from a server that ignores ranges, to the file's.
    pub fn range(&self, file: &RemoteFile, Range { start, end }: Range<u64>) -> Result<impl Read + use<>, Error> {
        let response = self.fetch(Ask::Range { start, end }, file)?;
        let is_asked = header(&response, "content-range").is_some_and(|range| range.contains(&format!(" {start}-")));
        let unwanted = match response.status().as_u16() {
            200 => start,
            206 if is_asked => 0,
            _ => return Err(self.unexpected(&file.name, &response)),
        };
        let mut body = response.into_body().into_reader();
        let skipped = io::copy(&mut body.by_ref().take(unwanted), &mut io::sink());
        skipped.map(|_| body).map_err(|cause| self.failure(&file.name, describe(cause)))
    }

    /// At most this many bytes from the file's start, even from a server that ignores ranges.
    pub fn first_bytes(&self, file: &RemoteFile, bytes: u64) -> Result<Vec<u8>, Error> {
        let response = self.fetch(Ask::Range { start: 0, end: bytes }, file)?;
        if !matches!(response.status().as_u16(), 200 | 206) {
            return Err(self.unexpected(&file.name, &response));
        }
        let mut start = Vec::new();
        let read = response.into_body().into_reader().take(bytes).read_to_end(&mut start);
        read.map(|_| start).map_err(|cause| self.failure(&file.name, describe(cause)))
    }

    /// Explains a missing file by the files that are there. A mirror answers alike for a missing model or revision.
    pub fn absent(&self, revision: &str, name: &str) -> Error {
        match self.listing(revision, Effort::Hurried) {
            Ok((_, files)) => self.lacks(name, &files),
            Err(_) => self.unknown(revision, name),
        }
    }

    pub fn lacks(&self, name: &str, files: &[String]) -> Error {
        Error::BadInput(format!("{} has no {name}; {}", self.model, names::explain_absence(files)))
    }

    pub fn unknown(&self, revision: &str, name: &str) -> Error {
        let (model, endpoint) = (&self.model, self.http.endpoint());
        Error::BadInput(format!(
            "{model} is no folder here, and {endpoint} has no {name} for it at revision {revision:?}; \
             check the model's name and --revision"
        ))
    }

    pub fn failure(&self, name: &str, cause: impl Into<String>) -> Error {
        let what = format!("{name} of {}", self.model);
        Error::Network { what, endpoint: self.http.endpoint(), cause: cause.into() }
    }

    /// A success, or a 404. One that is not the Hub's own may be a passing fault, so it is believed the second time.
    fn head(&self, revision: &str, name: &str, until: &'static str, effort: Effort) -> Result<HubResponse, Error> {
        let (mut pauses, patience) = self.attempts(effort);
        let mut was_missing = false;
        loop {
            let error = match self.request(Ask::Head { until }, revision, name, patience, effort) {
                Ok(response) if response.status() == 404 && !was_missing && !is_entry_not_found(&response) => {
                    was_missing = true;
                    continue;
                }
                Ok(response) if matches!(response.status().as_u16(), ..400 | 404) => return Ok(response),
                Ok(response) => self.unexpected(name, &response),
                Err(error @ Error::Network { .. }) => error,
                Err(refusal) => return Err(refusal),
            };
            thread::sleep(*pauses.next().ok_or(error)?);
        }
    }

    /// The pauses between attempts, and how long each may wait.
    fn attempts(&self, effort: Effort) -> (std::slice::Iter<'static, Duration>, Duration) {
        match effort {
            Effort::Hurried => ([].iter(), self.etag_timeout.min(HURRIED_TIMEOUT_MAX)),
            Effort::Persistent => (PAUSES.iter(), self.etag_timeout),
        }
    }

    fn fetch(&self, ask: Ask, file: &RemoteFile) -> Result<HubResponse, Error> {
        self.request(ask, &file.commit, &file.name, self.download_timeout, Effort::Persistent)
    }

    fn request(
        &self,
        ask: Ask,
        revision: &str,
        name: &str,
        patience: Duration,
        effort: Effort,
    ) -> Result<HubResponse, Error> {
        let path = format!("{}/resolve/{}/{}", self.model, encode(revision, b""), encode(name, b"/"));
        self.ask(ask, &path, [revision, name], patience, effort)
    }

    /// Waits for as long as a busy server asks, unless it is in a hurry. The revision and the name are for messages.
    fn ask(
        &self,
        ask: Ask,
        path: &str,
        [revision, name]: [&str; 2],
        patience: Duration,
        effort: Effort,
    ) -> Result<HubResponse, Error> {
        let mut waits = 0;
        loop {
            let response = self.http.send(ask, path, patience).map_err(|cause| self.failure(name, cause))?;
            let Some(seconds) = wait_seconds(&response, waits) else {
                return self.refusal(&response, revision).map_or(Ok(response), |message| Err(Error::BadInput(message)));
            };
            let (endpoint, status) = (self.http.endpoint(), response.status().as_u16());
            if effort == Effort::Hurried || waits == WAITS_MAX || seconds > WAIT_SECONDS_MAX {
                return Err(Error::RateLimited { endpoint, status, seconds });
            }
            tracing::warn!("{endpoint} answered {status} for {name}; asking again in {seconds} s");
            thread::sleep(Duration::from_secs(seconds));
            waits += 1;
        }
    }

    fn refusal(&self, response: &HubResponse, revision: &str) -> Option<String> {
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

    fn unexpected(&self, name: &str, response: &HubResponse) -> Error {
        self.failure(name, format!("it answered {}", response.status()))
    }
}

fn is_entry_not_found(response: &HubResponse) -> bool {
    header(response, "x-error-code") == Some("EntryNotFound")
}

fn piece(file_bytes: u64, start: u64) -> Ask {
    if file_bytes > RANGE_BYTES_MAX {
        Ask::Range { start, end: file_bytes.min(start.saturating_add(RANGE_BYTES_MAX)) }
    } else {
        Ask::Get { start }
    }
}

/// How long a busy server asks us to stay away, after `waits` earlier waits. Its figure is rounded down, so we add one.
fn wait_seconds<B>(response: &ureq::http::Response<B>, waits: u32) -> Option<u64> {
    let text = |name| response.headers().get(name)?.to_str().ok();
    let limit = |key| text("ratelimit")?.split([';', ',']).find_map(|part| part.trim().strip_prefix(key)?.parse().ok());
    let retry_after = text("retry-after").and_then(|seconds| seconds.trim().parse::<u64>().ok());
    let asked = match response.status().as_u16() {
        429 => limit("t=").filter(|_| limit("r=") == Some(0)).or(retry_after).unwrap_or((1 << waits.min(3)) - 1),
        408 | 500 | 502..=504 => retry_after?,
        _ => return None,
    };
    Some(asked.saturating_add(1))
}

/// A large file is answered with a redirect to its storage, and the `x-linked` headers describe it.
fn metadata(response: &HubResponse, commit: &str, name: &str) -> Option<RemoteFile> {
    let either = |linked, plain| header(response, linked).or_else(|| header(response, plain));
    let etag = either("x-linked-etag", "etag")?.trim_start_matches("W/").trim_matches('"');
    let bytes = either(LINKED_SIZE, "content-length")?.parse().ok()?;
    let is_safe = (1..=ETAG_BYTES_MAX).contains(&etag.len())
        && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    is_safe.then(|| RemoteFile { name: name.to_owned(), commit: commit.to_owned(), etag: etag.to_owned(), bytes })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_server_says_how_long_to_wait() {
        let seconds = |status: u16, headers: &[(&str, &str)], waits| {
            let response = ureq::http::Response::builder().status(status);
            let response = headers.iter().fold(response, |response, &(name, value)| response.header(name, value));
            wait_seconds(&response.body(()).unwrap(), waits)
        };
        let after = ("retry-after", "7");
        assert_eq!(seconds(429, &[("ratelimit", "\"resolvers\";r=0;t=55"), after], 0), Some(56));
        assert_eq!(seconds(429, &[("ratelimit", "\"resolvers\";r=9;t=55"), after], 0), Some(8));
        assert_eq!([0, 1, 2, 3, 4].map(|waits| seconds(429, &[], waits).unwrap()), [1, 2, 4, 8, 8]);
        assert_eq!([seconds(503, &[after], 0), seconds(503, &[], 0), seconds(200, &[after], 0)], [Some(8), None, None]);
    }

    #[test]
    fn a_very_large_file_is_asked_for_in_bounded_ranges() {
        const GB: u64 = 1_000_000_000;
        assert!(matches!(piece(5 * GB, 0), Ask::Get { start: 0 }));
        assert!(matches!(piece(65 * GB, 0), Ask::Range { start: 0, end } if end == 10 * GB));
        assert!(matches!(piece(65 * GB, 60 * GB), Ask::Range { start, end } if (start, end) == (60 * GB, 65 * GB)));
    }
}
