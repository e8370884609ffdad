//! Granite 4 is Granite with Mamba2 in most layers, no rotations in the others, and an MLP beside any experts.

use plimsoll_graph::{Factor, TensorId};

use super::granite;
use crate::blocks::{Builder, Mlp};
use crate::config::{ModelConfig, most};
use crate::decoder::{Decoder, Moe};
use crate::mamba::{Mamba2, MambaKeys};
use crate::stack::{Layer, LayerBlocks};
use crate::{CheckpointHints, Error, Model};

const MAMBA: MambaKeys = MambaKeys {
    heads: ("mamba_n_heads", 128),
    groups: ("mamba_n_groups", 1),
    state: ("mamba_d_state", 256),
    taps: ("mamba_d_conv", 4),
    conv_bias: "mamba_conv_bias",
};

struct Granite4<'a> {
    decoder: &'a Decoder,
    /// For each layer.
    mamba: Vec<Option<Mamba2>>,
    experts: Option<Moe>,
    shared: Mlp,
}

pub(super) fn build(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    config.require_text("normalization_function", "rmsnorm", "this family's norms are RMS norms")?;
    config.require_text("hidden_act", "silu", "this family's activation is silu")?;
    let mut decoder = granite::read(config)?;
    match config.text("position_embedding_type")? {
        Some("rope") => {}
        None | Some("nope") => {
            decoder.stack.ropes.clear();
            decoder.rotates.fill(false);
        }
        Some(_) => return Err(config.unsupported("position_embedding_type", "rope and nope work")),
    }
    let (layers, key) = (decoder.stack.layers, config.spelling(["layers_block_type", "layer_types"]));
    let is_mamba =
        config.layer_kinds(key, layers, ["full_attention", "linear_attention"])?.unwrap_or(vec![true; layers]);
    let mamba = is_mamba.contains(&true).then(|| read_mamba(config, decoder.stack.hidden)).transpose()?;
    let has_experts = config.index("num_local_experts", 8)? > 0;
    let width = config.size("shared_intermediate_size", 1024, most::WIDTH)?;
    let blocks = Granite4 {
        decoder: &decoder,
        mamba: is_mamba.iter().map(|&is_mamba| mamba.filter(|_| is_mamba)).collect(),
        experts: has_experts.then(|| granite::read_experts(config, &decoder, hints)).transpose()?,
        shared: Mlp { projections: granite::EXPERTS, width, ..decoder.mlp },
    };
    Ok(decoder.stack.build(blocks, decoder.context, hints))
}

fn read_mamba(config: &ModelConfig, hidden: usize) -> Result<Mamba2, Error> {
    const KEY: &str = "mamba_d_head";
    let width = hidden * config.size("mamba_expand", 2, most::PICKS)?;
    Mamba2::read(config, MAMBA, |heads| {
        let is_auto = matches!(config.text(KEY), Ok(None | Some("auto")));
        let head_dim = if is_auto { width / heads } else { config.size(KEY, 1, most::HEAD_DIM)? };
        if head_dim * heads != width || head_dim > most::HEAD_DIM {
            return Err(config.invalid(KEY, &format!("the size at which {heads} heads have {width} values in all")));
        }
        Ok(head_dim)
    })
}

impl LayerBlocks for Granite4<'_> {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let Some(mamba) = self.mamba[layer.index] else { return self.decoder.attention(b, layer, x) };
        let x = mamba.build(b, &layer.name("mamba"), x);
        b.scale(x, Factor::Constant(self.decoder.residual_scale))
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let routed = self.experts.map(|experts| experts.build(b, layer, x));
        let shared = b.mlp(&layer.name("shared_mlp"), x, self.shared);
        let x = routed.map_or(shared, |routed| b.add(routed, shared));
        b.scale(x, Factor::Constant(self.decoder.residual_scale))
    }
}
