//! Whether an adapter belongs to a model: every tensor of it must be read, or be known to change no answer.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use plimsoll_graph::{AdapterSlots, HEAD_MODULE};
use plimsoll_hub::Weights;

use crate::config::{MERGE, PeftConfig};
use crate::names::{EMBEDDING_PAIR, LINEAR_PAIR, ends_with, inner, is_in_tower, layer_of, trained};
use crate::tensors::{self, AdapterTensors, OTHER_BASE};

/// Values that are read at a time.
const PIECE_VALUES: usize = 16 << 10;
/// What checkpoints call the embedding, and then a head of its own.
const TABLES: [[&str; 3]; 2] = [
    ["embed_tokens.weight", "token_embd.weight", "embed.weight"],
    ["lm_head.weight", "output.weight", "unembed.weight"],
];

/// The model that adapters are for.
pub struct AdapterBase {
    /// Of the whole model.
    pub slots: AdapterSlots,
    /// How the names start of its modules that no answer depends on.
    pub skipped_modules: Vec<String>,
    /// Its id on the Hub, or its path.
    pub name: String,
    pub tables: LazyLock<BaseTables, Box<dyn FnOnce() -> BaseTables + Send>>,
}

/// The model's embedding and head, or why they cannot be read.
type BaseTables = Result<Weights, String>;

/// Opening a checkpoint takes more memory than the ledger has for it while requests are served.
pub fn base_tables(checkpoint: Weights) -> Weights {
    checkpoint.keeping(|name| TABLES.as_flattened().contains(&inner(name)))
}

impl AdapterBase {
    /// Gives the digest of an adapter that can be served, or else the cause and the cure.
    pub fn check(&self, folder: &Path) -> Result<[u8; 32], String> {
        let (saved, config) = tensors::open(folder, &self.slots)?;
        config.refuse_variants()?;
        let adapter = AdapterTensors::new(saved, &config, &self.slots)?;
        let (weights, pairs) = (&adapter.saved.weights, || adapter.pairs.iter().flatten());
        let read = BTreeSet::from_iter(pairs().flat_map(|pair| &pair.tensors).map(String::as_str));
        for name in weights.names().filter(|name| !read.contains(name)) {
            self.check_unread(weights, name)?;
        }
        let Some(rank) = pairs().map(|pair| pair.rank).max() else {
            return Err(format!("it changes none of this model's layers; {OTHER_BASE}"));
        };
        let is_target = |name: &&&str| config.may_target(trained(name.rsplit_once(".lora_").unwrap_or_default().0));
        if let Some(name) = read.iter().find(|name| !is_target(name)) {
            return Err(format!(
                "PEFT would ignore its tensor {name:?}, which `target_modules` leaves out; use the config that was saved \
                 with the tensors"
            ));
        }
        self.check_depth(&config, &adapter)?;
        if rank > self.slots.rank_max() {
            let most = self.slots.rank_max();
            return Err(format!(
                "its rank is {rank}, and --max-lora-rank is {most}; serve with --max-lora-rank {rank}"
            ));
        }
        let changes_tables = [adapter.pairs.first(), adapter.pairs.last()].iter().flatten().any(|pair| pair.is_some());
        if changes_tables && config.is_set("ensure_weight_tying") {
            return Err(format!(
                "it ties its embedding to its head (`ensure_weight_tying`), which is not supported; {MERGE}"
            ));
        }
        for name in read {
            let is_finite = |bits: &u16| bits & 0x7f80 != 0x7f80;
            for piece in pieces(weights, name) {
                if !read_piece(weights, name, piece)?.iter().all(is_finite) {
                    return Err(format!(
                        "its tensor {name:?} has values that are not finite; use an earlier checkpoint of it"
                    ));
                }
            }
        }
        if let Some(other) = config.other_base(&self.name) {
            tracing::warn!("the adapter in {folder:?} says that it is for {other:?}, and the model is {:?}", self.name);
        }
        if let Some(name) = weights.names().find(|name| is_in_tower(name)) {
            tracing::warn!(
                "the adapter in {folder:?} has tensors for a tower, such as {name:?}, which are not applied; if it was \
                 trained on images, {MERGE}"
            );
        }
        let digest = adapter.saved.digest;
        adapter.close().map(|()| digest)
    }

