//! A file for each family.

mod bert;
mod deepseek;
pub(crate) mod gemma3;
pub(crate) mod gemma4;
mod gpt_oss;
mod granite;
mod idefics3;
mod inkling;
pub(crate) mod llama;
mod mistral;
mod modernbert;
mod nomic;
mod phi3;
pub(crate) mod qwen;
mod qwen3_5;
mod qwen3_vl;

use self::qwen3_5::Variant;
use crate::config::ModelConfig;
use crate::pooled::PooledBody;
use crate::{CheckpointHints, Error, Model};

type Build = fn(&ModelConfig, CheckpointHints) -> Result<Model, Error>;
type BuildEncoder = fn(&ModelConfig) -> Result<PooledBody, Error>;

/// The families that only pool, by `model_type`.
pub(crate) const ENCODERS: &[(&str, BuildEncoder)] = &[
    ("bert", bert::bert),
    ("modernbert", modernbert::build),
    ("mpnet", bert::mpnet),
    ("nomic_bert", nomic::build),
    ("roberta", |config| bert::roberta(config, 50265)),
    ("xlm-roberta", |config| bert::roberta(config, 30522)),
];

/// The decoders.
pub(crate) const FAMILIES: &[(&str, Build)] = &[
    ("deepseek_v3", deepseek::build),
    ("gemma3", gemma3::multimodal),
    ("gemma3_text", gemma3::text),
    ("gemma4", gemma4::multimodal),
    ("gemma4_text", gemma4::text),
    ("gpt_oss", gpt_oss::build),
    ("granite", granite::dense),
    ("granitemoe", granite::sparse),
    ("idefics3", idefics3::build),
    ("inkling_mm_model", inkling::multimodal),
    ("inkling_text", inkling::text),
    ("llama", llama::build),
    ("mistral", mistral::dense),
    ("mixtral", mistral::sparse),
    ("phi3", phi3::build),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_5", |config, hints| qwen3_5::multimodal(config, hints, Variant::Dense)),
    ("qwen3_5_moe", |config, hints| qwen3_5::multimodal(config, hints, Variant::Sparse)),
    ("qwen3_5_moe_text", |config, hints| qwen3_5::text(config, hints, Variant::Sparse)),
    ("qwen3_5_text", |config, hints| qwen3_5::text(config, hints, Variant::Dense)),
    ("qwen3_moe", qwen::qwen3_moe),
    ("qwen3_next", |config, hints| qwen3_5::text(config, hints, Variant::Next)),
    ("qwen3_vl", qwen3_vl::dense),
    ("qwen3_vl_moe", qwen3_vl::sparse),
    ("smolvlm", idefics3::build),
];
