//! `plimsoll chat`: the engine in the terminal, or in a pipe.

mod attachment;
mod editor;
mod piped;
mod screen;
mod session;

use std::io::{self, IsTerminal};

use plimsoll_http::{GenerationConfig, Limits, Object};
use plimsoll_launch::{Launched, Target, launch};
use serde_json::json;

use self::session::ChatSession;
use crate::default_model::named_or_default;
use crate::failure::Failure;
use crate::flags::{Chat, Executor};
use crate::start::{self, ModelChoice};

/// For a model whose files give none. At OpenAI's default of 1, a small model talks nonsense.
const TEMPERATURE: f64 = 0.2;

pub fn chat(chat: &Chat) -> Result<(), Failure> {
    let Chat { model, prompt, image, system, engine: flags, .. } = chat;
    if flags.distributed_executor_backend == Executor::Mpi {
        return Err(Failure::bad_input("`chat` runs in one process; use `serve` for an MPI job"));
    }
    if let Some(path) = image.iter().find(|path| !path.exists()) {
        return Err(Failure::BadInput(format!("--image is {path:?}, which does not exist; give an image's file")));
    }
    let (sampling, is_typed) = (sampling(chat)?, io::stdin().is_terminal());
    let (mut options, interactive) = (start::options(flags), prompt.is_none() && is_typed);
    // One conversation has no use for a cache of several.
    options.settings.max_num_seqs.get_or_insert(1);
    let models = [ModelChoice::alone(named_or_default(model.as_deref(), flags, &mut options)?, flags, options)];
    let load_text = |targets: &[Target], limits: &[Limits]| {
        let mut texts = start::texts(&models, targets, limits)?;
        texts[0].override_defaults(&sampling);
        texts[0].fall_back_on_temperature(TEMPERATURE);
        Ok(texts)
    };
    let open = || start::open_all(&models)?.into_iter().map(require_generation).collect();
    let role = launch(options, open, |overview| start::announce(overview, interactive), load_text);
    let Launched::Leader(leader) = role? else { unreachable!("only an MPI job has followers") };
    let bytes_max = leader.models[0].limits.body_bytes();
    let (engine, front_end) = start::front_end(&models, flags, *leader)?;
    let mut session = ChatSession::new(front_end, system.as_deref(), interactive);
    let result = image.iter().try_for_each(|path| session.attach(path)).and_then(|()| match prompt {
        Some(prompt) if is_typed => session.answer(prompt),
        Some(prompt) => piped::with_prompt(io::stdin(), prompt, bytes_max).and_then(|turn| session.answer(&turn)),
        None if is_typed => editor::converse(&mut session),
        None => piped::converse(&mut session, io::stdin(), bytes_max),
    });
    engine.shutdown();
    result
}

fn sampling(&Chat { temperature, max_tokens, .. }: &Chat) -> Result<GenerationConfig, Failure> {
    let keys = [("temperature", temperature.map(|it| json!(it))), ("max_new_tokens", max_tokens.map(|it| json!(it)))];
    let keys = Object::from_iter(keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
    GenerationConfig::new(keys).map_err(Failure::BadInput)
}

fn require_generation(target: Target) -> Result<Target, Failure> {
    let Some(recipe) = &target.model.recipe else { return Ok(target) };
    Err(Failure::BadInput(format!(
        "{:?} generates no text. {} Start it with `plimsoll serve`, or choose a chat model",
        target.name,
        recipe.describe(target.model.graph.logits().width)
    )))
}
