use std::io::{self, BufRead, IsTerminal, Write};
use std::ops::ControlFlow;

use plimsoll_http::{FrontEnd, Message};
use plimsoll_launch::{Launched, Target, launch};

use crate::failure::{Failure, print, report, say};
use crate::flags::{Chat, Executor};
use crate::start;

pub fn chat(Chat { model, prompt, engine: flags }: &Chat) -> Result<(), Failure> {
    if flags.distributed_executor_backend == Executor::Mpi {
        return Err(Failure::bad_input("`chat` runs in one process; use `serve` for an MPI job"));
    }
    let (mut options, interactive) = (start::options(flags), prompt.is_none() && io::stdin().is_terminal());
    // One conversation has no use for a cache of several.
    options.settings.max_num_seqs.get_or_insert(1);
    let role = launch(
        options,
        || start::open(model, flags, options).and_then(require_generation),
        |overview| start::announce(overview, interactive),
        |target, limits| start::text(flags, target, limits),
    );
    let Launched::Leader(leader) = role? else { unreachable!("only an MPI job has followers") };
    let (engine, front_end) = start::front_end(model, flags, *leader);
    let mut conversation = ChatSession { front_end, messages: Vec::new() };
    let result = match prompt {
        Some(prompt) => conversation.answer(prompt),
        None => conversation.read_turns(interactive),
    };
    engine.shutdown();
    result
}

fn require_generation(target: Target) -> Result<Target, Failure> {
    let Some(recipe) = &target.model.recipe else { return Ok(target) };
    Err(Failure::BadInput(format!(
        "{:?} generates no text. {} Start it with `plimsoll serve`, or choose a chat model",
        target.name,
        recipe.describe(target.model.graph.logits().width)
    )))
}

struct ChatSession {
    front_end: FrontEnd,
    messages: Vec<Message>,
}

impl ChatSession {
    /// A turn for each line of standard input.
    fn read_turns(&mut self, interactive: bool) -> Result<(), Failure> {
        if interactive {
            say("Type a message. /clear forgets the conversation, and /exit or Ctrl-D ends it.");
        }
        let mut lines = io::stdin().lock().split(b'\n');
        loop {
            if interactive {
                print("\n> ")?;
            }
            let Some(line) = lines.next().transpose().map_err(Failure::failed)? else { return Ok(()) };
            match String::from_utf8_lossy(&line).trim() {
                "" => {}
                "/exit" => return Ok(()),
                "/clear" => self.messages.clear(),
                turn => match self.answer(turn) {
                    Err(mistake @ Failure::BadInput(_)) if interactive => _ = report(&mistake),
                    result => result?,
                },
            }
        }
    }

    /// Streams the answer, and forgets the oldest turns where the context needs the room.
    fn answer(&mut self, turn: &str) -> Result<(), Failure> {
        self.messages.push(Message { role: "user".into(), content: turn.into() });
        let (mut answer, mut forgotten) = (String::new(), 0);
        let stopped_by_length = loop {
            match self.front_end.chat(&self.messages[forgotten..], &mut |text| stream(text, &mut answer)) {
                Ok(stopped_by_length) => break stopped_by_length,
                Err(error) if error.is_context_too_long() && forgotten + 1 < self.messages.len() => forgotten += 2,
                Err(error) => {
                    self.messages.pop();
                    return Err(if error.is_context_too_long() {
                        Failure::bad_input(error)
                    } else {
                        Failure::failed(error)
                    });
                }
            }
        };
        print("\n")?;
        if forgotten > 0 {
            say("(The context is full, so the oldest turns are forgotten.)");
        }
        if stopped_by_length {
            say("(The answer ends at the limit of the context.)");
        }
        self.messages.drain(..forgotten);
        self.messages.push(Message { role: "assistant".into(), content: answer });
        Ok(())
    }
}

/// The model's text must not steer the terminal, so its control characters are left out there.
fn stream(text: &str, answer: &mut String) -> ControlFlow<()> {
    answer.push_str(text);
    let mut out = io::stdout().lock();
    let raw = !out.is_terminal();
    let shown: String = text.chars().filter(|&c| raw || !c.is_control() || c == '\n' || c == '\t').collect();
    match out.write_all(shown.as_bytes()).and_then(|()| out.flush()) {
        Ok(()) => ControlFlow::Continue(()),
        Err(_) => ControlFlow::Break(()),
    }
}
