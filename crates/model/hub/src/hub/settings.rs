//! The variables that `huggingface_hub` reads, with its meanings.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::proxy::Proxies;
use crate::read_text;

const ENDPOINT: &str = "https://huggingface.co";
const TIMEOUT: Duration = Duration::from_secs(10);
/// People set these variables to years, to mean "be patient". A dead connection should still be noticed.
const TIMEOUT_MAX: Duration = Duration::from_secs(300);
const TOKEN_BYTES_MAX: u64 = 1 << 20;

/// How to reach the Hub, and where its cache lies. It is not `Debug`, since it holds the token.
pub struct HubSettings {
    pub(crate) cache: PathBuf,
    pub(crate) endpoint: String,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
    pub(super) etag_timeout: Duration,
    pub(super) download_timeout: Duration,
    pub(super) proxies: Proxies,
    /// Where Ollama may keep its models.
    pub(crate) ollama_stores: Vec<PathBuf>,
}

impl HubSettings {
    pub fn from_env() -> HubSettings {
        HubSettings::from_variables(|name| env::var_os(name))
    }

    /// With a folder, that is the cache, whatever the variables say.
    pub fn with_cache(self, folder: Option<PathBuf>) -> HubSettings {
        HubSettings { cache: folder.unwrap_or(self.cache), ..self }
    }

    pub fn offline(self) -> HubSettings {
        HubSettings { offline: true, ..self }
    }

    /// Takes the variables from `lookup` in place of the environment.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> HubSettings {
        let value = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| value(name).map(|value| value.to_string_lossy().trim().to_owned());
        let user_home = value("HOME").map(PathBuf::from).or_else(env::home_dir).unwrap_or_default();
        // No shell expands the tilde in a service file or a Dockerfile.
        let path = |name: &str| {
            let path = PathBuf::from(value(name)?);
            Some(path.strip_prefix("~").map_or(path.clone(), |rest| user_home.join(rest)))
        };
        let timeout = |name: &str| {
            let seconds = text(name).and_then(|text| text.parse::<f64>().ok()).filter(|&seconds| seconds >= 0.001);
            seconds.map_or(TIMEOUT, |seconds| Duration::from_secs_f64(seconds.min(TIMEOUT_MAX.as_secs_f64())))
        };
        let is_on = |value: String| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true");

        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user_home.join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).filter(|token| !token.is_empty());
        let token = token.or_else(|| Some(read_text(&token_file, TOKEN_BYTES_MAX).ok()?.trim().to_owned()));
        let is_anonymous = text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on);
        HubSettings {
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or(ENDPOINT).trim_end_matches('/').to_owned(),
            token: token.filter(|token| !token.is_empty() && !is_anonymous),
            offline: text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE")).is_some_and(is_on),
            etag_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
            ollama_stores: match path("OLLAMA_MODELS") {
                Some(store) => vec![store],
                None => vec![user_home.join(".ollama/models"), "/usr/share/ollama/.ollama/models".into()],
            },
            proxies: Proxies::new(|name| Some(lookup(name)?.to_string_lossy().trim().to_owned())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(variables: &[(&str, &str)]) -> HubSettings {
        HubSettings::from_variables(|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())
        })
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let variables = [
            ("HOME", "/u"),
            ("HF_HOME", ""),
            ("XDG_CACHE_HOME", "/x"),
            ("HUGGINGFACE_HUB_CACHE", "/old"),
            ("HF_HUB_CACHE", "~/c"),
        ];
        let caches = ["/u/.cache/huggingface/hub", "/u/.cache/huggingface/hub", "/x/huggingface/hub", "/old", "/u/c"];
        for (last, cache) in caches.into_iter().enumerate() {
            assert_eq!(settings(&variables[..=last]).cache, PathBuf::from(cache));
        }
    }

    #[test]
    fn the_token_comes_from_either_variable_or_from_a_file() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("token"), "\u{feff}saved\r\n").unwrap();
        let variables = [
            ("HF_HOME", home.path().to_str().unwrap()),
            ("HUGGING_FACE_HUB_TOKEN", "older"),
            ("HF_TOKEN", "newer"),
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ];
        for (last, token) in [Some("saved"), Some("older"), Some("newer"), None].into_iter().enumerate() {
            assert_eq!(settings(&variables[..=last]).token.as_deref(), token);
        }
    }

    #[test]
    fn absurd_timeouts_are_tamed() {
        for (value, seconds) in
            [("2", 2), ("1500000000", 300), ("inf", 300), ("nan", 10), ("-1", 10), ("0", 10), ("x", 10)]
        {
            assert_eq!(settings(&[("HOME", "/u"), ("HF_HUB_ETAG_TIMEOUT", value)]).etag_timeout.as_secs(), seconds);
        }
    }
}
