//! The command line. Where vLLM has a flag for the same thing, it has vLLM's name and meaning.

mod access;
mod chat;
mod config_file;
mod foreign;
mod gpu;
mod model;
mod overrides;
mod precision;
mod reading;
#[cfg(test)]
mod reference;
mod server;
mod spelling;

use std::ffi::OsString;
use std::time::Duration;

use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};
use plimsoll_families::MAX_CONTEXT;
use plimsoll_planner::Bytes;
use regex_lite::Regex;

pub use self::reading::definition;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// An LLM server that knows every byte it will use before it loads a weight.
#[derive(Parser)]
#[command(version, args_override_self = true, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Serve a model over an OpenAI-compatible API
    Serve(Serve),
    /// Talk to a model in the terminal
    Chat(Chat),
    /// Print the memory that `serve` or vLLM would take, without downloading a weight
    Plan(crate::commands::Plan),
    /// Say from its log why a vLLM run failed, and what to change
    Doctor(crate::commands::Doctor),
    /// Check every kernel against its reference on this machine, and time it
    Selftest(Selftest),
    /// Load an OpenAI-compatible server, and report its throughput and latency
    Bench(crate::commands::Bench),
    /// Print the script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Args)]
pub struct Serve {
    /// A Hugging Face model id, or a folder
    #[arg(default_value = DEFAULT_MODEL)]
    pub model: String,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[derive(Debug, Args)]
pub struct Chat {
    /// A Hugging Face model id, or a folder
    #[arg(default_value = DEFAULT_MODEL)]
    pub model: String,
    /// Answer this once, and exit
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[derive(Debug, Args)]
pub struct Selftest {
    /// The device to test
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceFlag,
    /// Compute threads [default: the cores that this process may use]
    #[arg(long, value_name = "N", value_parser = count::<4096>)]
    pub threads: Option<usize>,
    /// Time every set of kernels that this CPU can run, not only the one in use; all are checked either way
    #[arg(long)]
    pub all_paths: bool,
    /// Run only the checks and timings whose names match, such as 'FP8|attention' or '^linear$'
    #[arg(long, value_name = "REGEX")]
    pub filter: Option<Regex>,
    /// A half of the test to leave out, on a GPU
    #[arg(long, value_enum, value_name = "HALF")]
    pub skip: Option<SelftestHalf>,
    /// Print the results as one JSON document
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum SelftestHalf {
    Checks,
    Timings,
}

impl Selftest {
    pub fn wants(&self, name: &str) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.is_match(name))
    }
}

/// What `serve`, `chat` and `plan` share, so that a command line can move between them.
#[derive(Debug, Args)]
pub struct EngineFlags {
    /// A branch, tag or commit of a Hugging Face model
    #[arg(long)]
    pub revision: Option<String>,
    /// Where the model runs
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceFlag,
    /// Compute threads, over all ranks [default: the cores that this process may use]
    #[arg(long, value_name = "N", value_parser = count::<4096>)]
    pub threads: Option<usize>,

    /// A hard cap for the whole process, or for each GPU, such as 4GiB or 800MB [default: what is free]
    #[arg(long, value_name = "SIZE", help_heading = "Memory")]
    pub memory_limit: Option<Bytes>,
    /// The KV cache of each rank [default: what is left; on a CPU with no limit, about three full contexts]
    #[arg(long, alias = "kv-cache-memory", value_name = "SIZE", help_heading = "Memory")]
    pub kv_cache_memory_bytes: Option<Bytes>,
    /// The most tokens in a prompt and its answer together [default: auto, the longest that fits]
    #[arg(long, value_name = "N", value_parser = context, allow_negative_numbers = true, help_heading = "Memory")]
    pub max_model_len: Option<Context>,
    /// The most sequences in a step [default: 64 on a CPU and 256 on a GPU, or fewer where memory is short]
    #[arg(long, value_name = "N", value_parser = count::<65536>, help_heading = "Memory")]
    pub max_num_seqs: Option<usize>,
    /// The most tokens in a step [default: 512 on a CPU and 2048 or 8192 on a GPU, or fewer where memory is short]
    #[arg(long, value_name = "N", value_parser = count::<{ 1 << 20 }>, help_heading = "Memory")]
    pub max_num_batched_tokens: Option<usize>,
    /// Take every planned page in the background after the start, so that no other program can (the default)
    #[arg(long, overrides_with = "no_preallocate", help_heading = "Memory")]
    preallocate: bool,
    /// Take each page only when it is first used
    #[arg(long, help_heading = "Memory")]
    pub no_preallocate: bool,
    /// Give every operator's output a buffer of its own, to see what reuse saves
    #[arg(long, help_heading = "Memory")]
    pub no_in_place: bool,
    /// Reuse the cache of earlier prompts that start the same way (the default)
    #[arg(long, overrides_with = "no_enable_prefix_caching", help_heading = "Memory")]
    enable_prefix_caching: bool,
    /// Compute every prompt from its start
    #[arg(long, help_heading = "Memory")]
    pub no_enable_prefix_caching: bool,

