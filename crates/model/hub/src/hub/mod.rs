//! A model on the Hub, pinned to one commit: when to trust the cache, and when to ask.
//!
//! The client is written here, not taken from a crate, because it must share `huggingface_hub`'s cache and locks, read
//! a header without its file, and keep no runtime or buffers while the model is served.

mod cache;
mod download;
mod http;
mod proxy;
mod ranges;
mod remote;
mod settings;
mod web;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use self::web::{WebClient, WebError, WebFile};
pub(crate) use cache::RepoCache;
use download::download;
pub(crate) use download::length;
use ranges::RangeReader;
use remote::{Effort, Presence, Remote, RemoteFile};
pub use settings::HubSettings;

use crate::gguf::names::is_gguf;
use crate::header::{self, SafetensorsHeader};
use crate::{ADAPTER_CONFIG, CONFIG, Error, mistral, names};

/// Holds the header of nearly any shard, so that one request is enough.
const HEADER_GUESS_BYTES: u64 = 128 << 10;

pub(crate) struct Repo {
    model: String,
    revision: String,
    commit: String,
    cache: RepoCache,
    remote: Remote,
    /// Whether the Hub gave the commit in this run. If so, a later failure is an error and not a sign of being offline.
    reached: bool,
    offline: OnceLock<Offline>,
    /// The commit's files or, without a network, those in the cache. Only GGUF and Mistral's format need them.
    listing: Option<Vec<String>>,
}

enum Offline {
    ByChoice,
    /// Only what the model can do without is given up: the failure may have been one slow answer.
    ByFailure,
}

/// What is wanted of a repository.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RepoKind {
    Model,
    Gguf,
    Adapter,
}

impl Repo {
    /// Settles the commit, with one request at most where the cache is current. Then either its config is in the
    /// cache, or the files are listed. They always are for GGUF, and never for an adapter.
    pub fn open(model: &str, revision: &str, kind: RepoKind, settings: &HubSettings) -> Result<Repo, Error> {
        if !names::is_contained(revision) {
            return Err(Error::BadInput(format!("{revision:?} is no revision; give a branch, a tag or a commit")));
        }
        let (cache, remote) = (RepoCache::new(&settings.cache, model), Remote::new(model, settings)?);
        let (wants_gguf, is_adapter) = (kind == RepoKind::Gguf, kind == RepoKind::Adapter);
        let config = if is_adapter { ADAPTER_CONFIG } else { CONFIG };
        let has_gguf = |commit: &str| !is_adapter && cache.files(commit).iter().any(|name| is_gguf(name));
        let is_mistral = |commit: &str| !is_adapter && mistral::is_only_format(&cache.files(commit));
        let cached = cache
            .commit(revision)
            .filter(|commit| cache.file(commit, config).is_some() || has_gguf(commit) || is_mistral(commit));
        let from_cache = |commit: String| {
            let listing = (wants_gguf || has_gguf(&commit) || is_mistral(&commit)).then(|| cache.files(&commit));
            (commit, listing)
        };
        // A repository of GGUF files may have a config too, but then it says GGUF in its name.
        let says_gguf = !is_adapter && model.to_lowercase().contains("gguf");
        let lists =
            wants_gguf || says_gguf || cached.as_deref().is_some_and(|commit| has_gguf(commit) || is_mistral(commit));
        let ((commit, listing), reached, offline) = match cached {
            Some(commit) if settings.offline => (from_cache(commit), false, Offline::ByChoice.into()),
            None if settings.offline => return Err(not_cached(&format!("{model} at {revision:?}"), &cache)),
            Some(commit) if commit == revision && !lists => (from_cache(commit), false, OnceLock::new()),
            Some(commit) => match resolve(&remote, &cache, revision, config, lists, Effort::Hurried) {
                Ok(newest) => (newest, true, OnceLock::new()),
                Err(error) => (from_cache(commit), false, fall_back(model, &error).into()),
            },
            None => (resolve(&remote, &cache, revision, config, lists, Effort::Persistent)?, true, OnceLock::new()),
        };
        let (model, revision) = (model.into(), revision.into());
        let repo = Repo { model, revision, commit, cache, remote, reached, offline, listing };
        if repo.cache.commit(&repo.revision).is_none() {
            repo.remember_revision();
        }
        Ok(repo)
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    /// Empty, unless the repository may hold GGUF, or only Mistral's format.
    pub fn listing(&self) -> &[String] {
        self.listing.as_deref().unwrap_or_default()
    }

    pub fn is_offline(&self) -> bool {
        self.offline.get().is_some()
    }

    pub fn cached(&self, name: &str) -> Option<PathBuf> {
        self.cache.file(&self.commit, name)
    }

    pub fn files(&self, names: &[&str]) -> Result<Vec<PathBuf>, Error> {
        let lacking = names.iter().filter(|name| self.cached(name).is_none());
        let lacking = lacking.map(|name| self.insist(name)?.ok_or_else(|| self.absent(name)));
        let lacking = lacking.collect::<Result<Vec<_>, _>>()?;
        if !lacking.is_empty() {
            download(&self.remote, &self.cache, &lacking)?;
        }
        names.iter().map(|name| self.cached(name).ok_or_else(|| self.absent(name))).collect()
    }

    /// For a file that may be absent, but only if another takes its place.
    pub fn alternative_file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        if let Some(path) = self.cached(name) {
            return Ok(Some(path));
        }
        let Some(file) = self.insist(name)? else { return Ok(None) };
        Ok(download(&self.remote, &self.cache, &[file])?.pop())
    }

