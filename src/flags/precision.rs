//! The flags that trade accuracy for memory.

use clap::{Args, ValueEnum};
use plimsoll_families::Quantization;
use plimsoll_graph::{CacheType, Precision, WeightType};

use crate::failure::Failure;

#[derive(Debug, Args)]
#[command(next_help_heading = "Memory")]
pub struct PrecisionFlags {
    /// Shrink the weights while loading them; lossless changes no output. A quantised checkpoint needs no flag
    #[arg(long, value_enum, value_name = "TYPE")]
    quantization: Option<WeightsFlag>,
    /// The type of the cache's keys and values; auto is 16 bits
    #[arg(long, value_enum, default_value_t, value_name = "TYPE")]
    kv_cache_dtype: CacheDtype,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum WeightsFlag {
    #[value(alias = "None")]
    None,
    Lossless,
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
    #[value(hide = true)]
    Gguf,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
enum CacheDtype {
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
            None | Some(WeightsFlag::None | WeightsFlag::Lossless | WeightsFlag::Int8 | WeightsFlag::Int4) => {
                return Ok(());
            }
            Some(WeightsFlag::Awq) => &["awq", "auto-round"],
            Some(WeightsFlag::Gptq) => &["gptq", "auto-round"],
            Some(WeightsFlag::MoeWna16) => &["awq", "gptq"],
            Some(WeightsFlag::AutoRound) => &["auto-round"],
            Some(WeightsFlag::Fp8) => &["fp8"],
            Some(WeightsFlag::CompressedTensors) => &["compressed-tensors"],
            Some(WeightsFlag::Modelopt) => &["modelopt"],
            Some(WeightsFlag::Mxfp4) => &["mxfp4"],
            Some(WeightsFlag::Gguf) => &["gguf"],
        };
        let cause = match checkpoint.map(|it| &it.method) {
            Some(method) if methods.iter().any(|name| method.contains(name)) => return Ok(()),
            Some(method) => format!("this one's is {method:?}; leave the flag out"),
            None => "this one is not quantised; use --quantization int8 or int4, which quantise while loading".into(),
        };
        Err(Failure::BadInput(format!("--quantization names a checkpoint's own format, {}, but {cause}", methods[0])))
    }

    pub fn names_weights(&self) -> bool {
        self.quantization.is_some()
    }

    pub fn precision(&self) -> Precision {
        Precision {
            weights: match self.quantization {
                Some(WeightsFlag::Lossless) => WeightType::Lossless,
                Some(WeightsFlag::Int8) => WeightType::Int8,
                Some(WeightsFlag::Int4) => WeightType::Int4,
                _ => WeightType::Bf16,
            },
            cache: match self.kv_cache_dtype {
                CacheDtype::Auto => CacheType::Half,
                CacheDtype::Fp8 => CacheType::Fp8,
            },
        }
    }
}
