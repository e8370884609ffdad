//! Turns that come from a pipe or a file.

use std::io::{self, BufRead, BufReader, Read};

use super::session::ChatSession;
use crate::failure::Failure;

/// One turn of all the input and then the prompt, since small models follow best what they read last.
pub fn with_prompt(input: impl Read, prompt: &str, bytes_max: usize) -> Result<String, Failure> {
    let mut bytes = Vec::new();
    plimsoll_hub::decoded(input).take(bytes_max as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    Ok(match text(bytes, bytes_max)?.trim_end() {
        "" => prompt.into(),
        text => format!("{text}\n\n{prompt}"),
    })
}

/// A turn for each line, as soon as it has come.
pub fn converse(session: &mut ChatSession, input: impl Read, bytes_max: usize) -> Result<(), Failure> {
    let mut input = BufReader::new(plimsoll_hub::decoded(input));
    loop {
        let mut bytes = Vec::new();
        if input.by_ref().take(bytes_max as u64 + 1).read_until(b'\n', &mut bytes).map_err(unreadable)? == 0 {
            return Ok(());
        }
        for line in text(bytes, bytes_max)?.lines() {
            if session.take(line)?.is_break() {
                return Ok(());
            }
        }
    }
}

fn text(bytes: Vec<u8>, bytes_max: usize) -> Result<String, Failure> {
    if bytes.len() > bytes_max {
        let cause = format!("a message on standard input is over {bytes_max} bytes");
        return Err(Failure::BadInput(format!("{cause}, which is more than the context holds; send less")));
    }
    plimsoll_hub::text_of(bytes).map_err(unreadable)
}

fn unreadable(cause: io::Error) -> Failure {
    Failure::BadInput(format!("cannot read standard input: {cause}; give it text in UTF-8"))
}
