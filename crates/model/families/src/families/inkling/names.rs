//! Inkling's tensors are named one way in the released checkpoints, and another by transformers.

use crate::CheckpointHints;
use crate::blocks::{Projections, Stored};
use crate::decoder::Moe;
use crate::stack::Names;

#[derive(Clone, Copy)]
pub(super) struct InklingNames {
    pub stack: Names,
    pub embedding_norm: &'static str,
    pub attention: &'static str,
    pub taps: &'static str,
    pub router_bias: &'static str,
    pub attention_stored: Projections,
    pub dense: Projections,
    pub routed: Projections,
    pub shared: Projections,
}

pub(super) const RELEASED: InklingNames = InklingNames {
    stack: Names {
        body: "model.llm",
        head: "model.llm.unembed",
        embedding: "embed",
        attention_norm: "attn_norm",
        mlp_norm: "mlp_norm",
        final_norm: "norm",
    },
    embedding_norm: "embed_norm",
    attention: "attn",
    taps: "weight",
    router_bias: "mlp.gate.bias",
    attention_stored: Projections::new(
        Stored::Apart(&["wq_du.weight", "wk_dv.weight", "wv_dv.weight", "wr_du.weight"]),
        "wo_ud.weight",
    ),
    dense: Projections::new(Stored::Interleaved("w13_dn.weight"), "w2_md.weight"),
    routed: Projections::new(Stored::Interleaved("w13_weight"), "w2_weight"),
    shared: Projections::new(Stored::Interleaved("shared_w13_weight"), "shared_w2_weight"),
};

pub(super) const TRANSFORMERS: InklingNames = InklingNames {
    stack: Names::USUAL,
    embedding_norm: "embed_tokens.embed_norm",
    attention: "self_attn",
    taps: "conv1d.weight",
    router_bias: "mlp.gate.e_score_correction_bias",
    attention_stored: Projections::new(
        Stored::Apart(&["q_proj.weight", "k_proj.weight", "v_proj.weight", "r_proj.weight"]),
        "o_proj.weight",
    ),
    dense: Projections::MLP,
    routed: Moe::FUSED,
    shared: Projections::new(Stored::Apart(&["gate_proj", "up_proj"]), "down_proj"),
};

impl InklingNames {
    /// Those that the checkpoint uses, or `usual` where it is not at hand.
    pub fn find(hints: CheckpointHints, usual: Self) -> Self {
        let all = [
            RELEASED,
            TRANSFORMERS,
            Self { stack: Names { body: "model.language_model", ..Names::USUAL }, ..TRANSFORMERS },
        ];
        all.into_iter().find(|names| (hints.has)(&format!("{}.norm.weight", names.stack.body))).unwrap_or(usual)
    }
}