    pub fn optional_file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        let cached = self.cached(name);
        if cached.is_some() || self.offline.get().is_some() || self.cache.is_marked_absent(&self.commit, name) {
            return Ok(cached);
        }
        match self.remote.find(&self.commit, name, if self.reached { Effort::Persistent } else { Effort::Hurried }) {
            Ok(Presence::Found(file)) => return Ok(download(&self.remote, &self.cache, &[file])?.pop()),
            Ok(Presence::Absent) => dispensable(self.cache.mark_absent(&self.commit, name)),
            Ok(Presence::Unconfirmed) => {}
            Err(error) if self.reached => return Err(error),
            Err(error) => _ = self.offline.get_or_init(|| fall_back(&self.model, &error)),
        }
        Ok(None)
    }

    /// For a file whose absence changes the answers. A cache that transformers filled may lack it, though the model has it.
    pub fn likely_file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        let found = self.optional_file(name)?;
        if found.is_none() && self.is_offline() && !self.cache.is_marked_absent(&self.commit, name) {
            tracing::warn!(
                "the cache does not say whether {} has a {name}; if it has, the answers may be wrong, so start it \
                 once with the Hub in reach",
                self.model
            );
        }
        Ok(found)
    }

    /// For a file that few models have. It asks once, and a failure changes nothing else.
    pub fn unlikely_file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        let cached = self.cached(name);
        if cached.is_some() || self.offline.get().is_some() || self.cache.is_marked_absent(&self.commit, name) {
            return Ok(cached);
        }
        match self.remote.find(&self.commit, name, Effort::Hurried) {
            Ok(Presence::Found(file)) => return Ok(download(&self.remote, &self.cache, &[file])?.pop()),
            Ok(Presence::Absent) => dispensable(self.cache.mark_absent(&self.commit, name)),
            Ok(Presence::Unconfirmed) => {}
            Err(error) => tracing::warn!("assuming that {} has no {name}: {}", self.model, cause_of(&error)),
        }
        Ok(None)
    }

    /// A safetensors file's header, without the rest of the file. `None` if the model has no such file.
    pub fn header(&self, name: &str) -> Result<Option<SafetensorsHeader>, Error> {
        if let Some(path) = self.cached(name) {
            return Ok(Some(header::open(&path)?.0));
        }
        let Some(file) = self.insist(name)? else { return Ok(None) };
        let mut start = self.remote.first_bytes(&file, HEADER_GUESS_BYTES)?;
        let length = start.first_chunk().map_or(0, |length| u64::from_le_bytes(*length));
        if (HEADER_GUESS_BYTES - header::LENGTH_BYTES..=header::HEADER_BYTES_MAX).contains(&length) {
            start = self.remote.first_bytes(&file, header::LENGTH_BYTES + length)?;
        }
        header::read_from(&start[..], file.bytes, Path::new(name)).map(Some)
    }

    /// A file from some byte on, and the length of all of it. `None` if the model has no such file.
    pub fn stream(&self, name: &str, start: u64) -> Result<Option<(RangeReader<'_>, u64)>, Error> {
        Ok(self.insist(name)?.map(|file| {
            let bytes = file.bytes;
            (RangeReader::new(&self.remote, file, start), bytes)
        }))
    }

    /// A revision moves on only once its new weights are here, so that the cache never stops working offline.
    pub fn remember_revision(&self) {
        if self.reached && self.cache.commit(&self.revision).as_ref() != Some(&self.commit) {
            dispensable(self.cache.set_commit(&self.revision, &self.commit));
        }
    }

    pub fn absent(&self, name: &str) -> Error {
        match self.offline.get() {
            Some(Offline::ByChoice) => not_cached(&format!("{name} of {}", self.model), &self.cache),
            _ => self.remote.absent(&self.commit, name),
        }
    }

    /// Asks even for a file that is marked absent, and even if the Hub seemed out of reach.
    fn insist(&self, name: &str) -> Result<Option<RemoteFile>, Error> {
        match self.offline.get() {
            Some(Offline::ByChoice) => Ok(None),
            _ => Ok(self.remote.find(&self.commit, name, Effort::Persistent)?.file()),
        }
    }
}

