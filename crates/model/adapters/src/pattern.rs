//! `rank_pattern` and `alpha_pattern`: the first key that matches the end of a module's name gives its value.

use regex_lite::RegexBuilder;
use serde_json::Value;

/// These bound the time that matching takes. Keys that are only names, of which there may be one for each module, are
/// not counted.
const REGEXES_MAX: usize = 64;
const REGEX_BYTES_MAX: usize = 32 << 10;
pub(crate) const MATCHING_BYTES: u64 = 8 * REGEX_BYTES_MAX as u64;

/// The value for each of `modules`, from the pattern called `name`.
pub(crate) fn values(name: &str, pattern: &Value, modules: &[&str], default: f64) -> Result<Vec<f64>, String> {
    let fault = |what: &str| format!("`{name}` in adapter_config.json {what}; correct it, or save the adapter again");
    if !pattern.is_object() && !pattern.is_null() {
        return Err(fault("is not a mapping"));
    }
    let (mut found, mut regexes) = (vec![None; modules.len()], 0);
    for (key, value) in pattern.as_object().into_iter().flatten() {
        let value = value.as_f64().ok_or_else(|| fault(&format!("has no number for {key:?}")))?;
        let regex = match is_name(key) {
            true => None,
            false if regexes == REGEXES_MAX => {
                return Err(fault(&format!("has over {REGEXES_MAX} regular expressions")));
            }
            false => {
                regexes += 1;
                let built = RegexBuilder::new(&format!(r"^(.*\.)?({key})$")).size_limit(REGEX_BYTES_MAX).build();
                Some(built.map_err(|error| fault(&format!("has the key {key:?}, which cannot be used: {error}")))?)
            }
        };
        for (found, module) in found.iter_mut().zip(modules).filter(|(found, _)| found.is_none()) {
            let matches = regex.as_ref().map_or_else(|| matches_name(key, module), |regex| regex.is_match(module));
            *found = matches.then_some(value);
        }
    }
    Ok(found.into_iter().map(|value| value.unwrap_or(default)).collect())
}

fn is_name(key: &str) -> bool {
    let key = key.strip_prefix('^').unwrap_or(key);
    key.split(r"\.").all(|part| part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte)))
}

/// As its regular expression would, in which a bare dot is any character.
fn matches_name(key: &str, module: &str) -> bool {
    let (mut rest, mut key) = (module.as_bytes(), key.as_bytes());
    loop {
        (key, rest) = match (key, rest) {
            ([], []) | ([], [.., b'.']) | ([b'^'], []) => return true,
            ([key @ .., b'\\', b'.'], [rest @ .., b'.']) => (key, rest),
            ([.., b'\\', b'.'], _) => return false,
            ([key @ .., wanted], [rest @ .., byte]) if wanted == byte || *wanted == b'.' => (key, rest),
            _ => return false,
        };
    }
}
