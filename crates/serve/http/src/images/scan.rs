//! Finds the images in a body. Such a body is a hundred times what a worker has room to parse, so this walks the JSON
//! once, and allocates only its findings. The parser then gets the body with a number in the place of each image.

use std::fmt::{self, Display};
use std::ops::Range;

use crate::ApiError;

const IMAGE_TYPES: [&str; 3] = ["image_url", "input_image", "image"];
const OTHER_MEDIA: [&str; 9] =
    ["input_audio", "audio_url", "audio", "input_video", "video_url", "video", "input_file", "file", "document"];

/// Where in the body a part is.
#[derive(Clone, Copy, Debug)]
pub struct PartPath {
    /// The body's field.
    field: &'static str,
    item: u32,
    /// The item's member that lists its parts.
    list: &'static str,
    part: u32,
    /// Within a tool's result.
    inner: Option<u32>,
}

pub struct Reference {
    pub path: PartPath,
    /// What stands between the string's quotes.
    pub text: Range<usize>,
    /// It is base64 with no URL around it.
    pub is_bare: bool,
}

#[derive(Default)]
pub struct Findings {
    /// In the body's order.
    pub images: Vec<Reference>,
    /// These two are also between their quotes.
    pub model: Range<usize>,
    pub cache_salt: Range<usize>,
}

pub enum Stop {
    /// The JSON is not valid at this byte.
    Malformed(usize),
    /// With the first image beyond the limit.
    TooMany(PartPath),
    OtherMedia(PartPath, &'static str),
}

struct Scanner<'a> {
    json: &'a [u8],
    at: usize,
    /// `None` looks for no images.
    images_max: Option<usize>,
    found: Findings,
}

pub fn scan(json: &[u8], images_max: Option<usize>) -> Result<Findings, Stop> {
    let at = if json.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
    let mut scanner = Scanner { json, at, images_max, found: Findings::default() };
    scanner.members(|scanner, key| {
        match key {
            b"messages" if images_max.is_some() => scanner.conversation("messages")?,
            b"input" if images_max.is_some() => scanner.conversation("input")?,
            b"model" => scanner.found.model = scanner.text()?.unwrap_or_default(),
            b"cache_salt" => scanner.found.cache_salt = scanner.text()?.unwrap_or_default(),
            _ => scanner.skip()?,
        }
        Ok(())
    })?;
    scanner.found.images.sort_unstable_by_key(|image| image.text.start);
    Ok(scanner.found)
}

/// Puts its index in the place of each image's text, which must be no shorter.
pub fn lift(json: &mut Vec<u8>, images: &[Reference]) {
    let (mut kept, mut next) = (0, 0);
    for (index, image) in images.iter().enumerate() {
        json.copy_within(next..image.text.start, kept);
        kept += image.text.start - next;
        let number = index.to_string();
        json[kept..][..number.len()].copy_from_slice(number.as_bytes());
        (kept, next) = (kept + number.len(), image.text.end);
    }
    json.drain(kept..next);
    json.shrink_to_fit();
}

impl<'a> Scanner<'a> {
    fn conversation(&mut self, field: &'static str) -> Result<(), Stop> {
        self.items(|scanner, item| {
            scanner.members(|scanner, key| match ["content", "output"].into_iter().find(|it| it.as_bytes() == key) {
                Some(list) => {
                    scanner.items(|scanner, part| scanner.part(PartPath { field, item, list, part, inner: None }))
                }
                None => scanner.skip(),
            })
        })
    }

    fn part(&mut self, path: PartPath) -> Result<(), Stop> {
        let (mut kind, mut image) = (None, None);
        let mut note =
            |text: Option<_>, is_bare| image = text.map(|text| Reference { path, text, is_bare }).or(image.take());
        self.members(|scanner, key| match key {
            b"type" => scanner.text().map(|text| kind = text),
            b"image_url" if scanner.peek() == Some(b'"') => scanner.text().map(|text| note(text, false)),
            b"image_url" | b"source" => scanner.members(|scanner, key| match key {
                b"url" | b"data" => scanner.text().map(|text| note(text, key == b"data")),
                _ => scanner.skip(),
            }),
            b"content" if path.inner.is_none() => {
                scanner.items(|scanner, inner| scanner.part(PartPath { inner: Some(inner), ..path }))
            }
            _ => scanner.skip(),
        })?;
        let is = |name: &&str| kind.clone().is_some_and(|kind| self.json[kind] == *name.as_bytes());
        if let Some(kind) = OTHER_MEDIA.into_iter().find(is) {
            return Err(Stop::OtherMedia(path, kind));
        }
        if let Some(image) = image.filter(|_| kind.is_none() || IMAGE_TYPES.iter().any(is)) {
            if Some(self.found.images.len()) == self.images_max {
                return Err(Stop::TooMany(path));
            }
            self.found.images.push(image);
        }
        Ok(())
    }

