//! Nemotron-H and Nemotron 3. A layer has one block: Mamba2, attention with no rotations, an MLP, or experts. MLPs and
//! experts have no gate, and the experts may work in a narrower space.

use plimsoll_graph::{Activation, Attention, Experts, Op, Span, TensorId};

use crate::blocks::{Builder, Mlp, Projections, Stored};
use crate::config::{ModelConfig, most};
use crate::decoder::read_attention;
use crate::mamba::{Mamba2, MambaKeys};
use crate::router::SigmoidRouter;
use crate::stack::{ContextLimits, Defaults, Layer, Layers, Names, Stack};
use crate::{CheckpointHints, Error, MAX_CONTEXT, Model};

const DEFAULTS: Defaults = Defaults {
    vocab: 131_072,
    hidden: 4096,
    width: 21504,
    layers: 4,
    heads: 32,
    kv_heads: Some(8),
    head_dim: Some(128),
    eps: 1e-5,
    theta: 1e4,
    max_positions: 4096,
};
const NAMES: Names =
    Names { body: "backbone", embedding: "embeddings", attention_norm: "norm", final_norm: "norm_f", ..Names::USUAL };
const MLP: Projections = Projections::new(Stored::Stacked("up_proj.weight"), "down_proj.weight");
const EXPERTS: Projections = Projections::new(Stored::Stacked("*.up_proj.weight"), "*.down_proj.weight");
const FUSED_EXPERTS: Projections = Projections::new(Stored::Stacked("up_proj"), "down_proj");

#[derive(Clone, Copy)]
enum Block {
    Mamba(Mamba2),
    Attention(Attention),
    Mlp(Mlp),
    Experts(SparseMlp),
}

#[derive(Clone, Copy)]
struct SparseMlp {
    router: SigmoidRouter,
    expert: Mlp,
    shared: Mlp,
    latent: Option<usize>,
}

/// For each layer.
struct NemotronH(Vec<Block>);

pub(super) fn build(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    for key in ["use_bias", "mlp_bias", "attention_bias"] {
        config.require(key, false, "this family's published projections have no bias")?;
    }
    config.refuse("sliding_window", "this family's attention sees the whole context")?;
    config.require_text("mlp_hidden_act", "relu2", "this family's MLPs use relu2")?;
    config.require_text("mamba_hidden_act", "silu", "this family's convolutions use silu")?;
    let (pattern, tied) = (read_pattern(config)?, config.flag("tie_word_embeddings", false)?);
    let is_renamed = ["model.norm_f.weight", "model.norm.weight"].into_iter().any(hints.has);
    let names = if is_renamed { Names { body: "model", ..NAMES } } else { NAMES };
    let mut stack =
        Stack { names, layers: pattern.len(), ..Stack::read_causal(config, DEFAULTS, tied, "layer_norm_epsilon")? };
    // transformers has saved the table under this name too.
    if (hints.has)(&format!("{}.embedding.weight", names.body)) {
        stack.names.embedding = "embedding";
    }
    let mlp = |key, default| {
        Ok::<_, Error>(Mlp {
            projections: MLP,
            width: config.size(key, default, most::WIDTH)?,
            activation: Activation::SquaredRelu,
        })
    };
    let block = |letter| match letter {
        'M' => read_mamba(config).map(Block::Mamba),
        '*' => read_attention(config, "", stack.hidden, DEFAULTS).map(Block::Attention),
        '-' => mlp("intermediate_size", DEFAULTS.width).map(Block::Mlp),
        _ if config.index("n_shared_experts", 1)? != 1 => {
            Err(config.unsupported("n_shared_experts", "this family has one shared expert"))
        }
        _ => {
            let projections = if stack.has(hints, "mixer.experts.up_proj") { FUSED_EXPERTS } else { EXPERTS };
            Ok(Block::Experts(SparseMlp {
                router: SigmoidRouter::read(
                    config,
                    ["num_local_experts", "n_routed_experts"],
                    SigmoidRouter::new(8, 2),
                )?,
                expert: Mlp { projections, ..mlp("moe_intermediate_size", 7688)? },
                shared: mlp("moe_shared_expert_intermediate_size", 7688)?,
                latent: config.optional_size("moe_latent_size", most::HIDDEN)?,
            }))
        }
    };
    let blocks = NemotronH(pattern.chars().map(block).collect::<Result<_, _>>()?);
    let max = config.size("max_position_embeddings", DEFAULTS.max_positions, most::POSITIONS)?.min(MAX_CONTEXT);
    let mut model = stack.build(blocks, ContextLimits { max, short: None }, hints);
    model.skipped_modules.push("mtp.".into());
    Ok(model)
}