/// The commit, and its files if it `lists` them or has only GGUF. Otherwise it fetches the config too, so that a cache
/// that cannot take a new commit keeps to its old one.
fn resolve(
    remote: &Remote,
    cache: &RepoCache,
    revision: &str,
    config: &str,
    lists: bool,
    effort: Effort,
) -> Result<(String, Option<Vec<String>>), Error> {
    if lists {
        return remote.listing(revision, effort).map(|(commit, files)| (commit, Some(files)));
    }
    let commit =
        if names::is_commit(revision) { Some(revision.into()) } else { remote.resolve(revision, config, effort)? };
    if let Some(commit) = commit {
        if cache.file(&commit, config).is_some() {
            return Ok((commit, None));
        }
        if let Some(config) = remote.find(&commit, config, Effort::Persistent)?.file() {
            return download(remote, cache, &[config]).map(|_| (commit, None));
        }
    }
    if config == ADAPTER_CONFIG {
        return Err(remote.unknown(revision, config));
    }
    match remote.listing(revision, Effort::Hurried) {
        Ok((commit, files)) if files.iter().any(|name| is_gguf(name)) || mistral::is_only_format(&files) => {
            Ok((commit, Some(files)))
        }
        Ok((_, files)) => Err(remote.lacks(CONFIG, &files)),
        Err(_) => Err(remote.unknown(revision, CONFIG)),
    }
}

fn fall_back(model: &str, error: &Error) -> Offline {
    tracing::warn!("using the cached copy of {model}: {}", cause_of(error));
    Offline::ByFailure
}

fn cause_of(error: &Error) -> String {
    let reason = error.to_string();
    reason.split_once("; ").map_or(&*reason, |(cause, _cure)| cause).to_owned()
}

fn not_cached(what: &str, cache: &RepoCache) -> Error {
    Error::BadInput(format!(
        "{what} is not in the cache at {}, and HF_HUB_OFFLINE is set; \
         unset it for one run, or give a folder that holds the model",
        cache.folder().display()
    ))
}

/// A read-only cache works without these records; it only asks the Hub more often.
fn dispensable(recorded: Result<(), Error>) {
    if let Err(error) = recorded {
        tracing::debug!("{error}");
    }
}
