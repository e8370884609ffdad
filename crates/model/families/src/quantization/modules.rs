//! The lists of modules in a `quantization_config`.

use std::collections::HashSet;

use regex_lite::Regex;

/// Compiling more would take longer than a plan may.
const PATTERNS_MAX: usize = 1024;

/// Modules by a run of the parts of their names, by a pattern with `*`, or by `re:` and an expression.
#[derive(Clone, Debug, Default)]
pub(super) struct Modules {
    names: HashSet<String>,
    patterns: Vec<Regex>,
    /// The first entry that could not be used.
    pub unread: Option<String>,
}

impl Modules {
    pub fn new(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut modules = Self::default();
        entries.into_iter().for_each(|entry| modules.add(entry.as_ref()));
        modules
    }

    pub fn add(&mut self, entry: &str) {
        // Python's `\Z` is the end of the text.
        let expression = match entry.strip_prefix("re:") {
            Some(expression) => format!("^(?:{})", unnested(expression).replace(r"\Z", "$")),
            None if entry.contains('*') => {
                format!(r"^{}(\.|$)", regex_lite::escape(&unnested(entry)).replace(r"\*", ".*"))
            }
            None => {
                self.names.insert(unnested(entry).trim_matches('.').into());
                return;
            }
        };
        match (self.patterns.len() < PATTERNS_MAX).then(|| Regex::new(&expression)) {
            Some(Ok(pattern)) => self.patterns.push(pattern),
            _ => _ = self.unread.get_or_insert_with(|| entry.into()),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.patterns.is_empty()
    }

    pub fn contains(&self, module: &str) -> bool {
        let name = &unnested(module);
        let dots = || name.match_indices('.').map(|(at, _)| at);
        let mut runs = [0].into_iter().chain(dots().map(|at| at + 1)).flat_map(|start| {
            dots().chain([name.len()]).filter(move |&end| end > start).map(move |end| &name[start..end])
        });
        let matches = |name: &str| self.patterns.iter().any(|pattern| pattern.is_match(name));
        (!self.names.is_empty() && runs.any(|run| self.names.contains(run)))
            || matches(name)
            || (name != module && matches(module))
    }
}

/// A multimodal checkpoint nests its language model, under one of several names.
fn unnested(name: &str) -> String {
    let name = name.replace("language_model.model.", "model.").replace("model.language_model.", "model.");
    name.replace("language_model.lm_head", "lm_head")
}
