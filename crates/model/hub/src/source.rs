//! Where a model's files come from.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::thread;

use serde::Deserialize;
use serde_json::Value;

use crate::header::{self, Header};
use crate::hub::Repo;
use crate::{CONFIG, Error, HubSettings, Weights, json, names};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const MODELOPT: &str = "hf_quant_config.json";
const INDEX_BYTES_MAX: u64 = 128 << 20;
/// A large model has hundreds of shards, and each header costs two round trips.
const HEADER_READERS: usize = 8;

/// A model's files, in a folder or at one commit on the Hub. Only `weights` fetches a weight.
pub struct Source {
    model: String,
    place: Location,
}

enum Location {
    Local { folder: PathBuf, config: PathBuf },
    Hub(Box<Repo>),
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Source {
    /// `model` is a folder, a JSON config with the other files beside it, or an id on the Hub.
    pub fn open(model: &str, revision: Option<&str>) -> Result<Source, Error> {
        Source::open_with(model, revision, &HubSettings::from_env())
    }

    pub fn open_with(model: &str, revision: Option<&str>, settings: &HubSettings) -> Result<Source, Error> {
        let place = match local_place(model)? {
            Some(place) => {
                if let Some(revision) = revision {
                    tracing::warn!("revision {revision:?} is ignored, since {model} is a local path");
                }
                place
            }
            None => Location::Hub(Box::new(Repo::open(model, revision.unwrap_or("main"), settings)?)),
        };
        Ok(Source { model: model.to_owned(), place })
    }

    pub fn file(&self, name: &str) -> Result<PathBuf, Error> {
        Ok(self.files(&[name])?.remove(0))
    }

    /// `None` if the model has no such file or, without a network, if the cache has none.
    pub fn optional_file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        self.require_contained(name)?;
        match &self.place {
            Location::Local { config, .. } if name == CONFIG => present(config.clone()),
            Location::Local { folder, .. } => present(folder.join(name)),
            Location::Hub(repo) => repo.optional_file(name),
        }
    }

    /// `config.json`, which is an object.
    pub fn config(&self) -> Result<Value, Error> {
        json::read_object(&self.file(CONFIG)?).map(Value::Object)
    }

    /// The same, with the `quantization_config` that some of ModelOpt's checkpoints keep in a file of its own.
    pub fn model_config(&self) -> Result<Value, Error> {
        let mut config = self.config()?;
        if config["quantization_config"].is_null()
            && let Some(path) = self.optional_file(MODELOPT)?
        {
            config["quantization_config"] = json::read_object(&path)?.into();
        }
        Ok(config)
    }

    /// Downloads the safetensors files that are not yet here, and validates their headers.
    pub fn weights(&self) -> Result<Weights, Error> {
        let find = |name| match &self.place {
            Location::Local { .. } => self.optional_file(name),
            Location::Hub(repo) => repo.alternative_file(name),
        };
        // An index in the cache says that the model is sharded, which saves asking for the single file.
        let sharded = matches!(&self.place, Location::Hub(repo) if repo.cached(INDEX).is_some());
        let weights = if !sharded && let Some(single) = find(SINGLE)? {
            Weights::open(vec![single])?
        } else if let Some(index) = find(INDEX)? {
            self.sharded_weights(&index)?
        } else {
            return Err(self.absent(&format!("{SINGLE} or {INDEX}")));
        };
        if let Location::Hub(repo) = &self.place {
            repo.remember_revision();
        }
        Ok(weights)
    }

