//! The flags that the forecast follows, as typed values, and the names of the rest.

use serde::Serialize;
use serde_json::{Map, Value};

use crate::Error;
use crate::flag::Flag;

const RANKS_MAX: u64 = 1024;
const TOKENS_MAX: u64 = 1 << 24;
/// An ignored flag or variable with one of these in its name affects memory, unless it has one of the next.
const MEMORY_WORDS: [&str; 28] = [
    "memory",
    "cache",
    "kv",
    "graph",
    "parallel",
    "max-",
    "dtype",
    "quant",
    "lora",
    "offload",
    "mamba",
    "moe",
    "gemm",
    "eplb",
    "dbo",
    "all2all",
    "alloc",
    "sleep",
    "mm-",
    "attention",
    "spec",
    "sliding",
    "sampl",
    "runner",
    "task",
    "model-impl",
    "performance-mode",
    "partition",
];
const HARMLESS_WORDS: [&str; 12] = [
    "log-",
    "metrics",
    "port",
    "address",
    "rank",
    "-lb",
    "size-local",
    "hash",
    "root",
    "dir",
    "multiproc",
    "processor-cache",
];

/// `None` is a default that depends on the version or the card.
#[derive(Clone, Debug, Default)]
pub(crate) struct Args {
    pub revision: Option<String>,
    pub overrides: Map<String, Value>,
    pub tensor_parallel: Option<u64>,
    pub pipeline_parallel: Option<u64>,
    pub data_parallel: Option<u64>,
    pub expert_parallel: bool,
    pub max_model_len: Option<u64>,
    pub auto_model_len: bool,
    pub max_num_seqs: Option<u64>,
    pub max_num_batched_tokens: Option<u64>,
    pub chunked_prefill: Option<bool>,
    pub prefix_caching: Option<bool>,
    pub utilization: Option<f64>,
    pub kv_cache_bytes: Option<u64>,
    pub blocks_override: Option<u64>,
    pub extensible_cache: Option<bool>,
    pub block_size: Option<u64>,
    pub no_cache_groups: bool,
    pub fp8_cache: Option<bool>,
    pub float32: bool,
    pub quantization: Option<String>,
    pub offload_gib: f64,
    pub text_only: bool,
    pub skip_tower_profile: bool,
    pub eager: bool,
    /// PyTorch's allocator then returns the free pages inside a block.
    pub expandable_segments: bool,
    pub compilation: Map<String, Value>,
    pub attention_backend: Option<String>,
    pub speculation: Option<VllmSpeculation>,
    pub ignored: Vec<Ignored>,
    speculative_config: Map<String, Value>,
    media_limits: Map<String, Value>,
}

#[derive(Clone, Debug)]
pub(crate) struct VllmSpeculation {
    pub method: String,
    pub model: Option<String>,
    pub tokens: u64,
}

/// A flag or a variable that the forecast does not follow.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Ignored {
    pub name: String,
    pub affects_memory: bool,
}

impl Args {
    pub fn read(environment: &[(String, String)], flags: &[Flag]) -> Result<Self, Error> {
        let mut args = Self::default();
        for (name, value) in environment {
            match name.as_str() {
                "VLLM_ATTENTION_BACKEND" => args.attention_backend = Some(value.clone()),
                "PYTORCH_CUDA_ALLOC_CONF" | "PYTORCH_ALLOC_CONF" if value == "expandable_segments:True" => {
                    args.expandable_segments = true;
                }
                "VLLM_USE_V1"
                | "VLLM_USE_V2_MODEL_RUNNER"
                | "VLLM_USE_FLASHINFER_SAMPLER"
                | "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
                | "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS" => {}
                _ => args.ignore(name.clone()),
            }
        }
        for flag in flags {
            if !args.switch(flag) && !args.setting(flag)? {
                args.ignore(format!("--{}", flag.name));
            }
        }
        args.speculation = VllmSpeculation::read(&args.speculative_config);
        Ok(args)
    }

    /// The most items of a kind, such as `image`, that a prompt may have.
    pub fn media_limit(&self, kind: &str) -> u64 {
        self.media_limits.get(kind).and_then(Value::as_u64).unwrap_or(u64::MAX)
    }

    fn switch(&mut self, flag: &Flag) -> bool {
        let on = flag.is_on();
        match flag.name.trim_start_matches("no-") {
            "enable-expert-parallel" => self.expert_parallel = on,
            "enable-chunked-prefill" => self.chunked_prefill = Some(on),
            "enable-prefix-caching" => self.prefix_caching = Some(on),
            "enable-extensible-kv-cache" => self.extensible_cache = Some(on),
            "disable-hybrid-kv-cache-manager" => self.no_cache_groups = on,
            "language-model-only" => self.text_only = on,
            "skip-mm-profiling" => self.skip_tower_profile = on,
            "enforce-eager" => self.eager = on,
            _ => return false,
        }
        true
    }

