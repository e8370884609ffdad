//! The conversation so far, and the commands that act on it.

use std::ops::ControlFlow;

use plimsoll_http::{ChatEnd, FrontEnd, Message};

use super::screen::Screen;
use crate::failure::{Failure, say};

const HELP: &str = "\
/clear      Forget the conversation, and keep the system prompt
/bye        Leave; so do /exit and Ctrl-D
/help       Show this
Ctrl-C      Stop an answer, or drop what you have typed
Up, Ctrl-R  Recall or search earlier messages, which are never saved
\"\"\"         Start and end a message of several lines; a paste needs none";

/// Ours and Ollama's. Any other word with a slash, such as `/think` or `/etc`, may start a message.
const COMMANDS: [&str; 8] = ["/bye", "/exit", "/help", "/clear", "/set", "/show", "/load", "/save"];

pub struct ChatSession {
    front_end: FrontEnd,
    system: Option<Message>,
    /// A user's and the model's, in turn.
    turns: Vec<Message>,
    /// Otherwise Ctrl-C ends the program, as a script expects.
    is_interactive: bool,
}

impl ChatSession {
    pub fn new(front_end: FrontEnd, system: Option<&str>, is_interactive: bool) -> Self {
        Self { front_end, system: system.map(|text| message("system", text)), turns: Vec::new(), is_interactive }
    }

    /// A command, or a turn. It breaks when the user leaves.
    pub fn take(&mut self, line: &str) -> Result<ControlFlow<()>, Failure> {
        let is_command = |line: &str| {
            let (first, _) = line.split_once(' ').filter(|(first, _)| COMMANDS.contains(first)).unwrap_or((line, ""));
            first.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic))
        };
        match line.trim() {
            "" => {}
            "/bye" | "/exit" => return Ok(ControlFlow::Break(())),
            "/help" | "/?" => say(HELP),
            "/clear" => {
                self.turns.clear();
                if self.is_interactive {
                    say("(The conversation is forgotten.)");
                }
            }
            other if self.is_interactive && is_command(other) => say(format_args!("{other} is no command; try /help.")),
            // The first line of pasted code keeps its indent.
            turn if turn.contains('\n') => self.answer(line.trim_start_matches('\n').trim_end())?,
            turn => self.answer(turn)?,
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Streams the answer, and forgets the oldest turns where the context needs the room.
    pub fn answer(&mut self, turn: &str) -> Result<(), Failure> {
        let (question, mut screen, mut forgotten) = (message("user", turn), Screen::default(), 0);
        let end = loop {
            let messages = Vec::from_iter(self.system.iter().chain(&self.turns[forgotten..]).chain([&question]));
            match self.front_end.chat(&messages, self.is_interactive, &mut |piece| screen.show(piece)) {
                Ok(end) => break end,
                Err(error) if !error.is_context_too_long() => return Err(Failure::failed(error)),
                Err(_) if forgotten < self.turns.len() => forgotten += 2,
                Err(error) => return Err(Failure::bad_input(error)),
            }
        };
        let answer = screen.finish()?;
        match end {
            ChatEnd::Done => {}
            ChatEnd::Length => say("(The answer ends at --max-tokens, or at the limit of the context.)"),
            ChatEnd::Interrupted if answer.is_empty() => {
                say("(Stopped, and the message is forgotten.)");
                return Ok(());
            }
            ChatEnd::Interrupted => say("(Stopped.)"),
        }
        if forgotten > 0 {
            say("(The context is full, so the oldest turns are forgotten.)");
        }
        self.turns.drain(..forgotten);
        self.turns.extend([question, message("assistant", &answer)]);
        Ok(())
    }
}

fn message(role: &str, content: &str) -> Message {
    Message { role: role.into(), content: content.into() }
}
