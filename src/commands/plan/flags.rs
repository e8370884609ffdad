//! The flags of `plan`. For vLLM, clap reads only our own, since vLLM has some three hundred.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use plimsoll_cards::Card;
use plimsoll_cuda::LEAST_CAPABILITY;
use plimsoll_planner::{Bytes, GIB};
use plimsoll_vllm_forecast::{Version, VllmCommand};

use crate::failure::Failure;
use crate::flags::{DeviceFlag, EngineFlags, Executor, count};

const GPU_BYTES_MAX: u64 = 4096 * GIB;

#[derive(Debug, Args)]
pub struct Plan {
    /// Hugging Face model ids, folders, or config.json files; or a whole `vllm serve` line, after the flags below
    model: Vec<String>,
    /// List the buffers that are alive at the peak, each reuse, and why the largest others were refused
    #[arg(long)]
    pub explain: bool,
    /// Show the ledger that gathering the logits on every rank would need
    #[arg(long)]
    pub gather_logits: bool,
    #[command(flatten)]
    pub shared: SharedFlags,
    #[command(flatten)]
    pub engine: EngineFlags,
    /// What [`Plan::set_aside`] kept for vLLM.
    #[arg(last = true, hide = true)]
    vllm_words: Vec<String>,
}

/// What stays ours in a plan for vLLM. Every other word is then vLLM's.
#[derive(Debug, Args)]
pub struct SharedFlags {
    /// Print the ledger as one JSON document
    #[arg(long)]
    pub json: bool,
    /// Also write a self-contained page with the charts
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Find the longest context and the fewest cards for this many requests of the full length at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<65536>)]
    pub users: usize,
    /// Whose memory to work out; with vllm, any of vLLM's flags may follow
    #[arg(long = "engine", value_enum, value_name = "ENGINE", default_value_t)]
    pub whose: EngineName,

    /// A card of the catalogue, such as H100 or "RTX 4060 Ti 16GB"
    #[arg(long, value_name = "NAME", help_heading = "GPU")]
    pub gpu: Option<String>,
    /// The card's total as CUDA reports it; with it, any name will do, or none
    #[arg(long, value_name = "SIZE", help_heading = "GPU")]
    pub gpu_memory: Option<Bytes>,
    /// What a desktop or another program holds on the first card
    #[arg(long, value_name = "SIZE", default_value = "0", help_heading = "GPU")]
    pub gpu_memory_used: Bytes,

    /// The release to plan for [default: the newest that is known]
    #[arg(long, value_name = "V", help_heading = "vLLM")]
    pub vllm_version: Option<Version>,
    /// Whether it is a first start, or a later one
    #[arg(long, value_enum, default_value_t, value_name = "STATE", help_heading = "vLLM")]
    pub compile_cache: CompileCache,
    /// Take the defaults of the `LLM` class, and not those of `vllm serve`
    #[arg(long, help_heading = "vLLM")]
    pub offline_api: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum EngineName {
    #[default]
    Plimsoll,
    Vllm,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum CompileCache {
    #[default]
    Cold,
    Warm,
}

impl Plan {
    pub fn is_for_vllm(&self) -> bool {
        self.shared.whose == EngineName::Vllm || !self.vllm_words.is_empty()
    }

    /// For vLLM, only a list of several that comes before any flag; otherwise its own words name the model.
    pub fn models(&self) -> &[String] {
        let words = &self.vllm_words;
        match words.iter().take_while(|word| !word.starts_with('-')).count() {
            _ if !self.is_for_vllm() => &self.model,
            count if count > 1 && !VllmCommand::is_pasted(words) => &words[..count],
            _ => &[],
        }
    }

    /// Without [`Plan::models`].
    pub fn vllm_words(&self) -> &[String] {
        &self.vllm_words[self.models().len()..]
    }

    /// For our own engine; `None` is this machine's CPU.
    pub fn card(&self) -> Result<Option<Card>, Failure> {
        let SharedFlags { gpu, gpu_memory, gpu_memory_used, .. } = &self.shared;
        match (gpu.is_some() || gpu_memory.is_some(), self.engine.device) {
            (true, DeviceFlag::Cpu) => Err(Failure::bad_input("--device cpu and a card exclude each other; drop one")),
            (true, _) => self.shared.card().map(Some),
            (false, device) => match (own_card(&self.engine), device) {
                (Ok(card), _) => Ok(Some(card)),
                (Err(_), DeviceFlag::Auto | DeviceFlag::Cpu) => {
                    if self.engine.gpu.are_given() || gpu_memory_used.0 > 0 {
                        tracing::warn!(
                            "flags for a GPU are ignored: without --gpu, the plan is for this machine's CPU"
                        );
                    }
                    Ok(None)
                }
                (Err(why), _) => {
                    Err(Failure::BadInput(format!("{}. To plan for any card, name it with --gpu", why.message())))
                }
            },
        }
    }

    /// Splits a command line into clap's words and, if it is a plan for vLLM, `--` and vLLM's.
    pub fn set_aside(mut arguments: Vec<OsString>) -> (Vec<OsString>, Vec<OsString>) {
        let words: Vec<String> = arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let names_vllm = |pair: &[String]| pair[1] == "--engine=vllm" || pair == ["--engine", "vllm"];
        if words.get(1).is_none_or(|word| word != "plan")
            || !(words.windows(2).any(names_vllm) || VllmCommand::is_pasted(&words))
        {
            return (arguments, Vec::new());
        }
        let shared = SharedFlags::augment_args(clap::Command::new("plan"));
        let (mut rest, mut theirs) = (arguments.split_off(2).into_iter(), vec!["--".into()]);
        while let Some(word) = rest.next() {
            let text = word.to_string_lossy().into_owned();
            let name = text.strip_prefix("--").and_then(|flag| flag.split('=').next());
            match shared.get_arguments().find(|flag| flag.get_long() == name) {
                Some(flag) if flag.get_action().takes_values() && !text.contains('=') => {
                    arguments.extend([word].into_iter().chain(rest.next()));
                }
                None if text == "--" => {}
                None if !["--help", "-h"].contains(&text.as_str()) => theirs.push(word),
                _ => arguments.push(word),
            }
        }
        (arguments, theirs)
    }
}

impl SharedFlags {
    pub fn card(&self) -> Result<Card, Failure> {
        let card = match (&self.gpu, self.gpu_memory) {
            (name, Some(Bytes(total @ GIB..=GPU_BYTES_MAX))) => Card::with_total(name.as_deref(), total),
            (_, Some(total)) => {
                return Err(Failure::BadInput(format!(
                    "no card has {total}; give --gpu-memory one card's total, such as 24GiB"
                )));
            }
            (Some(name), None) => Card::find(name).map_err(Failure::bad_input)?,
            (None, None) => {
                return Err(Failure::bad_input("name the card with --gpu, such as --gpu H100, or give --gpu-memory"));
            }
        };
        if self.gpu_memory_used.0 > card.total_bytes {
            let (used, total) = (self.gpu_memory_used, Bytes(card.total_bytes));
            return Err(Failure::BadInput(format!("--gpu-memory-used is {used}, and the card has {total}; lower it")));
        }
        Ok(card)
    }
}

/// This machine's first, unless `serve` would pass it over. No context is started.
fn own_card(flags: &EngineFlags) -> Result<Card, Failure> {
    let platform = plimsoll_launch::cuda::platform(flags.device.into())?;
    let is_mpi = flags.distributed_executor_backend == Executor::Mpi;
    let wanted = flags.tensor_parallel_size.filter(|_| !is_mpi).unwrap_or(1);
    let usable = platform.cards().iter().take_while(|card| card.capability >= LEAST_CAPABILITY).count();
    let first = platform.cards().first().filter(|_| flags.device != DeviceFlag::Auto || usable >= wanted);
    let first = first.ok_or_else(|| Failure::failed("this machine has too few GPUs"))?;
    Ok(Card {
        unified: first.integrated,
        ..plimsoll_launch::cuda::card(&first.name, first.capability, first.total_bytes)
    })
}

pub fn no_model() -> Failure {
    Failure::bad_input("name a model: a Hugging Face id, a folder, or a config.json")
}