    /// `each` must pass over the member's value. Anything but an object is skipped.
    fn members(&mut self, mut each: impl FnMut(&mut Self, &'a [u8]) -> Result<(), Stop>) -> Result<(), Stop> {
        self.within(*b"{}", |scanner, _| {
            let key = scanner.text()?.filter(|_| scanner.eat(b':')).ok_or(Stop::Malformed(scanner.at))?;
            each(scanner, &scanner.json[key])
        })
    }

    /// The same for a list.
    fn items(&mut self, each: impl FnMut(&mut Self, u32) -> Result<(), Stop>) -> Result<(), Stop> {
        self.within(*b"[]", each)
    }

    fn within(
        &mut self,
        [open, close]: [u8; 2],
        mut each: impl FnMut(&mut Self, u32) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        if !self.eat(open) {
            return self.skip();
        }
        let mut index = 0;
        while !self.eat(close) {
            if index > 0 && !self.eat(b',') {
                return Err(Stop::Malformed(self.at));
            }
            each(self, index)?;
            index += 1;
        }
        Ok(())
    }

    /// Passes over a value, and gives it if it is a string.
    fn text(&mut self) -> Result<Option<Range<usize>>, Stop> {
        if !self.eat(b'"') {
            return self.skip().map(|()| None);
        }
        let start = self.at;
        loop {
            let rest = self.json.get(self.at..).unwrap_or_default();
            let end = self.at + memchr::memchr2(b'"', b'\\', rest).ok_or(Stop::Malformed(self.json.len()))?;
            if self.json[end] == b'"' {
                self.at = end + 1;
                return Ok(Some(start..end));
            }
            self.at = end + 2;
        }
    }

    /// Passes over a value, without checking it.
    fn skip(&mut self) -> Result<(), Stop> {
        let mut depth = 0usize;
        loop {
            match self.peek().ok_or(Stop::Malformed(self.at))? {
                b',' | b']' | b'}' if depth == 0 => return Ok(()),
                b'"' => _ = self.text()?,
                byte => {
                    depth = depth + usize::from(b"[{".contains(&byte)) - usize::from(b"]}".contains(&byte));
                    self.at += 1;
                }
            }
        }
    }

    fn peek(&mut self) -> Option<u8> {
        let rest = self.json[self.at..].trim_ascii_start();
        self.at = self.json.len() - rest.len();
        rest.first().copied()
    }

    fn eat(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }
}

impl PartPath {
    /// `complaint` continues a sentence that starts with the part's name.
    pub fn refusal(&self, complaint: impl Display) -> ApiError {
        ApiError::field(&self.to_string(), complaint)
    }
}

impl Display for PartPath {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { field, item, list, part, inner } = self;
        write!(out, "{field}[{item}].{list}[{part}]")?;
        inner.map_or(Ok(()), |inner| write!(out, ".content[{inner}]"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn body([a, b, c, d, e]: [&str; 5]) -> Value {
        let look_alike = json!({"type": "image_url", "image_url": {"url": "data:,kept"}});
        json!({"tools": [look_alike], "model": "m", "messages": [
            {"content": "a \"b\" \\", "n": [1, {"content": [look_alike]}]},
            {"content": ["text", {"image_url": {"detail": "low", "url": a}, "type": "image_url"}, {"image_url": b},
                {"type": "text", "text": "data:,kept", "image_url": "kept"}, {"type": "tool_use", "input": look_alike},
                {"type": "tool_result", "content": [{"type": "image", "source": {"data": c, "url": null}}]}]}],
            "input": [{"output": [{"type": "input_image", "image_url": d}]},
                {"content": [{"type": "image", "source": {"type": "url", "url": e}}]}]})
    }

    #[test]
    fn only_the_images_of_parts_are_lifted() {
        let sent = body(["first", "se\"cond", "third\\", "fourth", "f"]);
        for text in [sent.to_string(), format!("\u{feff} {sent:#}\r\n")] {
            let mut json = text.into_bytes();
            let Ok(found) = scan(&json, Some(5)) else { panic!("it is valid") };
            let paths = Vec::from_iter(found.images.iter().map(|image| (image.path.to_string(), image.is_bare)));
            assert_eq!(
                paths[2..4],
                [("messages[1].content[5].content[0]".into(), true), ("input[0].output[0]".into(), false)]
            );
            assert_eq!(&json[found.model], b"m");
            assert!(
                matches!(scan(&json, Some(4)), Err(Stop::TooMany(path)) if path.to_string() == "input[1].content[0]")
            );
            lift(&mut json, &found.images);
            let lifted = str::from_utf8(&json).unwrap().trim_start_matches('\u{feff}');
            assert_eq!(serde_json::from_str::<Value>(lifted).unwrap(), body(["0", "1", "2", "3", "4"]));
        }
    }

    #[test]
    fn no_damage_to_a_body_makes_it_panic_or_loop() {
        let whole = body(["aa"; 5]).to_string().into_bytes();
        for seed in 0..3000 {
            let (mut rng, mut json) = (fastrand::Rng::with_seed(seed), whole.clone());
            for _ in 0..rng.usize(1..4) {
                json[rng.usize(..whole.len())] = rng.choice(*b"\"\\{}[],: a").unwrap();
            }
            json.truncate(rng.usize(..2 * whole.len()));
            let is_valid = serde_json::from_slice::<Value>(&json).is_ok();
            assert!(scan(&json, Some(99)).is_ok() || !is_valid, "seed {seed}");
        }
    }
}
