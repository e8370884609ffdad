//! Compiled kernels on disk. A file is a checksum, the symbols, a zero and the cubin. One that cannot be read or
//! written only costs a compilation.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs};

use tempfile::NamedTempFile;

use super::compiler::{Binary, Compiler};
use crate::queue::lock;
use crate::{KernelSource, Result};

/// Ranks take turns, so that the first compiles and the others read.
pub(super) struct KernelCache(Mutex<Option<PathBuf>>);

impl KernelCache {
    pub fn default_folder() -> Option<PathBuf> {
        let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
        Some(caches.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("plimsoll/kernels"))
    }

    pub fn new(folder: Option<PathBuf>) -> Self {
        Self(Mutex::new(folder))
    }

    pub fn binary(&self, compiler: &Compiler, source: &KernelSource, architecture: u32) -> Result<Binary> {
        let folder = lock(&self.0);
        let name = format!("{}-sm_{architecture}-{:016x}", source.file, compiler.key(source, architecture));
        if let Some(binary) = folder.as_ref().and_then(|folder| read(&folder.join(&name))) {
            return Ok(binary);
        }
        let (binary, _) = compiler.compile(source, architecture)?;
        if let Some(folder) = &*folder
            && let Err(error) = write(folder, &name, &binary)
        {
            tracing::warn!("cannot keep {} in {}: {error}; set XDG_CACHE_HOME", source.file, folder.display());
        }
        Ok(binary)
    }
}

fn read(path: &Path) -> Option<Binary> {
    let bytes = fs::read(path).ok()?;
    let (_, body) = bytes.split_first_chunk().filter(|(sum, body)| **sum == checksum(body))?;
    let (symbols, cubin) = body.split_at(body.iter().position(|&byte| byte == 0)?);
    Some(Binary { symbols: str::from_utf8(symbols).ok()?.lines().map(Into::into).collect(), cubin: cubin[1..].into() })
}

/// Whole or not at all, since other processes may be reading.
fn write(folder: &Path, name: &str, binary: &Binary) -> io::Result<()> {
    let body = [binary.symbols.join("\n").as_bytes(), &[0], &binary.cubin].concat();
    fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(&checksum(&body))?;
    file.write_all(&body)?;
    file.persist(folder.join(name))?;
    Ok(())
}

fn checksum(bytes: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish().to_le_bytes()
}