/// A letter for each layer, as the published configs have them. transformers saves a list of names.
fn read_pattern(config: &ModelConfig) -> Result<String, Error> {
    let key = config.spelling(["layers_block_type", config.spelling(["layer_types", "hybrid_override_pattern"])]);
    let letter = |name| match name {
        "linear_attention" | "mamba" => 'M',
        "full_attention" | "attention" => '*',
        "mlp" => '-',
        "moe" => 'E',
        _ => '?',
    };
    let pattern = match key {
        "hybrid_override_pattern" => config.text(key)?.unwrap_or("ME*-").to_owned(),
        _ => config.names(key).into_iter().map(letter).collect(),
    };
    if pattern.contains(|letter| !"M*-E".contains(letter)) {
        return Err(config.unsupported(key, "this family's layers are mamba (M), attention (*), mlp (-) or moe (E)"));
    } else if !(1..=most::LAYERS).contains(&pattern.len()) {
        return Err(config.invalid(key, &format!("the kinds of 1 to {} layers", most::LAYERS)));
    } else if !pattern.contains(['M', '*']) {
        return Err(config.invalid(key, "such that some layer is mamba or attention"));
    }
    Ok(pattern)
}

fn read_mamba(config: &ModelConfig) -> Result<Mamba2, Error> {
    let keys = MambaKeys {
        heads: ("mamba_num_heads", 128),
        groups: (config.spelling(["mamba_n_groups", "n_groups"]), 8),
        state: ("ssm_state_size", 128),
        taps: (config.spelling(["mamba_d_conv", "conv_kernel"]), 4),
        conv_bias: config.spelling(["mamba_conv_bias", "use_conv_bias"]),
    };
    Mamba2::read(config, keys, |_| config.size("mamba_head_dim", 64, most::HEAD_DIM))
}

impl Layers for NemotronH {
    fn layer(&self, b: &mut Builder, layer: Layer) -> TensorId {
        let (x, name) = (b.norm(&layer.name("norm"), layer.residual), layer.name("mixer"));
        let x = match self.0[layer.index] {
            Block::Mamba(mamba) => mamba.build(b, &name, x),
            Block::Attention(op) => b.attention(&name, x, None, op, Projections::ATTENTION),
            Block::Mlp(mlp) => b.plain_mlp(&name, x, mlp),
            Block::Experts(sparse) => sparse.build(b, &name, x),
        };
        b.add(layer.residual, x)
    }
}

impl SparseMlp {
    fn build(self, b: &mut Builder, block: &str, x: TensorId) -> TensorId {
        let (Self { router, expert, shared, latent }, hidden) = (self, Span::replicated(b.graph[x].width));
        let name = |part: &str| format!("{block}.{part}");
        let picks = router.build(b, &name("gate"), name("gate.e_score_correction_bias"), x);
        let inner = latent.map_or(x, |width| b.module(&name("fc1_latent_proj"), x, Span::replicated(width), false));
        let [up, down] = b.expert_weights(&name("experts"), expert, router.count, b.graph[inner].width, false);
        let op = Op::Experts(Experts::new(up, down, expert.activation, 0..router.chosen));
        let routed = b.graph.push(name("experts"), op, &[inner, picks]);
        let routed = if latent.is_some() { b.module(&name("fc2_latent_proj"), routed, hidden, false) } else { routed };
        let shared = b.plain_mlp(&name("shared_experts"), x, shared);
        b.add(routed, shared)
    }
}
