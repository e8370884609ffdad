//! The two files of an adapter, as PEFT saves it.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};
use serde_json::{Map, Value};

use crate::{ADAPTER_CONFIG, Error, Source, Weights, header, json};

const TENSORS: &str = "adapter_model.safetensors";
const HASHED_BYTES: usize = 64 << 10;

/// An adapter's files, open and hashed.
pub struct SavedAdapter {
    pub weights: Weights,
    /// The SHA-256 of the config's values and the tensors' file.
    pub digest: [u8; 32],
    file: File,
    opened: Metadata,
}

impl Source {
    /// Downloads an adapter, unless it is here, and gives its folder.
    pub fn adapter_folder(&self) -> Result<PathBuf, Error> {
        let find = |name: &str, cure: &str| {
            let absent = || Error::BadInput(format!("it has no {name}; {cure}"));
            self.hint_file(name, true)?.filter(|path| path.is_file()).ok_or_else(absent)
        };
        find(ADAPTER_CONFIG, "give a folder that PEFT's save_pretrained wrote")?;
        let tensors = find(TENSORS, "if its weights are a pickle (.bin), save it again with PEFT")?;
        self.remember_revision();
        std::path::absolute(tensors.with_file_name("")).map_err(Error::reading(&tensors))
    }
}

impl SavedAdapter {
    /// Gives the config too. Neither that nor the list of tensors may be larger than its limit.
    pub fn open(
        folder: &Path,
        config_bytes_max: u64,
        header_bytes_max: u64,
    ) -> Result<(Self, Map<String, Value>), Error> {
        let [config, path] = [ADAPTER_CONFIG, TENSORS].map(|name| folder.join(name));
        // Opening a pipe would never end.
        if let Some(other) = [&config, &path].into_iter().find(|path| fs::metadata(path).is_ok_and(|it| !it.is_file()))
        {
            return Err(Error::damaged(other, "is not a file"));
        }
        let config: Map<String, Value> = json::read(&config, config_bytes_max)?;
        let file = File::open(&path).map_err(Error::reading(&path))?;
        let (opened, mut length) = (file.metadata().map_err(Error::reading(&path))?, [0; 8]);
        let header_bytes = file.read_exact_at(&mut length, 0).map_or(0, |()| u64::from_le_bytes(length));
        if (header_bytes_max + 1..opened.len()).contains(&header_bytes) {
            return Err(Error::BadInput(format!(
                "{} lists far more tensors than this model has layers for; adapters of routed experts are not \
                 supported, so merge it into the model",
                path.display()
            )));
        }
        let header = header::read_from(&file, opened.len(), &path)?;
        let digest = digest(&config, &file).map_err(Error::reading(&path))?;
        let weights = Weights::of_file(file.try_clone().map_err(Error::reading(&path))?, path, header)?;
        Ok((Self { weights, digest, file, opened }, config))
    }

    /// Whether the tensors have been written since they were opened, so that the digest may not be of what was read.
    pub fn has_changed(&self) -> bool {
        let stamp = |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec());
        !self.file.metadata().is_ok_and(|now| stamp(&now) == stamp(&self.opened))
    }
}

fn digest(config: &Map<String, Value>, mut file: &File) -> io::Result<[u8; 32]> {
    let mut hash = Context::new(&SHA256);
    hash.update(&serde_json::to_vec(config)?);
    file.rewind()?;
    let mut reader = BufReader::with_capacity(HASHED_BYTES, file);
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hash.update(bytes);
        let count = bytes.len();
        reader.consume(count);
    }
    Ok(hash.finish().as_ref().try_into().expect("SHA-256 has 32 bytes"))
}
