//! Where a model's files come from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;

use plimsoll_gguf::GgufVocabulary;
use serde::Deserialize;
use serde_json::Value;

use crate::gguf::{self, GgufModel};
use crate::header::{self, SafetensorsHeader};
use crate::location::Location;
use crate::opening::{self, Opened};
use crate::{CONFIG, Error, HubSettings, Weights, json, mistral, names};

pub(crate) const SINGLE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
const MODELOPT: &str = "hf_quant_config.json";
const INDEX_BYTES_MAX: u64 = 128 << 20;
/// A large model has hundreds of shards, and each header costs two round trips.
const HEADER_READERS: usize = 8;

/// A model's files, in a folder or at one commit on the Hub. Only `weights` fetches a weight.
pub struct Source {
    model: String,
    place: Location,
    /// Empty for a model in safetensors.
    gguf_parts: Vec<String>,
    gguf_choices: Vec<String>,
    gguf: OnceLock<GgufModel>,
    /// Whether the config and the weights are read in Mistral's own format.
    is_mistral: bool,
}

/// The tokenizer's files, the chat template and the generation config. It holds a GGUF file's vocabulary.
pub struct TextFiles<'a> {
    source: &'a Source,
    tokens: usize,
    vocabulary: OnceLock<GgufVocabulary>,
}

