//! The two files of an adapter, as PEFT saves it.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};
use serde_json::{Map, Value};

use crate::address::Address;
use crate::header::SafetensorsHeader;
use crate::hub::{Repo, RepoKind};
use crate::{ADAPTER_CONFIG, Error, HubSettings, Weights, header, json};

const TENSORS: &str = "adapter_model.safetensors";
const HASHED_BYTES: usize = 64 << 10;

/// An adapter's files, open and hashed.
pub struct SavedAdapter {
    pub weights: Weights,
    /// The SHA-256 of the config's values, and of each A and B with its name, type and shape.
    pub digest: [u8; 32],
    file: File,
    opened: Metadata,
}

/// Downloads an adapter, unless it is here, and gives its folder. Nothing is listed, since a listing has no bound.
pub fn adapter_folder(name: &str, settings: &HubSettings) -> Result<PathBuf, Error> {
    let local = Path::new(name);
    let repo = match Address::parse(name, &settings.endpoint) {
        _ if local.is_dir() => None,
        Some(Address { repo, revision, wanted: None }) if !local.exists() => {
            Some(Repo::open(repo, revision.as_deref().unwrap_or("main"), RepoKind::Adapter, settings)?)
        }
        _ => {
            let cure = format!("give the one that holds {ADAPTER_CONFIG}, or an id on the Hub");
            return Err(Error::BadInput(format!("{name:?} is no folder here; {cure}")));
        }
    };
    let find = |name: &str, cure: &str| {
        let path = repo.as_ref().map_or(Ok(Some(local.join(name))), |repo| repo.likely_file(name))?;
        path.filter(|path| path.is_file()).ok_or_else(|| Error::BadInput(format!("it has no {name}; {cure}")))
    };
    find(ADAPTER_CONFIG, "give a folder that PEFT's save_pretrained wrote")?;
    let tensors = find(TENSORS, "if its weights are a pickle (.bin), save it again with PEFT")?;
    repo.iter().for_each(Repo::remember_revision);
    std::path::absolute(tensors.with_file_name("")).map_err(Error::reading(&tensors))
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
        let digest = digest(&config, &header, &file).map_err(Error::reading(&path))?;
        let weights = Weights::of_file(file.try_clone().map_err(Error::reading(&path))?, path, header)?;
        Ok((Self { weights, digest, file, opened }, config))
    }

    /// Whether the tensors have been written since they were opened, so that the digest may not be of what was read.
    pub fn has_changed(&self) -> bool {
        let stamp = |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec());
        !self.file.metadata().is_ok_and(|now| stamp(&now) == stamp(&self.opened))
    }
}

/// PEFT's copies of the model's own tensors may take gigabytes, and no slot holds them.
fn digest(config: &Map<String, Value>, header: &SafetensorsHeader, file: &File) -> io::Result<[u8; 32]> {
    let (mut hash, mut buffer) = (Context::new(&SHA256), vec![0; HASHED_BYTES]);
    hash.update(&serde_json::to_vec(config)?);
    for (name, entry) in header.entries.iter().filter(|(name, _)| name.contains(".lora_")) {
        hash.update(&serde_json::to_vec(&(name, &entry.dtype, &entry.shape))?);
        let [start, end] = entry.data_offsets;
        for offset in (start..end).step_by(HASHED_BYTES) {
            let piece = &mut buffer[..(end - offset).min(HASHED_BYTES as u64) as usize];
            file.read_exact_at(piece, header.data_start + offset)?;
            hash.update(piece);
        }
    }
    Ok(hash.finish().as_ref().try_into().expect("SHA-256 has 32 bytes"))
}
