//! The flags that trade accuracy for memory.

use clap::{Args, ValueEnum};
use plimsoll_families::Quantization;
use plimsoll_graph::{CacheType, Precision, WeightType};

use crate::failure::Failure;

#[derive(Debug, Args)]
#[command(next_help_heading = "Memory")]
pub struct PrecisionFlags {
    /// Quantise the weights while loading them. A quantised checkpoint needs no flag
    #[arg(long, value_enum, value_name = "TYPE")]
    quantization: Option<Weights>,
    /// The type of the cache's keys and values; auto is 16 bits
    #[arg(long, value_enum, default_value_t, value_name = "TYPE")]
    kv_cache_dtype: Cache,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Weights {
    #[value(alias = "None")]
    None,
    Int8,
    Int4,
    // vLLM's names for what a checkpoint already is.
    #[value(hide = true, alias = "awq_marlin")]
    Awq,
    #[value(hide = true, alias = "gptq_marlin")]
    Gptq,
    #[value(hide = true, name = "moe_wna16")]
    MoeWna16,
    #[value(hide = true, alias = "inc")]
    AutoRound,
    #[value(hide = true, alias = "fbgemm_fp8")]
    Fp8,
    #[value(hide = true)]
    CompressedTensors,
    #[value(hide = true, aliases = ["modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8"])]
    Modelopt,
    #[value(hide = true, alias = "gpt_oss_mxfp4")]
    Mxfp4,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
enum Cache {
    #[default]
    #[value(aliases = ["bfloat16", "float16"])]
    Auto,
    #[value(alias = "fp8_e4m3")]
    Fp8,
}

impl PrecisionFlags {
    /// Refuses the name of a format that is not the checkpoint's.
    pub fn check(&self, checkpoint: Option<&Quantization>) -> Result<(), Failure> {
        let methods: &[&str] = match self.quantization {
            None | Some(Weights::None | Weights::Int8 | Weights::Int4) => return Ok(()),
            Some(Weights::Awq) => &["awq", "auto-round"],
            Some(Weights::Gptq) => &["gptq", "auto-round"],
            Some(Weights::MoeWna16) => &["awq", "gptq"],
            Some(Weights::AutoRound) => &["auto-round"],
            Some(Weights::Fp8) => &["fp8"],
            Some(Weights::CompressedTensors) => &["compressed-tensors"],
            Some(Weights::Modelopt) => &["modelopt"],
            Some(Weights::Mxfp4) => &["mxfp4"],
        };
        let cause = match checkpoint.map(|it| &it.method) {
            Some(method) if methods.iter().any(|name| method.contains(name)) => return Ok(()),
            Some(method) => format!("this one's is {method:?}; leave the flag out"),
            None => "this one is not quantised; use --quantization int8 or int4, which quantise while loading".into(),
        };
        Err(Failure::BadInput(format!("--quantization names a checkpoint's own format, {}, but {cause}", methods[0])))
    }

    pub fn precision(&self) -> Precision {
        Precision {
            weights: match self.quantization {
                Some(Weights::Int8) => WeightType::Int8,
                Some(Weights::Int4) => WeightType::Int4,
                _ => WeightType::Bf16,
            },
            cache: match self.kv_cache_dtype {
                Cache::Auto => CacheType::Half,
                Cache::Fp8 => CacheType::Fp8,
            },
        }
    }
}