    /// Each tensor's name and bytes. From the Hub it fetches only the files' headers.
    pub fn tensor_sizes(&self) -> Result<Vec<(String, u64)>, Error> {
        let shards = match self.optional_file(INDEX)? {
            Some(index) => json::read::<Index>(&index, INDEX_BYTES_MAX)?.weight_map.into_values().collect(),
            None => BTreeSet::from([SINGLE.to_owned()]),
        };
        let shards = Vec::from_iter(shards);
        let read = |names: &[String]| names.iter().map(|name| self.header(name)).collect::<Result<Vec<_>, _>>();
        thread::scope(|scope| {
            let shares = shards.chunks(shards.len().div_ceil(HEADER_READERS).max(1));
            let readers: Vec<_> = shares.map(|names| scope.spawn(move || read(names))).collect();
            let headers = readers.into_iter().map(|reader| reader.join().expect("reading a header does not panic"));
            Ok(headers.collect::<Result<Vec<_>, Error>>()?.into_iter().flatten().flat_map(Header::sizes).collect())
        })
    }

    fn header(&self, name: &str) -> Result<Header, Error> {
        self.require_contained(name)?;
        match &self.place {
            Location::Local { .. } => Ok(header::open(&self.file(name)?)?.0),
            Location::Hub(repo) => repo.header(name)?.ok_or_else(|| self.absent(name)),
        }
    }

    fn sharded_weights(&self, index: &Path) -> Result<Weights, Error> {
        let Index { weight_map } = json::read(index, INDEX_BYTES_MAX)?;
        let shards: BTreeSet<_> = weight_map.values().map(String::as_str).collect();
        let weights = Weights::open(self.files(&Vec::from_iter(shards))?)?;
        match weight_map.iter().find(|(name, _)| weights.shape(name).is_none()) {
            Some((name, shard)) => Err(Error::BadInput(format!(
                "{} puts tensor {name:?} in {shard}, which lacks it; \
                 copy all the weights and their index from one save of the model",
                index.display()
            ))),
            None => Ok(weights),
        }
    }

    fn files(&self, names: &[&str]) -> Result<Vec<PathBuf>, Error> {
        names.iter().try_for_each(|name| self.require_contained(name))?;
        match &self.place {
            Location::Local { .. } => {
                names.iter().map(|name| self.optional_file(name)?.ok_or_else(|| self.absent(name))).collect()
            }
            Location::Hub(repo) => repo.files(names),
        }
    }

    fn require_contained(&self, name: &str) -> Result<(), Error> {
        if names::is_contained(name) {
            return Ok(());
        }
        let model = &self.model;
        Err(Error::BadInput(format!("{model} names the file {name:?}, outside its folder; use another copy of it")))
    }

    fn absent(&self, name: &str) -> Error {
        match &self.place {
            Location::Local { folder, .. } => {
                let entries = fs::read_dir(folder).into_iter().flatten().flatten();
                let files: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
                Error::BadInput(format!("{} has no {name}; {}", folder.display(), names::explain_absence(&files)))
            }
            Location::Hub(repo) => repo.absent(name),
        }
    }
}

/// `None` where `model` is not here and can be an id on the Hub.
fn local_place(model: &str) -> Result<Option<Location>, Error> {
    let path = Path::new(model);
    let refuse = |reason| Err(Error::BadInput(format!("{model:?} {reason}")));
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    match (fs::metadata(path), extension.to_str()) {
        (Ok(found), _) if found.is_dir() => {
            Ok(Some(Location::Local { folder: path.into(), config: path.join(CONFIG) }))
        }
        (_, Some("gguf")) => refuse("is a GGUF file, which is not supported; give a model with safetensors weights"),
        (_, Some("safetensors" | "bin")) => refuse("is a file of weights; give its folder, which holds config.json"),
        (Ok(_), _) => {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
            Ok(Some(Location::Local { folder: folder.into(), config: path.into() }))
        }
        (Err(_), extension) if extension != Some("json") && names::is_hub_id(model) => Ok(None),
        (Err(cause), _) if cause.kind() == ErrorKind::NotFound => {
            refuse("is no folder or file here; check the path, or give an id on the Hub, such as owner/name")
        }
        (Err(cause), _) => Err(Error::reading(path)(cause)),
    }
}

fn present(path: PathBuf) -> Result<Option<PathBuf>, Error> {
    Ok(path.try_exists().map_err(Error::reading(&path))?.then_some(path))
}
