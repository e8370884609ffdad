//! Base64 as it stands in a JSON string. It is read where it lies, since a copy of a photo's would double its memory.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use crate::Fault;

const ENGINE: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
/// A multiple of four.
const CHUNK_BYTES: usize = 4096;

/// The most that [`decode_base64`] allocates for a text of this length.
pub fn decoded_bytes_max(text_bytes: usize) -> usize {
    text_bytes / 4 * 3 + 3
}

/// `text` is what stands between a string's quotes. Encoders break lines, use the alphabet for URLs and leave out the
/// padding, and the writers of JSON and of URLs escape some of the letters.
pub fn decode_base64(mut text: &[u8]) -> Result<Vec<u8>, Fault> {
    let mut file = Vec::with_capacity(decoded_bytes_max(text.len()));
    let (mut letters, mut decoded) = (Vec::with_capacity(CHUNK_BYTES), [0; CHUNK_BYTES]);
    while let Some((letter, rest)) = unescaped(text)? {
        text = rest;
        if letters.len() == CHUNK_BYTES {
            let bytes = ENGINE.decode_slice(&letters, &mut decoded).map_err(|_| Fault::Base64)?;
            file.extend_from_slice(&decoded[..bytes]);
            letters.clear();
        }
        match letter {
            b'-' => letters.push(b'+'),
            b'_' => letters.push(b'/'),
            b' ' | b'\t' | b'\r' | b'\n' => {}
            _ => letters.push(letter),
        }
    }
    let bytes = ENGINE.decode_slice(&letters, &mut decoded).map_err(|_| Fault::Base64)?;
    file.extend_from_slice(&decoded[..bytes]);
    file.shrink_to_fit();
    Ok(file)
}

/// The first letter, and the text after it.
fn unescaped(text: &[u8]) -> Result<Option<(u8, &[u8])>, Fault> {
    Ok(Some(match text {
        [] => return Ok(None),
        [b'\\', b'u', b'0', b'0', high, low, rest @ ..] | [b'%', high, low, rest @ ..] => {
            let digit = |byte: &u8| char::from(*byte).to_digit(16).ok_or(Fault::Base64);
            ((digit(high)? * 16 + digit(low)?) as u8, rest)
        }
        [b'\\', b'/', rest @ ..] => (b'/', rest),
        [b'\\', b'n' | b'r' | b't', rest @ ..] => (b'\n', rest),
        [letter, rest @ ..] => (*letter, rest),
    }))
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};

    use super::*;

    #[test]
    fn every_spelling_gives_the_file() {
        let mut rng = fastrand::Rng::with_seed(1);
        for length in [0, 1, 2, 3, 3071, 3072, 3073, 9000] {
            let file = Vec::from_iter((0..length).map(|_| rng.u8(..)));
            let plain = STANDARD.encode(&file);
            let lines = Vec::from_iter(plain.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap()));
            let spellings = [
                URL_SAFE_NO_PAD.encode(&file),
                lines.join("\\r\\n") + "\\n",
                plain.replace('/', "\\/").replace('+', "\\u002B").replace('=', "\\u003d"),
                plain.replace('+', "%2B").replace('=', "%3D"),
                plain.clone(),
            ];
            for text in spellings {
                assert_eq!(decode_base64(text.as_bytes()).as_ref(), Ok(&file), "{length}");
                assert!(file.len() <= decoded_bytes_max(text.len()));
            }
        }
        for text in ["A", "b'AAAA'", "AA==AAAA", "AAA\\", "AA%zz", "AA\\u0141"] {
            assert_eq!(decode_base64(text.as_bytes()), Err(Fault::Base64), "{text}");
        }
    }
}
