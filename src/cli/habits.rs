//! The commands and flags of Ollama, llama.cpp and SGLang. None is obeyed, and the refusal gives our equivalent.

use std::path::Path;

use plimsoll_vllm_forecast::shell_words;

use self::Equivalent::{Chat, Context, Dropped, File, Flag, Layers, Model, Sampling, Switch};
use super::foreign::{self, Foreign};
use super::spelling::is_known;

#[derive(Clone, Copy)]
enum Equivalent {
    Model,
    /// A file in the model's repository.
    File,
    Flag(&'static str),
    /// A flag that only `chat` has.
    Chat(&'static str),
    /// A key of the generation config.
    Sampling(&'static str),
    Context,
    Layers,
    /// A flag with a value, and what we do in its place.
    Dropped(&'static str),
    /// One that asks for what we do anyway, or for nothing that we have.
    Switch,
}

const FLAGS: &[(&[&str], Equivalent)] = &[
    (&["-m", "-hf", "-hfr", "--hf-repo", "--model-path"], Model),
    (&["-hff", "--hf-file"], File),
    (&["-c", "--ctx-size", "--context-length"], Context),
    (&["-ngl", "--gpu-layers", "--n-gpu-layers"], Layers),
    (&["-t"], Flag("--threads")),
    (&["-s"], Flag("--seed")),
    (&["-a", "--alias"], Flag("--served-model-name")),
    (&["-np", "--parallel", "--max-running-requests"], Flag("--max-num-seqs")),
    (&["-b", "--batch-size", "-ub", "--ubatch-size"], Flag("--max-num-batched-tokens")),
    (&["-md", "--model-draft", "-hfd"], Flag("--spec-model")),
    (&["--tp", "--tp-size"], Flag("--tensor-parallel-size")),
    (&["--mem-fraction-static"], Flag("--gpu-memory-utilization")),
    (&["--chat-template-file"], Flag("--chat-template")),
    (&["--chat-template-kwargs"], Flag("--default-chat-template-kwargs")),
    (&["-sys", "--system-prompt"], Chat("--system")),
    (&["--temp"], Sampling("temperature")),
    (&["--top-p"], Sampling("top_p")),
    (&["--top-k"], Sampling("top_k")),
    (&["--min-p"], Sampling("min_p")),
    (&["--repeat-penalty"], Sampling("repetition_penalty")),
    (&["-n", "--predict", "--n-predict"], Sampling("max_new_tokens")),
    (&["-ctk", "-ctv", "--cache-type-k", "--cache-type-v"], Dropped("--kv-cache-dtype fp8 halves the cache")),
    (&["-ts", "--tensor-split", "-sm", "--split-mode"], Dropped("-tp N splits a model evenly over N GPUs")),
    (&["-hft", "--hf-token"], Dropped("the token is read from HF_TOKEN")),
    (&["-fa", "--flash-attn", "--jinja", "--no-mmap", "--mlock", "-cb", "--cont-batching", "--metrics"], Switch),
    (&["-i", "-cnv", "--embedding", "--embeddings", "--rerank", "--reranking"], Switch),
    (&["--verbose", "--nowordwrap", "--no-warmup"], Switch),
];
/// vLLM has these too, so alone they show no other tool.
const ALSO_VLLMS: [&str; 2] = ["-n", "--hf-token"];
const SECRETS: [&str; 3] = ["--api-key", "--operator-key", "--hf-token"];

/// For a command line that we refuse. `None` if it shows no other tool's habit.
pub fn advice(words: &[String]) -> Option<String> {
    let (first, rest) = words.split_first()?;
    let fixed = |advice: &str| Some(format!("Plimsoll has no `{first}` command. {advice}"));
    let (command, rest, lead) = match first.as_str() {
        "serve" | "chat" | "plan" => (first.as_str(), rest, None),
        "run" => ("chat", rest, Some("Its terminal chat is `chat`.")),
        "pull" | "download" => ("chat", rest, Some("`chat` and `serve` download a model when they first need it.")),
        "show" => ("plan", rest, Some("`plan` shows what a model takes.")),
        "start" | "server" => ("serve", rest, Some("Its server is `serve`.")),
        "list" | "ls" => return fixed("To list what is downloaded, run:\n\n  plimsoll models"),
        "ps" => return fixed("To see what a server holds, run:\n\n  curl http://127.0.0.1:8000/v1/models"),
        "stop" => return fixed("Ctrl-C stops `plimsoll serve` at once, and SIGTERM lets open requests finish first."),
        "rm" => {
            return fixed("Models are in Hugging Face's cache, from which `hf cache rm model/OWNER/NAME` removes one.");
        }
        "create" | "cp" | "push" => {
            return fixed("It serves a folder or a GGUF file as it is, and --config FILE keeps a model's flags.");
        }
        flag if flag.starts_with('-') => {
            (if words.iter().any(|word| word == "-p") { "chat" } else { "serve" }, words, None)
        }
        _ => return None,
    };
    let mut line = OurLine::new(command, rest, lead.is_some());
    if matches!(first.as_str(), "pull" | "download") && line.model.take_if(|it| it.starts_with("ollama:")).is_some() {
        line.notes = vec!["Ollama's names cannot be downloaded; add a Hugging Face id, such as owner/name:Q4_K_M, or take the default".into()];
    }
    if lead.is_none() && !line.has_habit {
        return None;
    }
    let lead = lead.and_then(fixed).unwrap_or_else(|| "these flags are another tool's.".into());
    let notes = String::from_iter(line.notes.iter().map(|note| format!("\n  {note}")));
    let command =
        shell_words(&[vec!["plimsoll".into(), command.into()], Vec::from_iter(line.model), line.flags].concat());
    // No quoting keeps a control character from a terminal.
    let command = if command.contains(char::is_control) { String::new() } else { format!("\nRun:\n\n  {command}") };
    Some(format!("{lead}{notes}{command}"))
}

#[derive(Default)]
struct OurLine {
    model: Option<String>,
    flags: Vec<String>,
    notes: Vec<String>,
    has_habit: bool,
}

impl OurLine {
    fn new(command: &str, words: &[String], is_ollama: bool) -> Self {
        let (mut line, mut file, mut words) = (Self::default(), None, words.iter().peekable());
        let is_value = |word: &&String| !word.starts_with('-');
        // An unset variable leaves a flag with no value, and a key that follows must not be taken for plain words.
        let may_be_value = |word: &&String| !word.starts_with("--") && *word != "-hft";
        let is_switch =
            |word: &&String| FLAGS.iter().any(|(names, it)| matches!(it, Switch) && names.contains(&&***word));
        while is_ollama && words.next_if(is_switch).is_some() {}
        let ours = super::definition().find_subcommand(command).expect("it is one of ours").clone();
        let ours = ours.clone().args(foreign::lacking(&ours).iter().map(Foreign::arg));
        line.model = words.next_if(is_value).cloned();
        if is_ollama {
            line.name_ollamas_model();
            while words.next_if(is_switch).is_some() {}
            let prompt = Vec::from_iter(std::iter::from_fn(|| words.next_if(is_value).cloned())).join(" ");
            if command == "chat" && !prompt.is_empty() {
                line.flags.extend(["-p".into(), prompt]);
            }
        }
        let mut has_dropped = false;
        while let Some(word) = words.next() {
            let (name, attached) = word.split_once('=').map_or((&**word, None), |(name, value)| (name, Some(value)));
            match FLAGS.iter().find(|(names, _)| names.contains(&name)) {
                Some((_, Switch)) => {
                    words.next_if(|word| ["on", "off", "auto"].contains(&word.as_str()));
                    line.has_habit = true;
                    line.notes.push(format!("{name} is not needed"));
                }
                Some(&(_, equivalent)) => {
                    let value = attached.or_else(|| words.next_if(may_be_value).map(String::as_str)).unwrap_or("VALUE");
                    line.has_habit |= !ALSO_VLLMS.contains(&name);
                    let ours = line.take(command == "chat", equivalent, value, &mut file);
                    line.notes.push(format!("{name}: {ours}"));
                }
                // An error ends up in logs, and in reports of bugs.
                None if name.len() > 4 && SECRETS.iter().any(|flag| flag.starts_with(&name.replace('_', "-"))) => {
                    words.next_if(|word| attached.is_none() && may_be_value(word));
                    while words.next_if(is_value).is_some() {
                        has_dropped = true;
                    }
                    line.flags.extend([name.into(), "YOUR_KEY".into()]);
                }
                None if ["-p", "--prompt", "--system"].contains(&word.as_str()) => {
                    line.flags.extend([word].into_iter().chain(words.next_if(may_be_value)).cloned());
                }
                // Its value may be a key too.
                None if name.starts_with('-') && name.parse::<f64>().is_err() && !is_known(&ours, name) => {
                    while words.next_if(is_value).is_some() {
                        has_dropped = true;
                    }
                    line.notes
                        .push(format!("{} is unknown, and is left out with the words after it", name.escape_debug()));
                }
                None => line.flags.push(word.clone()),
            }
        }
        if has_dropped && !line.has_model_among_flags(ours) {
            // One of those words may have been the model, and without any the default would be downloaded.
            line.model.get_or_insert_with(|| "MODEL".into());
        }
        if let (Some(model), Some(file)) = (&mut line.model, file) {
            *model = format!("{}/{file}", model.split(':').next().unwrap_or_default());
        }
        line
    }

    fn has_model_among_flags(&self, ours: clap::Command) -> bool {
        let positionals = Vec::from_iter(ours.get_positionals().map(|arg| arg.get_id().clone()));
        let read = ours.no_binary_name(true).ignore_errors(true).try_get_matches_from(&self.flags);
        self.flags.iter().any(|word| word.split('=').next() == Some("--model"))
            || read.is_ok_and(|read| positionals.iter().any(|id| read.contains_id(id.as_str())))
    }

    fn name_ollamas_model(&mut self) {
        let is_ollamas =
            |name: &&mut String| !name.contains('/') && !name.starts_with("ollama:") && !Path::new(name).exists();
        if let Some(name) = self.model.as_mut().filter(is_ollamas).filter(|name| !name.ends_with(".gguf")) {
            name.insert_str(0, "ollama:");
            self.notes.push(
                "ollama:NAME is a model that Ollama has pulled; others have a Hugging Face id, owner/name".into(),
            );
        }
    }

    /// Says what became of the flag.
    fn take(&mut self, is_chat: bool, equivalent: Equivalent, value: &str, file: &mut Option<String>) -> String {
        let (flag, value) = match equivalent {
            Model | File => {
                *(if matches!(equivalent, Model) { &mut self.model } else { file }) = Some(value.into());
                return "the model follows the command, with no flag".into();
            }
            Layers if value == "0" => ("--device".into(), "cpu"),
            Layers => return "a GPU is taken where there is one, and holds every layer".into(),
            Dropped(instead) => return instead.into(),
            Switch => unreachable!("a switch has no value"),
            Context => ("--max-model-len".into(), if value == "0" { "auto" } else { value }),
            Chat(_) if !is_chat => return "send that in each request".into(),
            Flag(flag) | Chat(flag) => (flag.into(), value),
            Sampling("max_new_tokens") if value.starts_with('-') => return "answers have no limit by default".into(),
            Sampling("max_new_tokens") if is_chat => ("--max-tokens".into(), value),
            Sampling("temperature") if is_chat => ("--temperature".into(), value),
            Sampling(key) => (format!("--override-generation-config.{key}"), value),
        };
        self.flags.extend([flag.clone(), value.into()]);
        format!("write {flag}")
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use crate::cli::parse;

    fn parsed(line: &str) -> Result<(), clap::Error> {
        parse(line.split(' ').map(OsString::from)).map(drop)
    }

    fn refusal(line: &str) -> String {
        let error = parsed(&format!("plimsoll {line}")).unwrap_err();
        assert_eq!(error.exit_code(), 2, "{line}");
        error.to_string()
    }

    #[test]
    fn the_command_that_is_offered_is_one_that_we_take() {
        let cases = [
            ("run llama3.2:3b hello", "chat ollama:llama3.2:3b -p hello"),
            ("run hf.co/o/r:Q8_0 --temp 0.5", "chat hf.co/o/r:Q8_0 --temperature 0.5"),
            ("pull o/r", "chat o/r"),
            ("pull llama3.2", "chat"),
            ("run --verbose llama3.2 --keepalive 5m", "chat ollama:llama3.2"),
            (
                "serve m --api-keys a --HF_TOKEN=b -c 9 -tp 2 --max_num_seqs 3",
                "serve m --max-model-len 9 -tp 2 --max_num_seqs 3",
            ),
            ("serve m -c 9 --api-key -a", "serve m --max-model-len 9 --api-key YOUR_KEY"),
            ("run llama3.2 --verbose hello", "chat ollama:llama3.2 -p hello"),
            ("serve --no-webui m -c 9 --operator_key=a", "serve MODEL --max-model-len 9 --operator_key YOUR_KEY"),
            ("serve --model f.gguf -c 9 --threads-batch 8", "serve --model f.gguf --max-model-len 9"),
            ("serve --port 1 o/r -c 9 --foo 1", "serve --port 1 o/r --max-model-len 9"),
            ("serve --operator-key a o/r -c 9", "serve MODEL --operator-key YOUR_KEY --max-model-len 9"),
            ("serve m --api-keys=a b -c 9", "serve m --max-model-len 9"),
            ("list", "models"),
            ("serve -hf o/r:Q4_K_M", "serve o/r:Q4_K_M"),
            ("serve --port 1 -hff f.gguf --hf-repo=o/r", "serve o/r/f.gguf --port 1"),
            (
                "serve -m f.gguf -c 4096 -ngl -1 -fa on --jinja -np 4",
                "serve f.gguf --max-model-len 4096 --max-num-seqs 4",
            ),
            ("serve m -ngl 0 -c 0 -n -1", "serve m --device cpu --max-model-len auto"),
            ("serve m --top-k 4", "serve m --override-generation-config.top_k 4"),
            ("-m f.gguf -p -c -n 9 -sys brief", "chat f.gguf -p -c --max-tokens 9 --system brief"),
            ("serve m -t 2 --api_key a b --hf-token=c", "serve m --threads 2 --api_key YOUR_KEY"),
        ];
        for (theirs, ours) in cases {
            let (refusal, ours) = (refusal(theirs), format!("plimsoll {ours}"));
            assert_eq!(refusal.trim_end().lines().last().unwrap().trim(), ours, "{refusal}");
            parsed(&ours).unwrap();
        }
    }

    #[test]
    fn a_key_after_a_flag_that_lacks_its_value_is_not_shown() {
        for flag in ["-c", "-p", "--operator-key"] {
            for key in ["--api-key hush", "--api-key=hush", "--api-keys hush", "-hft hush"] {
                let refusal = refusal(&format!("serve m --jinja {flag} {key}"));
                assert!(refusal.contains("Run:") && !refusal.contains("hush"), "{refusal}");
            }
        }
    }

    #[test]
    fn a_users_words_stay_words() {
        assert!(refusal("run o/r $(a) b").contains("-p '$(a) b'"));
        let refusal = refusal("serve -m a\u{1b}[2J -c 9");
        assert!(refusal.contains("--max-model-len") && !refusal.contains("[2J"), "{refusal}");
    }

    #[test]
    fn other_mistakes_keep_their_own_errors() {
        assert!(refusal("serve -n 2").contains("--nnodes"));
        assert!(refusal("serv").contains("similar"));
        assert!(refusal("ps").contains("/v1/models"));
    }
}
