//! The flags that say who may use the server.

use std::ffi::OsString;
use std::net::SocketAddr;

use clap::{ArgAction, Args};
use plimsoll_http::Access;

pub const KEY_FLAG: &str = "api-key";
pub const KEY_VARIABLE: &str = "VLLM_API_KEY";
const OPERATOR_VARIABLE: &str = "PLIMSOLL_OPERATOR_KEY";

#[derive(Debug, Args)]
#[command(next_help_heading = "Server")]
pub struct AccessFlags {
    /// Keys, one of which every request must carry, but for /health, /ping and the page's files; each has its own prefix cache [default: $VLLM_API_KEY]
    #[arg(long, value_name = "KEY", num_args = 1.., action = ArgAction::Set)]
    api_key: Vec<String>,
    /// The only key that may put the server to sleep, wake it, or load adapters [default: $PLIMSOLL_OPERATOR_KEY]
    #[arg(long, value_name = "KEY")]
    operator_key: Option<String>,
    /// The sites whose pages may call the server, or *; as words, or as one JSON list [default: none]
    #[arg(long, value_name = "ORIGIN", num_args = 1.., action = ArgAction::Set, value_parser = origins)]
    allowed_origins: Vec<Origins>,
    /// Log no line for each request
    #[arg(long, aliases = ["disable-uvicorn-access-log", "disable-log-requests"])]
    disable_access_log: bool,
}

#[derive(Clone, Debug)]
struct Origins(Vec<String>);

impl AccessFlags {
    /// Takes `variable` as the key where no flag gives one, and checks every key. No message quotes a key.
    pub fn settle_keys(&mut self, variable: Option<OsString>) -> Result<(), String> {
        let mut source = "--api-key";
        if let Some(key) = variable.filter(|_| self.api_key.is_empty()) {
            source = KEY_VARIABLE;
            self.api_key.push(key.to_string_lossy().into_owned());
        }
        let from_variable = || Some(std::env::var_os(OPERATOR_VARIABLE)?.to_string_lossy().into_owned());
        let operators = if self.operator_key.is_some() { "--operator-key" } else { OPERATOR_VARIABLE };
        self.operator_key = self.operator_key.take().or_else(from_variable);
        let keys = self.api_key.iter_mut().map(|key| (key, source));
        for (key, source) in keys.chain(self.operator_key.as_mut().map(|key| (key, operators))) {
            *key = key.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}').to_owned();
            // An empty key usually comes from a variable or a secret that was never set.
            if key.is_empty() {
                return Err(format!("{source} must not be empty; give a key, or remove it to serve without one"));
            }
            if key.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER) {
                return Err(format!("{source} has a character that no request can send; give a key on one line"));
            }
        }
        Ok(())
    }

    pub fn access(&self) -> Access {
        Access {
            api_keys: self.api_key.clone(),
            operator_key: self.operator_key.clone(),
            allowed_origins: self.allowed_origins.iter().flat_map(|origins| origins.0.clone()).collect(),
            quiet: self.disable_access_log,
        }
    }

    /// The warning for a server that listens on `address`, if other machines can use it without a key.
    pub fn exposure(&self, address: SocketAddr) -> Option<String> {
        (self.api_key.is_empty() && !address.ip().to_canonical().is_loopback()).then(|| {
            format!(
                "listening on {address} with no API key, so anyone who can reach this machine can use the model; \
                 set {KEY_VARIABLE} or --api-key"
            )
        })
    }
}

fn origins(text: &str) -> Result<Origins, String> {
    let list: Vec<String> = match text.starts_with('[') {
        true => serde_json::from_str(text).map_err(|error| format!("write a JSON list of strings ({error})"))?,
        false => vec![text.to_owned()],
    };
    list.iter().map(|text| origin(text)).collect::<Result<_, _>>().map(Origins)
}

/// As a browser spells it: in lower case, and without the scheme's own port.
fn origin(text: &str) -> Result<String, String> {
    let text = text.trim_end_matches('/').to_lowercase();
    match text.split_once("://") {
        Some((_, site)) if site.contains(['/', '*', ',']) => {
            Err("write each origin as a word of its own, with no path and no wildcard inside it".into())
        }
        Some(("http", _)) => Ok(text.trim_end_matches(":80").to_owned()),
        Some(("https", _)) => Ok(text.trim_end_matches(":443").to_owned()),
        None if text != "*" => Err("write * or an origin with its scheme, such as https://example.com".into()),
        _ => Ok(text),
    }
}
