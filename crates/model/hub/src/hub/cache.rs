//! One model's part of the cache that `huggingface_hub` defines, and that other programs use at the same time.
//!
//! A file's content is `blobs/ETAG`, to which `snapshots/COMMIT/NAME` links. `refs/REVISION` holds a commit, and
//! `.no_exist/COMMIT/NAME` marks a file that the commit lacks.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process;

use crate::{Error, names};

pub(crate) struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub fn new(root: &Path, model: &str) -> RepoCache {
        let name = format!("models--{}", model.replace('/', "--"));
        RepoCache { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        if names::is_commit(revision) {
            return Some(revision.to_owned());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| names::is_commit(commit))
    }

    pub fn commits(&self) -> impl Iterator<Item = String> + use<> {
        names::entries(&self.folder.join("snapshots")).filter(|name| names::is_commit(name))
    }

    /// The blobs whose download has begun.
    pub fn unfinished(&self) -> impl Iterator<Item = PathBuf> {
        let blobs = names::entries(&self.folder.join("blobs"));
        blobs.filter(|name| name.ends_with(".incomplete")).map(|name| self.blob(&name))
    }

    /// By renaming, so that neither a reader nor a full disk sees half a commit.
    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<(), Error> {
        let path = self.folder.join("refs").join(revision);
        let draft = self.folder.join("blobs").join(format!("ref-{}.incomplete", process::id()));
        create_parent(&path)?;
        fs::write(&draft, commit).and_then(|()| fs::rename(&draft, &path)).map_err(Error::writing(&path))
    }

    pub fn file(&self, commit: &str, name: &str) -> Option<PathBuf> {
        Some(self.snapshot(commit, name)).filter(|path| path.is_file())
    }

    pub fn files(&self, commit: &str) -> Vec<String> {
        names::files_in(&self.snapshot(commit, ""))
    }

    pub fn is_marked_absent(&self, commit: &str, name: &str) -> bool {
        self.mark(commit, name).is_file()
    }

    pub fn mark_absent(&self, commit: &str, name: &str) -> Result<(), Error> {
        let path = self.mark(commit, name);
        create_parent(&path)?;
        fs::write(&path, "").map_err(Error::writing(&path))
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn incomplete(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.incomplete"))
    }

    /// A file system that does not tell its size gets the benefit of the doubt.
    pub fn require_space(&self, needed_bytes: u64) -> Result<(), Error> {
        let folder = self.folder.join("blobs");
        fs::create_dir_all(&folder).map_err(Error::writing(&folder))?;
        let disk = rustix::fs::statvfs(&folder).ok().filter(|disk| disk.f_blocks > 0);
        match disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)) {
            Some(free_bytes) if free_bytes < needed_bytes => Err(Error::NoSpace { folder, needed_bytes, free_bytes }),
            _ => Ok(()),
        }
    }

    /// Keeps other programs from the blob until the result is dropped.
    pub fn lock(&self, etag: &str, name: &str) -> Result<File, Error> {
        let path = self.locks.join(format!("{etag}.lock"));
        create_parent(&path)?;
        // Another user's lock file may be read-only to us, which is enough to lock it.
        let opened = File::options().append(true).create(true).open(&path);
        let file = opened.or_else(|cause| File::open(&path).map_err(|_| cause)).map_err(Error::writing(&path))?;
        // Some cluster file systems have no locks. There, verifying the blob is the only guard.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            tracing::info!("waiting for another process that is downloading {name}");
            file.lock().map_err(Error::writing(&path))?;
        }
        Ok(file)
    }

    pub fn link(&self, commit: &str, name: &str, etag: &str) -> Result<PathBuf, Error> {
        let path = self.snapshot(commit, name);
        create_parent(&path)?;
        // Either may be left over, from a blob that was deleted or a mirror that lacked the file.
        let _ = fs::remove_file(&path);
        let _ = fs::remove_file(self.mark(commit, name));
        let target = format!("{}blobs/{etag}", "../".repeat(name.split('/').count() + 1));
        let linked = symlink(target, &path).or_else(|cause| match cause.kind() {
            // A file system without links, such as exFAT, holds the content in the snapshot itself.
            ErrorKind::PermissionDenied | ErrorKind::Unsupported => fs::rename(self.blob(etag), &path),
            _ => Err(cause),
        });
        linked.map_err(Error::writing(&path))?;
        Ok(path)
    }

    fn snapshot(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    fn mark(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }
}

fn create_parent(path: &Path) -> Result<(), Error> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::writing(parent)))
}
