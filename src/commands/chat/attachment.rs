//! Images that the user names.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::failure::Failure;

pub fn read(path: &Path, bytes_max: usize) -> Result<Vec<u8>, Failure> {
    let mut file = Vec::new();
    let read = File::open(path).and_then(|opened| opened.take(bytes_max as u64 + 1).read_to_end(&mut file));
    match read {
        Ok(bytes) if bytes <= bytes_max => Ok(file),
        Ok(_) => Err(Failure::BadInput(format!(
            "{path:?} is over the {bytes_max} bytes that are left for this message's images; scale it down, or raise \
             --image-memory"
        ))),
        Err(error) => Err(Failure::BadInput(format!("cannot read {path:?}: {error}; give an image's file"))),
    }
}

/// A terminal writes the path of a file that is dropped on it as a shell would want it.
pub fn typed_path(text: &str) -> PathBuf {
    let words = shlex::split(text).filter(|words| words.len() == 1 && !Path::new(text).exists());
    let path = PathBuf::from(words.as_ref().map_or(text, |words| &words[0]));
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(below), Some(home)) => home.join(below),
        _ => path,
    }
}

#[test]
fn a_path_may_be_quoted_escaped_or_plain() {
    for text in ["/no/my cat.png", "'/no/my cat.png'", "\"/no/my cat.png\"", r"/no/my\ cat.png"] {
        assert_eq!(typed_path(text), Path::new("/no/my cat.png"), "{text}");
    }
    assert_eq!(typed_path("/no/cat's.png"), Path::new("/no/cat's.png"));
    assert_eq!(typed_path("~/cat.png"), std::env::home_dir().unwrap().join("cat.png"));
}
