//! The ways to name a repository on the Hub, and a GGUF file in it.

use std::path::Path;

use crate::gguf::names::is_gguf;
use crate::names::is_hub_id;

const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Address<'a> {
    pub repo: &'a str,
    pub revision: Option<String>,
    /// A GGUF file's path, or its tag.
    pub wanted: Option<String>,
}

impl<'a> Address<'a> {
    /// `owner/name`, with `:TAG` or `/FILE.gguf`, or a page of the Hub. `endpoint` may stand for the Hub's own host.
    pub fn parse(model: &'a str, endpoint: &str) -> Option<Self> {
        let Some(page) = page(model, endpoint) else { return Self::of_id(model) };
        let page = page.split('#').next().unwrap_or_default();
        let (path, query) = page.split_once('?').unwrap_or((page, ""));
        let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info=")).map(unescaped);
        let shown = shown.filter(|path| is_own_model(path));
        let path = path.trim_end_matches('/');
        match Vec::from_iter(path.splitn(5, '/'))[..] {
            [
                owner,
                name,
                view @ ("blob" | "resolve" | "raw" | "tree" | "commit" | "commits"),
                revision,
                ref inner @ ..,
            ] => {
                let (repo, inner) = (&path[..owner.len() + 1 + name.len()], inner.first().map(|it| unescaped(it)));
                let wanted = inner.filter(|path| view == "tree" || is_own_model(path));
                is_hub_id(repo).then(|| Self { repo, revision: Some(unescaped(revision)), wanted: shown.or(wanted) })
            }
            [owner, name, "discussions", ..] => Self::of_id(&path[..owner.len() + 1 + name.len()]),
            _ => Self::of_id(path).map(|address| Self { wanted: shown.or(address.wanted), ..address }),
        }
    }

    fn of_id(model: &'a str) -> Option<Self> {
        let (repo, wanted) = match (model.split_once(':'), model.match_indices('/').nth(1)) {
            (Some((repo, tag)), _) if repo.contains('/') && !tag.is_empty() => (repo, Some(tag)),
            (None, Some((at, _))) if is_gguf(model) => (&model[..at], Some(&model[at + 1..])),
            _ if is_gguf(model) || model.to_lowercase().ends_with(".json") => return None,
            _ => (model, None),
        };
        is_hub_id(repo).then(|| Self { repo, revision: None, wanted: wanted.map(str::to_owned) })
    }
}

/// What follows the host, in an address on the Hub.
pub(crate) fn page<'a>(model: &'a str, endpoint: &str) -> Option<&'a str> {
    let bare = model.strip_prefix("https://").or(model.strip_prefix("http://")).unwrap_or(model);
    let on_hub = HOSTS.iter().find_map(|host| bare.strip_prefix(host));
    on_hub.or_else(|| model.strip_prefix(endpoint)?.strip_prefix('/'))
}

/// A page's address as the id that it stands for, so that clients need not spell the address. Any other name stays.
pub fn plain_name(model: &str) -> &str {
    match Address::parse(model, "https://huggingface.co") {
        Some(Address { repo, revision, wanted: None })
            if revision.as_ref().is_none_or(|it| it == "main")
                && ![model, repo].iter().any(|it| Path::new(it).exists()) =>
        {
            repo
        }
        _ => model,
    }
}

/// A config, a README or a shard at the top stands for the whole repository. A file in a folder may be another model's.
fn is_own_model(path: &str) -> bool {
    is_gguf(path) || path.contains('/')
}

fn unescaped(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_names_the_repository_the_revision_and_the_file() {
        let cases = [
            ("o/r", None, None),
            ("o/r:Q4_K_M", None, Some("Q4_K_M")),
            ("o/r/q/f.gguf", None, Some("q/f.gguf")),
            ("hf.co/o/r:q8_0", None, Some("q8_0")),
            ("https://huggingface.co/o/r/", None, None),
            ("https://huggingface.co/o/r?show_file_info=q%2Ff.gguf", None, Some("q/f.gguf")),
            ("https://huggingface.co/o/r/tree/main/Q6_K#top", Some("main"), Some("Q6_K")),
            ("https://huggingface.co/o/r/blob/refs%2Fpr%2F1/a%20b.gguf", Some("refs/pr/1"), Some("a b.gguf")),
            ("https://huggingface.co/o/r?library=transformers", None, None),
            ("huggingface.co/o/r/discussions/3", None, None),
            ("https://hf.co/o/r/tree/v1?show_file_info=model.safetensors", Some("v1"), None),
            ("https://huggingface.co/o/r/blob/main/config.json", Some("main"), None),
            ("https://huggingface.co/o/r/resolve/v1/model.safetensors?download=true", Some("v1"), None),
            ("http://mirror/o/r/resolve/v1/q/f.gguf?download=true", Some("v1"), Some("q/f.gguf")),
        ];
        for (model, revision, wanted) in cases {
            let expected = Address { repo: "o/r", revision: revision.map(Into::into), wanted: wanted.map(Into::into) };
            assert_eq!(Address::parse(model, "http://mirror"), Some(expected), "{model}");
        }
        for model in ["f.gguf", "models/f.gguf", "./a/f.gguf", "/a/b/f.gguf", "https://else/o/r/f.gguf", "llama3:8b"] {
            assert_eq!(Address::parse(model, "http://mirror"), None, "{model}");
        }
    }

    #[test]
    fn only_an_address_that_says_no_more_than_an_id_becomes_one() {
        for page in ["https://huggingface.co/o/r", "hf.co/o/r/tree/main", "https://hf.co/o/r/blob/main/README.md"] {
            assert_eq!(plain_name(page), "o/r");
        }
        for name in ["hf.co/o/r/tree/v1", "hf.co/o/r:Q8_0", "o/r", "./o/r", "o/config.json", "ollama:a:b"] {
            assert_eq!(plain_name(name), name);
        }
    }
}