    fn setting(&mut self, flag: &Flag) -> Result<bool, Error> {
        match flag.name.split('.').next().unwrap_or_default() {
            "revision" => self.revision = Some(flag.text()?.into()),
            "tensor-parallel-size" => self.tensor_parallel = flag.count(RANKS_MAX)?,
            "pipeline-parallel-size" => self.pipeline_parallel = flag.count(RANKS_MAX)?,
            "data-parallel-size" => self.data_parallel = flag.count(RANKS_MAX)?,
            "max-model-len" if matches!(flag.text()?, "auto" | "-1") => self.auto_model_len = true,
            "max-model-len" => self.max_model_len = flag.count(TOKENS_MAX)?,
            "max-num-seqs" => self.max_num_seqs = flag.count(1 << 20)?,
            "max-num-batched-tokens" => self.max_num_batched_tokens = flag.count(TOKENS_MAX)?,
            "gpu-memory-utilization" | "device-memory-utilization" => self.utilization = Some(flag.number(0.001, 1.0)?),
            "kv-cache-memory-bytes" => self.kv_cache_bytes = flag.count(1 << 44)?,
            "num-gpu-blocks-override" => self.blocks_override = flag.count(1 << 28)?,
            "block-size" => self.block_size = flag.count(1 << 16)?,
            "cpu-offload-gb" => self.offload_gib = flag.number(0.0, 1e5)?,
            "dtype" => self.float32 = flag.choice(&["auto", "half", "float16", "bfloat16", "float", "float32"])? >= 4,
            "quantization" => self.quantization = Some(flag.text()?.into()),
            "attention-backend" => self.attention_backend = Some(flag.text()?.into()),
            "kv-cache-dtype" => return Ok(self.cache_type(flag.text()?)),
            _ => return self.object_setting(flag),
        }
        Ok(true)
    }

    /// The flags that are JSON objects, and their shorthands.
    fn object_setting(&mut self, flag: &Flag) -> Result<bool, Error> {
        let entry = |key: &str, value: Value| Map::from_iter([(key.to_owned(), value)]);
        let (target, object) = match flag.name.split('.').next().unwrap_or_default() {
            "hf-overrides" => (&mut self.overrides, flag.json()?),
            "rope-scaling" => (&mut self.overrides, entry("rope_scaling", flag.json()?.into())),
            "compilation-config" | "optimization-level" => match flag.text()?.parse::<u8>() {
                Ok(0) if !flag.name.contains('.') => (
                    &mut self.compilation,
                    Map::from_iter([("mode".into(), 0.into()), ("cudagraph_mode".into(), 0.into())]),
                ),
                Ok(_) if !flag.name.contains('.') => return Ok(true),
                _ => (&mut self.compilation, flag.json()?),
            },
            "max-cudagraph-capture-size" => {
                (&mut self.compilation, entry("max_cudagraph_capture_size", flag.count(1 << 16)?.into()))
            }
            "cudagraph-capture-sizes" => {
                (&mut self.compilation, entry("cudagraph_capture_sizes", flag.sizes()?.into()))
            }
            "speculative-config" => (&mut self.speculative_config, flag.json()?),
            "speculative-model" | "spec-model" => (&mut self.speculative_config, entry("model", flag.text()?.into())),
            "spec-method" => (&mut self.speculative_config, entry("method", flag.text()?.into())),
            "num-speculative-tokens" | "spec-tokens" => {
                (&mut self.speculative_config, entry("num_speculative_tokens", flag.count(256)?.into()))
            }
            "limit-mm-per-prompt" => {
                // An item's size may be limited too, which the forecast does not follow.
                let limits = flag.counts()?;
                if !limits.values().all(Value::is_u64) {
                    return Ok(false);
                }
                (&mut self.media_limits, limits)
            }
            _ => return Ok(false),
        };
        object.into_iter().for_each(|(key, value)| merge(target.entry(key).or_insert(Value::Null), value));
        Ok(true)
    }

    /// The packed types are taken as one byte a value, and named as ignored.
    fn cache_type(&mut self, name: &str) -> bool {
        self.fp8_cache = (name != "auto").then_some(!matches!(name, "bfloat16" | "float16"));
        matches!(name, "auto" | "bfloat16" | "float16" | "fp8" | "fp8_e4m3" | "fp8_e5m2")
    }

    fn ignore(&mut self, name: String) {
        let plain = name.to_ascii_lowercase().replace('_', "-");
        let has = |words: &[&str]| words.iter().any(|word| plain.contains(word));
        let affects_memory =
            plain == "--config" || plain.contains("lora") || (has(&MEMORY_WORDS) && !has(&HARMLESS_WORDS));
        self.ignored.push(Ignored { name, affects_memory });
    }
}

impl VllmSpeculation {
    fn read(config: &Map<String, Value>) -> Option<Self> {
        let text = |key| config.get(key).and_then(Value::as_str);
        let name = text("model").unwrap_or_default();
        let guessed = ["eagle3", "eagle", "ngram"].into_iter().find(|method| name.to_lowercase().contains(method));
        let method = text("method").or(guessed).unwrap_or(if name.is_empty() { "mtp" } else { "draft_model" });
        let tokens = config.get("num_speculative_tokens").and_then(Value::as_u64).unwrap_or(1).min(256);
        let model = (!name.is_empty() && method != "ngram" && !method.ends_with("mtp")).then(|| name.to_owned());
        (!config.is_empty()).then(|| Self { method: method.into(), model, tokens })
    }
}

pub(crate) fn merge(target: &mut Value, value: Value) {
    match (target, value) {
        (Value::Object(target), Value::Object(keys)) => {
            keys.into_iter().for_each(|(key, value)| merge(target.entry(key).or_insert(Value::Null), value));
        }
        (target, value) => *target = value,
    }
}