    fn check_unread(&self, weights: &Weights, name: &str) -> Result<(), String> {
        let own = inner(name);
        if is_in_tower(name) || self.skipped_modules.iter().any(|start| own.starts_with(inner(start))) {
            return Ok(());
        }
        let copied = own.strip_suffix(".weight").map(|module| module.trim_end_matches(".base_layer"));
        let tables = [inner(self.slots.sections[0].module()), HEAD_MODULE];
        if let Some(table) = tables.iter().position(|&module| copied == Some(module)) {
            return self.check_copy(weights, name, table);
        }
        let is_lora = [LINEAR_PAIR, EMBEDDING_PAIR].as_flattened().iter().any(|ending| name.ends_with(ending));
        Err(if own.contains(".experts.") {
            format!("its tensor {name:?} is for routed experts, whose adapters are not supported; {MERGE}")
        } else if own.contains(".kv_b_proj.") {
            format!("its tensor {name:?} is for kv_b_proj, which latent attention applies in another form; {MERGE}")
        } else if is_lora {
            format!("its tensor {name:?} fits no module of this model that takes an adapter; {OTHER_BASE}, or {MERGE}")
        } else {
            format!("its tensor {name:?} is no part of plain LoRA, and ignoring it would give wrong answers; {MERGE}")
        })
    }

    /// PEFT saves the model's embedding and head beside any adapter of theirs, and loads them over the model's.
    fn check_copy(&self, weights: &Weights, name: &str, table: usize) -> Result<(), String> {
        let base = self.tables.as_ref()?;
        let find = |table: usize| base.names().find(|name| TABLES[table].contains(&inner(name)));
        let Some(own) = find(table).or_else(|| find(1 - table)).filter(|own| base.dtype(own).is_some()) else {
            return Err(format!(
                "its tensor {name:?} cannot be compared with the model's, which is quantised; if training left that \
                 tensor alone, save the adapter with save_embedding_layers=False"
            ));
        };
        let differs = || Err(format!("its tensor {name:?} differs from the model's, as after adding tokens; {MERGE}"));
        if base.shape(own) != weights.shape(name) {
            return differs();
        }
        for piece in pieces(weights, name) {
            if read_piece(weights, name, piece.clone())? != read_piece(base, own, piece)? {
                return differs();
            }
        }
        Ok(())
    }

    /// Two models of a family may have the same widths, and differ only in their count of layers.
    fn check_depth(&self, config: &PeftConfig, adapter: &AdapterTensors) -> Result<(), String> {
        let (targets, sections) = (config.targets_in_every_layer(), || self.slots.sections.iter().zip(&adapter.pairs));
        let is_target = |module: &str| targets.iter().any(|target| ends_with(module, target));
        let wanted =
            sections().map(|(section, _)| section.module()).filter(|it| is_target(it)).filter_map(layer_of).max();
        let found = sections().filter(|(_, pair)| pair.is_some()).filter_map(|(it, _)| layer_of(it.module())).max();
        match wanted.zip(found) {
            Some((wanted, found)) if found < wanted => Err(format!(
                "its config is for every layer, but its tensors end at layer {found}, and this model goes on to layer \
                 {wanted}; {OTHER_BASE}"
            )),
            _ => Ok(()),
        }
    }
}

/// The rows and columns of each piece of a matrix.
fn pieces(weights: &Weights, name: &str) -> impl Iterator<Item = [Range<usize>; 2]> + use<> {
    let [rows, columns] =
        [0, 1].map(|axis| weights.shape(name).and_then(|shape| shape.get(axis).copied()).unwrap_or(0));
    let cut = |len: usize, most: usize| (0..len).step_by(most).map(move |start| start..len.min(start + most));
    let height = (PIECE_VALUES / columns.max(1)).max(1);
    cut(rows, height).flat_map(move |rows| cut(columns, PIECE_VALUES).map(move |columns| [rows.clone(), columns]))
}

fn read_piece(weights: &Weights, name: &str, [rows, columns]: [Range<usize>; 2]) -> Result<Vec<u16>, String> {
    let mut bits = vec![0; rows.len() * columns.len()];
    weights.read_bf16(name, rows, columns, &mut bits).map_err(|error| error.to_string())?;
    Ok(bits)
}