    /// Ranks to split the model over; also -tp [default: 1, or the processes that MPI started]
    #[arg(long, value_name = "N", value_parser = count::<1024>, help_heading = "Ranks")]
    pub tensor_parallel_size: Option<usize>,
    /// What a rank is
    #[arg(long, value_enum, default_value_t, value_name = "KIND", help_heading = "Ranks")]
    pub distributed_executor_backend: Executor,
    /// How long a rank waits for another inside a step
    #[arg(long, value_name = "N", default_value_t = 300, value_parser = count::<1_000_000>, help_heading = "Ranks")]
    pub distributed_timeout_seconds: usize,

    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(long, default_value = "127.0.0.1", help_heading = "Server")]
    pub host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000, help_heading = "Server")]
    pub port: u16,
    /// The names that clients use for the model [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1.., action = ArgAction::Set, help_heading = "Server")]
    pub served_model_name: Vec<String>,
    #[command(flatten)]
    pub bits: precision::PrecisionFlags,
    #[command(flatten)]
    pub gpu: gpu::GpuFlags,
    #[command(flatten)]
    pub access: access::AccessFlags,
    #[command(flatten)]
    pub server: server::ServerFlags,
    #[command(flatten)]
    pub chat: chat::ChatFlags,
    #[command(flatten)]
    pub files: model::ModelFlags,
}

impl EngineFlags {
    pub fn step_timeout(&self) -> Duration {
        Duration::from_secs(self.distributed_timeout_seconds as u64)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum DeviceFlag {
    /// A GPU where one works, and otherwise the CPU
    #[default]
    Auto,
    Cpu,
    /// NVIDIA's GPUs; CUDA_VISIBLE_DEVICES says which
    Cuda,
    /// Simulated GPUs, for tests
    #[cfg(feature = "cuda-sim")]
    CudaSim,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Executor {
    /// A thread of this process
    #[default]
    #[value(aliases = ["mp", "uni", "ray"])]
    Threads,
    /// A process that mpiexec or srun started; rank 0 listens
    Mpi,
}

/// `None` is `auto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context(pub Option<usize>);

pub fn parse(arguments: impl IntoIterator<Item = OsString>) -> Result<Command, clap::Error> {
    let (arguments, for_vllm) = crate::commands::Plan::set_aside(arguments.into_iter().collect());
    let key = std::env::var_os(access::KEY_VARIABLE);
    let (command, warning) = reading::read([arguments, for_vllm].concat(), key)?;
    if let Some(warning) = warning {
        tracing::warn!("{warning}");
    }
    Ok(command)
}

pub fn count<const MOST: usize>(text: &str) -> Result<usize, String> {
    within::<1, MOST>(text)
}

/// `8k` is 8,000 and `8K` is 8,192.
fn within<const LEAST: usize, const MOST: usize>(text: &str) -> Result<usize, String> {
    let number = text.parse::<Bytes>().ok().map(|number| number.0 as usize);
    number.filter(|it| (LEAST..=MOST).contains(it)).ok_or(format!("write a whole number from {LEAST} to {MOST}"))
}

fn context(text: &str) -> Result<Context, String> {
    match text {
        "auto" | "-1" => Ok(Context(None)),
        _ => count::<MAX_CONTEXT>(text).map(|length| Context(Some(length))).map_err(|cure| format!("{cure}, or auto")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn serve(line: &str) -> Result<Serve, clap::Error> {
        match parse(format!("plimsoll serve {line}").split_whitespace().map(OsString::from))? {
            Command::Serve(flags) => Ok(flags),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn vllms_spellings_are_read() {
        let flags = serve("m -tp 2 --max-model-len 8K --max-num-batched-tokens 2k --memory-limit=1.5g").unwrap().engine;
        assert_eq!(flags.tensor_parallel_size, Some(2));
        assert_eq!(flags.max_model_len, Some(Context(Some(8192))));
        assert_eq!(flags.max_num_batched_tokens, Some(2000));
        assert_eq!(flags.memory_limit, Some(Bytes(1_500_000_000)));
        assert_eq!(serve("-tp=3 --max-model-len -1").unwrap().engine.max_model_len, Some(Context(None)));
    }

    #[test]
    fn a_later_flag_overrides_an_earlier_one() {
        let line = "m --max-num-seqs 9 --no-enable-prefix-caching --max-num-seqs 4 --enable-prefix-caching";
        let flags = serve(line).unwrap().engine;
        assert_eq!((flags.max_num_seqs, flags.no_enable_prefix_caching), (Some(4), false));
        assert!(serve("--enable-prefix-caching --no-enable-prefix-caching").unwrap().engine.no_enable_prefix_caching);
    }

    #[test]
    fn with_no_flags_it_serves_the_default_model_on_loopback() {
        let flags = serve("").unwrap();
        assert_eq!((&*flags.model, &*flags.engine.host, flags.engine.port), (DEFAULT_MODEL, "127.0.0.1", 8000));
    }

    #[test]
    fn numbers_out_of_range_are_bad_usage() {
        for line in ["-tp 0", "--max-num-seqs 0", "--max-model-len 99999999999", "--memory-limit lots", "--port 70000"]
        {
            assert_eq!(serve(line).unwrap_err().exit_code(), 2, "{line}");
        }
    }
}
