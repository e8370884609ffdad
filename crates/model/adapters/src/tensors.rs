//! An adapter's tensors, matched with a model's sections.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use plimsoll_graph::{AdapterSlots, LowRankPair, Section, Values};
use plimsoll_hub::SavedAdapter;

use crate::config::PeftConfig;
use crate::names::{EMBEDDING_PAIR, LINEAR_PAIR, inner, trained};
use crate::pattern::MATCHING_BYTES;

/// A config may name each module three times, and a header has two tensors for each. Both may have a tower's too.
const TOWER_SECTIONS: u64 = 512;
const CONFIG_BYTES_FOR_A_SECTION: u64 = 96;
const HEADER_BYTES_FOR_A_SECTION: u64 = 384;
/// What parsed JSON takes. A config that is one long list of digits comes near it.
const HEAP_FOR_A_CONFIG_BYTE: u64 = 40;
const HEAP_FOR_A_HEADER_BYTE: u64 = 8;
/// For hashing and converting.
const BUFFER_BYTES: u64 = 192 << 10;

pub(crate) const OTHER_BASE: &str = "it was made for another model, so serve it with that one";

pub struct AdapterTensors {
    /// One for each section.
    pub pairs: Vec<Option<LowRankPair>>,
    pub(crate) saved: SavedAdapter,
}

/// The most heap that one thread takes to check an adapter or to read it.
pub fn reading_bytes(slots: &AdapterSlots) -> u64 {
    let [config, header] = file_limits(slots);
    config * HEAP_FOR_A_CONFIG_BYTE + header * HEAP_FOR_A_HEADER_BYTE + MATCHING_BYTES + BUFFER_BYTES
}

fn file_limits(slots: &AdapterSlots) -> [u64; 2] {
    [CONFIG_BYTES_FOR_A_SECTION, HEADER_BYTES_FOR_A_SECTION]
        .map(|each| each * (slots.sections.len() as u64 + TOWER_SECTIONS))
}

pub(crate) fn open(folder: &Path, slots: &AdapterSlots) -> Result<(SavedAdapter, PeftConfig), String> {
    let [config_bytes, header_bytes] = file_limits(slots);
    let (saved, config) = SavedAdapter::open(folder, config_bytes, header_bytes).map_err(|error| error.to_string())?;
    Ok((saved, PeftConfig(config.into())))
}

impl AdapterTensors {
    /// Opens files that [`crate::AdapterBase::check`] gave this digest for.
    pub fn reopen(folder: &Path, digest: [u8; 32], slots: &AdapterSlots) -> Result<Self, String> {
        let (saved, config) = open(folder, slots)?;
        if saved.digest != digest {
            return Err(format!("the files in {} have changed since it was loaded", folder.display()));
        }
        Self::new(saved, &config, slots)
    }

    pub(crate) fn new(saved: SavedAdapter, config: &PeftConfig, slots: &AdapterSlots) -> Result<Self, String> {
        let stored = |ending: &str| -> BTreeMap<&str, &str> {
            let modules = saved.weights.names().filter_map(|name| name.strip_suffix(ending));
            modules.map(|module| (inner(module), module)).collect()
        };
        let kinds = [EMBEDDING_PAIR, LINEAR_PAIR].map(|endings| (endings, stored(endings[0])));
        let mut found = Vec::new();
        for (index, section) in slots.sections.iter().enumerate() {
            let (endings, modules) = &kinds[index.min(1)];
            found.extend(modules.get(inner(section.module())).map(|&module| (index, module, endings)));
        }
        let modules = Vec::from_iter(found.iter().map(|&(_, module, _)| trained(module)));
        let mut pairs = vec![None; slots.sections.len()];
        for (&(index, module, endings), (rank, scale)) in found.iter().zip(config.ranks_and_scales(&modules)?) {
            let pair =
                LowRankPair { tensors: endings.map(|ending| format!("{module}{ending}")), rank: rank as usize, scale };
            check_pair(&saved, &slots.sections[index], &pair)?;
            pairs[index] = Some(pair);
        }
        Ok(Self { pairs, saved })
    }

    pub fn read(&self, tensor: &str, rows: Range<usize>, columns: Range<usize>, out: Values) -> Result<(), String> {
        let Values::Bf16(out) = out else { unreachable!("a slot holds BF16") };
        self.saved.weights.read_bf16(tensor, rows, columns, out).map_err(|error| error.to_string())
    }

    /// After the last read: fails if what was read may not be what was hashed.
    pub fn close(self) -> Result<(), String> {
        if self.saved.has_changed() {
            Err("its tensors were being written while they were read".into())
        } else {
            Ok(())
        }
    }
}

fn check_pair(saved: &SavedAdapter, section: &Section, pair: &LowRankPair) -> Result<(), String> {
    let (module, [a, b], rank) = (section.module(), &pair.tensors, pair.rank);
    let [outputs, inputs] = [0, 1].map(|axis| section.outputs.shape[axis]);
    let (Some(a_shape), Some(b_shape)) = (saved.weights.shape(a), saved.weights.shape(b)) else {
        return Err(format!("it has the tensor {a:?}, but not {b:?}; copy or save it again"));
    };
    let stored_rank = a_shape.first().copied().unwrap_or(0);
    if a_shape != [stored_rank, inputs] || b_shape != [outputs, stored_rank] {
        return Err(format!(
            "its A and B for {module} have the shapes {a_shape:?} and {b_shape:?}, but in this model that module has \
             {inputs} inputs and {outputs} outputs; {OTHER_BASE}"
        ));
    }
    if let Some(name) = pair.tensors.iter().find(|name| saved.weights.dtype(name).is_none()) {
        let kind = saved.weights.type_name(name).unwrap_or_default();
        return Err(format!("its tensor {name:?} has the type {kind}; save it in F32, BF16 or F16"));
    }
    if stored_rank != rank || rank == 0 || !pair.scale.is_finite() {
        return Err(format!(
            "its tensors for {module} have rank {stored_rank}, and adapter_config.json gives them rank {rank} and the \
             scale {}; use the config that was saved with them",
            pair.scale
        ));
    }
    if section.rank_max == 0 {
        return Err(format!(
            "it changes {module}, which --lora-target-modules leaves out; add that module to the flag"
        ));
    }
    Ok(())
}
