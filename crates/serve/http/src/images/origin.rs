//! Where an image's file is, and reading one that is not in the body.

use std::ffi::OsStr;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use percent_encoding::percent_decode_str;
use plimsoll_hub::WebError;

use super::room::FileRoom;
use super::scan::{PartPath, Reference};
use super::{ImageStore, MediaAccess};
use crate::ApiError;

const URL_BYTES_MAX: usize = 8 << 10;
/// Of a `data:` URL, before its comma.
const PREAMBLE_BYTES_MAX: usize = 512;
/// No image's base64 is shorter, and the number that takes its place is no longer.
const TEXT_BYTES_MIN: usize = 8;
/// A file of unknown length is given room in these steps.
const STEP_BYTES: usize = 64 << 10;
const CURE: &str = "send the image in a URL such as data:image/png;base64,...";

pub enum Origin {
    /// As base64, in these bytes of the body.
    Body(Range<usize>),
    Elsewhere(Location),
}

pub enum Location {
    Web(String),
    /// What follows `file://`.
    File(String),
}

impl Origin {
    /// Refuses what the operator has not allowed at all.
    pub fn of(
        Reference { path, text, is_bare }: &Reference,
        body: &[u8],
        access: &MediaAccess,
    ) -> Result<Self, ApiError> {
        let json = &body[text.clone()];
        if json.len() < TEXT_BYTES_MIN {
            return Err(path.refusal(format_args!("has no image in it; {CURE}")));
        }
        if json[..5].eq_ignore_ascii_case(b"data:") {
            let comma = json.iter().take(PREAMBLE_BYTES_MAX).position(|&byte| byte == b',');
            let comma = comma.filter(|&comma| json[..comma].to_ascii_lowercase().ends_with(b"base64"));
            let comma = comma.ok_or_else(|| path.refusal(format_args!("has a URL without `;base64,`; {CURE}")))?;
            return Ok(Self::Body(text.start + comma + 1..text.end));
        }
        if *is_bare {
            return Ok(Self::Body(text.clone()));
        }
        let quoted = Some(&body[text.start - 1..=text.end]).filter(|_| json.len() <= URL_BYTES_MAX);
        let url = quoted.and_then(|quoted| serde_json::from_slice::<String>(quoted).ok()).unwrap_or_default();
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        let needs = |what, flag| path.refusal(format_args!("is {what}, which needs {flag} on the server; {CURE}"));
        match &*scheme.to_ascii_lowercase() {
            "http" | "https" if !access.has_domains() => Err(needs("on the web", "--allowed-media-domains")),
            "file" if !access.has_folder() => Err(needs("a file", "--allowed-local-media-path")),
            scheme @ ("http" | "https") => Ok(Self::Elsewhere(Location::Web(format!("{scheme}://{rest}")))),
            "file" => Ok(Self::Elsewhere(Location::File(rest.to_owned()))),
            _ => Err(path.refusal(format_args!("has no URL that can be read; {CURE}"))),
        }
    }
}

impl Location {
    /// It blocks.
    pub fn read(
        &self,
        path: &PartPath,
        store: &ImageStore,
        room: &FileRoom,
        deadline: Instant,
    ) -> Result<Vec<u8>, ApiError> {
        let failed = |reason: &dyn std::fmt::Display| path.refusal(format_args!("could not be read: {reason}"));
        let (mut file, length): (Box<dyn Read>, _) = match self {
            Self::Web(url) => match store.web.get(url, |host, port| store.access.allows(host, port), deadline) {
                Ok(file) => {
                    let length = file.bytes;
                    (Box::new(file), length)
                }
                Err(WebError::Failed(reason)) => return Err(failed(&reason)),
                Err(WebError::Forbidden(host)) => {
                    return Err(
                        path.refusal(format_args!("leads to {host}, which --allowed-media-domains lacks; {CURE}"))
                    );
                }
            },
            Self::File(name) => {
                let name = Vec::from_iter(percent_decode_str(name.strip_prefix("localhost").unwrap_or(name)));
                let absent = "is no regular file inside --allowed-local-media-path; give the whole path of one";
                let file =
                    store.access.open(Path::new(OsStr::from_bytes(&name))).ok_or_else(|| path.refusal(absent))?;
                let length = file.metadata().map_err(|error| failed(&error))?.len();
                (Box::new(file), Some(length))
            }
        };
        let mut bytes = Vec::new();
        loop {
            let step = length.map_or(STEP_BYTES, |length| length.try_into().unwrap_or(usize::MAX));
            room.take(step, &store.files, path)?;
            bytes.reserve_exact(step);
            let read = file.by_ref().take(step as u64).read_to_end(&mut bytes).map_err(|error| failed(&error))?;
            if read < step || length.is_some() {
                return Ok(bytes);
            }
        }
    }
}
