//! An answer as it comes: its text on standard output, and its reasoning on standard error.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;

use plimsoll_http::ChatPiece;

use crate::failure::{Failure, print, say};

#[derive(Default)]
pub struct Screen {
    answer: String,
    is_reasoning: bool,
}

impl Screen {
    /// It breaks once nobody reads the answer.
    pub fn show(&mut self, piece: ChatPiece) -> ControlFlow<()> {
        match piece {
            ChatPiece::Reasoning(text) => {
                if !std::mem::replace(&mut self.is_reasoning, true) {
                    say("(Reasoning)");
                }
                // Each piece ends its own style, so that a kill leaves the terminal as it was.
                let is_dim = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
                let _ = write(io::stderr(), text, if is_dim { ["\x1b[2m", "\x1b[0m"] } else { [""; 2] });
                ControlFlow::Continue(())
            }
            ChatPiece::Answer(text) => {
                if std::mem::take(&mut self.is_reasoning) {
                    say("\n(End of reasoning)\n");
                }
                self.answer.push_str(text);
                write(io::stdout(), text, [""; 2]).map_or(ControlFlow::Break(()), ControlFlow::Continue)
            }
        }
    }

    /// Ends the line, and gives the answer without its reasoning.
    pub fn finish(self) -> Result<String, Failure> {
        if self.is_reasoning {
            say("");
        }
        print("\n").map(|()| self.answer)
    }
}

/// The model's text must not steer the terminal, so its control characters are left out there.
fn write(mut stream: impl Write + IsTerminal, text: &str, [style, reset]: [&str; 2]) -> io::Result<()> {
    let raw = !stream.is_terminal();
    let shown: String = text.chars().filter(|&c| raw || !c.is_control() || c == '\n' || c == '\t').collect();
    stream.write_all([style, &shown, reset].concat().as_bytes())?;
    stream.flush()
}
