//! Brings one file into the cache. A blob gets its name only when it is whole, verified and on the disk.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest;

use super::cache::RepoCache;
use super::http::describe;
use super::remote::{PAUSES, Remote, RemoteFile};
use crate::{Error, names};

const BUFFER_BYTES: usize = 64 << 10;
/// Smaller files arrive before anybody could read about them.
const ANNOUNCED_BYTES_MIN: u64 = 8 << 20;
const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

/// Downloads `files`, once it is clear that all of them fit on the disk, and returns their paths in the snapshot.
pub(super) fn download(remote: &Remote, cache: &RepoCache, files: &[RemoteFile]) -> Result<Vec<PathBuf>, Error> {
    let lacking_bytes = |file: &RemoteFile| {
        file.bytes.saturating_sub(length(&cache.incomplete(&file.etag)).max(length(&cache.blob(&file.etag))))
    };
    cache.require_space(files.iter().map(lacking_bytes).fold(0, u64::saturating_add))?;
    files.iter().map(|file| download_one(remote, cache, file)).collect()
}

fn download_one(remote: &Remote, cache: &RepoCache, file: &RemoteFile) -> Result<PathBuf, Error> {
    let _lock = cache.lock(&file.etag, &file.name)?;
    if let Some(path) = cache.file(&file.commit, &file.name) {
        return Ok(path);
    }
    let (blob, incomplete) = (cache.blob(&file.etag), cache.incomplete(&file.etag));
    if !blob.is_file() || !is_intact(&blob, file)? {
        complete(remote, file, &incomplete)?;
        fs::rename(&incomplete, &blob).map_err(Error::writing(&blob))?;
    }
    cache.link(&file.commit, &file.name, &file.etag)
}

/// Twice at most: the bytes that an earlier run left may be the ones at fault.
fn complete(remote: &Remote, file: &RemoteFile, path: &Path) -> Result<(), Error> {
    for _ in 0..2 {
        let mut output = File::options().append(true).create(true).open(path).map_err(Error::writing(path))?;
        let bar = progress(file, length(path));
        let mut pauses = PAUSES.iter();
        let mut furthest = length(path);
        while length(path) < file.bytes {
            match append(remote, file, &mut output, path, &bar) {
                Err(Error::Network { .. }) if length(path) > furthest => {
                    (furthest, pauses) = (length(path), PAUSES.iter());
                }
                Err(error @ Error::Network { .. }) => thread::sleep(*pauses.next().ok_or(error)?),
                other => other?,
            }
        }
        output.sync_data().map_err(Error::writing(path))?;
        if is_intact(path, file)? {
            return Ok(());
        }
        fs::remove_file(path).map_err(Error::writing(path))?;
    }
    Err(remote.failure(&file.name, "the bytes that it sends do not match their SHA-256"))
}

/// One request's worth of the file.
fn append(remote: &Remote, file: &RemoteFile, output: &mut File, path: &Path, bar: &ProgressBar) -> Result<(), Error> {
    let (content, mut position) = remote.content(file, length(path))?;
    if position < length(path) {
        output.set_len(position).map_err(Error::writing(path))?;
    }
    let mut content = BufReader::with_capacity(BUFFER_BYTES, content.take(file.bytes - position));
    while position < file.bytes {
        let bytes = content.fill_buf().map_err(|cause| remote.failure(&file.name, describe(cause)))?;
        let count = bytes.len();
        if count == 0 {
            return Err(remote.failure(&file.name, format!("it sent {position} of {} bytes", file.bytes)));
        }
        output.write_all(bytes).map_err(Error::writing(path))?;
        content.consume(count);
        position += count as u64;
        bar.set_position(position);
    }
    Ok(())
}

/// The etag of a large file is its SHA-256. Other etags are opaque, which leaves the size.
fn is_intact(path: &Path, file: &RemoteFile) -> Result<bool, Error> {
    let is_hashed = file.etag.len() == 2 * digest::SHA256_OUTPUT_LEN && names::is_hex(&file.etag);
    Ok(length(path) == file.bytes && (!is_hashed || sha256(path).map_err(Error::reading(path))? == file.etag))
}

fn sha256(path: &Path) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, File::open(path)?);
    let mut context = digest::Context::new(&digest::SHA256);
    while let bytes @ [_, ..] = reader.fill_buf()? {
        context.update(bytes);
        let count = bytes.len();
        reader.consume(count);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// A bar on a terminal, and one line elsewhere.
fn progress(file: &RemoteFile, start: u64) -> ProgressBar {
    if file.bytes < ANNOUNCED_BYTES_MIN {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template(BAR).expect("the template is valid");
    let bar = ProgressBar::new(file.bytes).with_style(style).with_message(file.name.clone()).with_position(start);
    bar.reset_eta();
    if bar.is_hidden() {
        let resumed = if start > 0 { format!(", resuming at {}", HumanBytes(start)) } else { String::new() };
        tracing::info!("downloading {} ({}{resumed})", file.name, HumanBytes(file.bytes));
    }
    bar.with_finish(ProgressFinish::Abandon)
}

pub(crate) fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}
