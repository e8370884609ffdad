//! Turns that are typed.

use std::io::ErrorKind;

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use super::session::ChatSession;
use crate::failure::{Failure, report, say};

/// The history takes at most 1.6 MiB of the ledger's `front_end` line, whose buffers for connections lie idle here.
const HISTORY_TURNS: usize = 100;
const RECALLED_BYTES_MAX: usize = 16 << 10;
const QUOTES: &str = "\"\"\"";

pub fn converse(session: &mut ChatSession) -> Result<(), Failure> {
    let unusable = |error| Failure::Failed(format!("cannot read the terminal: {error}; use -p TEXT, or a pipe"));
    // Standard output may be a file, which should get only the answers.
    let config = Config::builder().behavior(Behavior::PreferTerm).max_history_size(HISTORY_TURNS);
    let mut editor = config.and_then(|config| DefaultEditor::with_config(config.build())).map_err(unusable)?;
    say("Type a message. /help lists the commands, and /bye or Ctrl-D leaves.");
    loop {
        say("");
        let turn = match read_turn(&mut editor) {
            Ok(turn) => turn,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => {
                say("(/bye or Ctrl-D leaves.)");
                continue;
            }
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                say("(That was not UTF-8, so it is dropped. Set the terminal to UTF-8.)");
                continue;
            }
            Err(error) => return Err(unusable(error)),
        };
        if turn.len() <= RECALLED_BYTES_MAX {
            editor.add_history_entry(&turn).map_err(unusable)?;
        }
        match session.take(&turn) {
            Ok(flow) if flow.is_break() => return Ok(()),
            Ok(_) => {}
            Err(mistake @ Failure::BadInput(_)) => _ = report(&mistake),
            Err(failure) => return Err(failure),
        }
    }
}

fn read_turn(editor: &mut DefaultEditor) -> rustyline::Result<String> {
    let first = editor.readline("> ")?;
    // A paste is whole as it is, whatever it starts with.
    let Some(mut text) = first.strip_prefix(QUOTES).filter(|text| !text.contains('\n')).map(String::from) else {
        return Ok(first);
    };
    loop {
        if let Some(turn) = text.trim_end().strip_suffix(QUOTES) {
            return Ok(turn.into());
        }
        text.extend(["\n", &editor.readline(". ")?]);
    }
}
