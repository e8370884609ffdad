//! The conversation so far, and the commands that act on it.

use std::ops::ControlFlow;
use std::path::Path;

use plimsoll_http::{ChatEnd, FrontEnd, Message};

use super::attachment;
use super::screen::Screen;
use crate::failure::{Failure, say};

const HELP: &str = "\
/image FILE Add an image to the next message; you can drop the file on the terminal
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
    /// The files for the next message.
    images: Vec<Vec<u8>>,
    /// Otherwise Ctrl-C ends the program, as a script expects.
    is_interactive: bool,
}

impl ChatSession {
    pub fn new(front_end: FrontEnd, system: Option<&str>, is_interactive: bool) -> Self {
        let system = system.map(|text| message("system", text));
        Self { front_end, system, turns: Vec::new(), images: Vec::new(), is_interactive }
    }

    /// Adds an image to the next message.
    pub fn attach(&mut self, path: &Path) -> Result<(), Failure> {
        let bytes_max = self.front_end.image_bytes();
        let bytes_max = bytes_max.map_err(|reason| Failure::BadInput(format!("cannot use {path:?}: {reason}")))?;
        let held = self.images.iter().map(Vec::len).sum();
        self.images.push(attachment::read(path, bytes_max.saturating_sub(held))?);
        Ok(())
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
                self.images.clear();
                if self.is_interactive {
                    say("(The conversation is forgotten.)");
                }
            }
            "/image" => return Err(Failure::bad_input("/image needs a file, as in /image photo.jpg")),
            command if let Some(path) = command.strip_prefix("/image ").filter(|path| !path.contains('\n')) => {
                self.attach(&attachment::typed_path(path.trim()))?;
                if self.is_interactive {
                    say("(It goes with your next message.)");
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
        let question = Message { images: std::mem::take(&mut self.images), ..message("user", turn) };
        let (mut screen, mut forgotten) = (Screen::default(), 0);
        let end = loop {
            let messages = Vec::from_iter(self.system.iter().chain(&self.turns[forgotten..]).chain([&question]));
            match self.front_end.chat(&messages, self.is_interactive, &mut |piece| screen.show(piece)) {
                Ok(end) => break end,
                Err(error) if error.is_too_much() && forgotten < self.turns.len() => forgotten += 2,
                Err(error) if error.is_too_much() || (error.is_refusal() && !question.images.is_empty()) => {
                    return Err(Failure::bad_input(error));
                }
                Err(error) => return Err(Failure::failed(error)),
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
    Message { role: role.into(), content: content.into(), images: Vec::new() }
}