pub enum TextFile {
    Saved(PathBuf),
    /// What the file at `origin` implies: a GGUF file, or a vocabulary of another kind.
    Derived {
        origin: PathBuf,
        text: String,
    },
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Source {
    /// `model` is a folder, a JSON config with the other files beside it, an id on the Hub, or a name of a GGUF file.
    pub fn open(model: &str, revision: Option<&str>) -> Result<Source, Error> {
        Source::open_with(model, revision, &HubSettings::from_env())
    }

    pub fn open_with(model: &str, revision: Option<&str>, settings: &HubSettings) -> Result<Source, Error> {
        let Opened { place, gguf, choices, is_mistral } = opening::open(model, revision, settings)?;
        let gguf_parts = gguf.as_deref().map(gguf::names::parts).unwrap_or_default();
        Ok(Source {
            model: model.to_owned(),
            place,
            gguf_parts,
            gguf_choices: choices,
            gguf: OnceLock::new(),
            is_mistral,
        })
    }

    /// Takes Mistral's own files, if the model has those beside transformers'.
    pub fn preferring_mistral(self) -> Result<Self, Error> {
        Ok(Self { is_mistral: self.gguf_parts.is_empty() && self.optional_file(mistral::PARAMS)?.is_some(), ..self })
    }

    /// The file of all the weights, and the index of their shards.
    fn weight_files(&self) -> [&'static str; 2] {
        if self.is_mistral { [mistral::SINGLE, mistral::INDEX] } else { [SINGLE, INDEX] }
    }

    /// Where no file was named in a folder or a repository of GGUF files: a name that opens each of its models.
    pub fn gguf_choices(&self) -> &[String] {
        &self.gguf_choices
    }

    /// Fails if a GGUF file's header shows a tokenizer of a kind that we lack.
    pub fn check_tokenizer(&self) -> Result<(), Error> {
        let Some(model) = self.gguf()? else { return Ok(()) };
        model.headers.check_tokenizer().map_err(gguf::fault(&self.place, &self.gguf_parts[0]))
    }

    /// For a model whose embedding has this many tokens.
    pub fn text_files(&self, tokens: usize) -> TextFiles<'_> {
        TextFiles { source: self, tokens, vocabulary: OnceLock::new() }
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

    /// The same for a file that changes what the model is. A GGUF file has no others.
    pub(crate) fn hint_file(&self, name: &str, expected: bool) -> Result<Option<PathBuf>, Error> {
        match &self.place {
            _ if !self.gguf_parts.is_empty() => Ok(None),
            Location::Hub(repo) if expected => repo.likely_file(name),
            Location::Hub(repo) => repo.unlikely_file(name),
            Location::Local { .. } => self.optional_file(name),
        }
    }

    /// `config.json`, which is an object, or the one that a GGUF file or `params.json` implies.
    pub fn config(&self) -> Result<Value, Error> {
        if let Some(model) = self.gguf()? {
            return Ok(model.config.clone());
        } else if self.is_mistral {
            return mistral::config(&self.file(mistral::PARAMS)?);
        }
        json::read_object(&self.file(CONFIG)?).map(Value::Object)
    }

    /// The same, with the `quantization_config` that some of ModelOpt's checkpoints keep in a file of its own, and
    /// with the `image_processor` of a model that has a vision tower.
    pub fn model_config(&self) -> Result<Value, Error> {
        let mut config = self.config()?;
        if config["quantization_config"].is_null()
            && let Some(path) = self.optional_file(MODELOPT)?
        {
            config["quantization_config"] = json::read_object(&path)?.into();
        }
        self.add_image_processor(&mut config);
        Ok(config)
    }

    /// Downloads the files of weights that are not yet here, and validates their headers.
    pub fn weights(&self) -> Result<Weights, Error> {
        self.weights_with(&[])
    }

    /// With those of some folders too, whose tensors are named as in `2_Dense/linear.weight`.
    pub fn weights_with(&self, folders: &[String]) -> Result<Weights, Error> {
        let find = |name| match &self.place {
            Location::Local { .. } => self.optional_file(name),
            Location::Hub(repo) => repo.alternative_file(name),
        };
        let [single, index] = self.weight_files();
        // An index in the cache says that the model is sharded, which saves asking for the single file.
        let sharded = matches!(&self.place, Location::Hub(repo) if repo.cached(index).is_some());
        let mut weights = if let Some(model) = self.gguf()? {
            let paths = self.files(&Vec::from_iter(self.gguf_parts.iter().map(String::as_str)))?;
            Weights::of_gguf(paths, &model.headers)?
        } else if !sharded && let Some(single) = find(single)? {
            Weights::open(vec![single])?
        } else if let Some(index) = find(index)? {
            self.sharded_weights(&index)?
        } else {
            return Err(self.absent(&format!("{single} or {index}")));
        };
        if self.is_mistral {
            weights = mistral::restate(weights, &self.config()?)?;
        }
        for folder in folders {
            weights.add(self.file(&format!("{folder}/{SINGLE}"))?, &format!("{folder}/"))?;
        }
        if let Location::Hub(repo) = &self.place {
            repo.remember_revision();
        }
        Ok(weights)
    }

    /// Each tensor's name and bytes. From the Hub it fetches only the files' headers.
    pub fn tensor_sizes(&self) -> Result<Vec<(String, u64)>, Error> {
        if let Some(model) = self.gguf()? {
            return Ok(model.headers.tensors().map(|it| (it.name.clone(), it.bytes.end - it.bytes.start)).collect());
        }
        let [single, index] = self.weight_files();
        let shards = match self.optional_file(index)? {
            Some(index) => shards(&index)?,
            None => BTreeSet::from([single.to_owned()]),
        };
        let shards = Vec::from_iter(shards);
        let read = |names: &[String]| names.iter().map(|name| self.header(name)).collect::<Result<Vec<_>, _>>();
        thread::scope(|scope| {
            let shares = shards.chunks(shards.len().div_ceil(HEADER_READERS).max(1));
            let readers: Vec<_> = shares.map(|names| scope.spawn(move || read(names))).collect();
            let headers = readers.into_iter().map(|reader| reader.join().expect("reading a header does not panic"));
            Ok(headers
                .collect::<Result<Vec<_>, Error>>()?
                .into_iter()
                .flatten()
                .flat_map(SafetensorsHeader::sizes)
                .collect())
        })
    }

    fn header(&self, name: &str) -> Result<SafetensorsHeader, Error> {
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
        self.place.absent(name)
    }

    /// `None` for a model in safetensors.
    fn gguf(&self) -> Result<Option<&GgufModel>, Error> {
        if !self.gguf_parts.is_empty() && self.gguf.get().is_none() {
            if let [_, _, ..] = self.gguf_choices[..] {
                let (file, model) = (&self.gguf_parts[0], &self.model);
                tracing::info!("taking {file}; for another of the files, add its type, as in {model}:Q8_0");
            }
            let read = GgufModel::read(&self.place, &self.gguf_parts)?;
            self.gguf.get_or_init(|| read);
        }
        Ok(self.gguf.get())
    }
}

impl TextFiles<'_> {
    /// `None` if the model has no such file.
    pub fn get(&self, name: &str) -> Result<Option<TextFile>, Error> {
        let Source { place, gguf_parts, .. } = self.source;
        let Some(first) = gguf_parts.first() else {
            let saved = self.source.optional_file(name)?;
            return saved.map_or_else(|| self.source.implied_text_file(name), |path| Ok(Some(TextFile::Saved(path))));
        };
        let vocabulary = match self.vocabulary.get() {
            Some(vocabulary) => vocabulary,
            None => {
                let read = gguf::vocabulary(place, first, self.tokens)?;
                self.vocabulary.get_or_init(|| read)
            }
        };
        let text = vocabulary.file(name).map_err(gguf::fault(place, first))?;
        Ok(text.map(|text| TextFile::Derived { origin: place.shown(first), text }))
    }
}

impl From<PathBuf> for TextFile {
    fn from(path: PathBuf) -> Self {
        TextFile::Saved(path)
    }
}

pub(crate) fn shards(index: &Path) -> Result<BTreeSet<String>, Error> {
    Ok(json::read::<Index>(index, INDEX_BYTES_MAX)?.weight_map.into_values().collect())
}

fn present(path: PathBuf) -> Result<Option<PathBuf>, Error> {
    Ok(path.try_exists().map_err(Error::reading(&path))?.then_some(path))
}
