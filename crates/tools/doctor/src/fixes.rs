//! What to change, from the log's own figures: the least harmful first.

use serde::Serialize;

use crate::cause::DiagnosedCause::{self, *};
use crate::figures::Figure::{self, *};
use crate::figures::Figures;
use crate::ledger::{bytes, shortfall_gib};
use crate::settings::LoggedSettings;

/// Above this, the context and the graphs seldom fit beside the budget.
const UTILIZATION_MAX: f64 = 0.96;
/// Below every release's default.
const UTILIZATION_CAUTIOUS: f64 = 0.85;
/// The allocation that failed is seldom the last of its step.
const HEADROOM_GIB: f64 = 1.0;
/// Suggested contexts are multiples of every usual block size.
const CONTEXT_STEP: u64 = 256;
/// The smallest defaults, for logs that do not give their own.
const SEQS_DEFAULT: f64 = 256.0;
const BATCHED_TOKENS_DEFAULT: f64 = 2048.0;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Remedy {
    /// To add after the user's own. Empty where the fix is no flag of vLLM's.
    pub flags: Vec<String>,
    pub why: String,
    /// Whether the forecast fails as the log did, and fits with `flags`.
    pub checked: bool,
}

pub(crate) struct Adviser<'a> {
    pub figures: &'a Figures,
    pub settings: &'a LoggedSettings,
    /// Whether the KV cache was in memory when the run failed.
    pub has_cache: bool,
}

impl Adviser<'_> {
    pub fn fixes(&self, cause: DiagnosedCause) -> Vec<Remedy> {
        let fixes = match cause {
            WeightsDoNotFit => vec![self.more_gpus(), self.quantise()],
            UnevenRankMemory => vec![self.rebalance(), self.lower_utilization(), self.quantise()],
            ProfileRunOom => {
                vec![self.smaller_steps(), self.fewer_seqs(), self.more_gpus(), self.quantise()]
            }
            CompileAutotuneOom => vec![self.lower_utilization(), self.eager(), self.more_gpus()],
            NoMemoryForCache => {
                vec![self.raise_utilization(), self.fewer_seqs(), self.more_gpus(), self.quantise()]
            }
            MaxLenExceedsKv => vec![self.raise_utilization(), self.shorter_context(), self.fp8_cache()],
            SeqsExceedMambaBlocks => vec![self.seqs_within_blocks()],
            KvAllocationOom => vec![self.lower_utilization()],
            GraphCaptureOom => vec![self.lower_utilization(), self.fewer_seqs(), self.eager()],
            SamplerWarmupOom => vec![self.fewer_seqs(), self.lower_utilization()],
            MoeWorkspaceOom | RuntimeActivationOom => {
                vec![self.defragment(), self.lower_utilization(), self.smaller_steps()]
            }
            RuntimeLogprobsOom => {
                vec![self.smaller_steps(), self.lower_utilization(), advice(PROMPT_LOGPROBS)]
            }
            Preemption => vec![self.fewer_seqs(), self.fp8_cache(), self.more_gpus()],
            GpuOccupied => vec![advice(FREE_THE_GPU), self.utilization_within_free()],
            UtilizationAboveFree => vec![self.utilization_within_free()],
            SleepWakeOom => vec![advice(FREE_BEFORE_WAKING), self.lower_utilization()],
            MemoryChangedDuringProfile => vec![advice(START_ALONE)],
            OomWithMemoryFree => vec![advice(DRIVER)],
            HostRam => vec![advice(MORE_RAM), self.no_swap()],
            ShmTooSmall => vec![advice(MORE_SHM)],
            NotMemory | NoFailure | Unknown => vec![],
        };
        fixes.into_iter().flatten().collect()
    }

    fn get(&self, figure: Figure) -> Option<f64> {
        self.figures.get(figure)
    }

    /// The share of the card that is lacking, with `spare_gib` more.
    fn lacking_share(&self, spare_gib: f64) -> Option<f64> {
        Some((shortfall_gib(self.figures)? + spare_gib) / self.get(TotalGib)?)
    }

    fn lower_utilization(&self) -> Option<Remedy> {
        if !self.has_cache {
            return None;
        }
        let why = "Leaves more of the GPU outside the KV cache, which then holds fewer tokens.";
        if let Some(fixed) = self.settings.number("kv-cache-memory-bytes") {
            let less = bytes(shortfall_gib(self.figures).unwrap_or(0.0) + HEADROOM_GIB);
            return flag("--kv-cache-memory-bytes", (fixed as u64).checked_sub(less)?, why);
        }
        let step = self.lacking_share(HEADROOM_GIB).unwrap_or(0.05);
        let lower = match self.get(GpuMemoryUtilization) {
            Some(current) => current - step,
            None => UTILIZATION_CAUTIOUS.min(0.9 - step),
        };
        utilization(lower, why)
    }

    fn raise_utilization(&self) -> Option<Remedy> {
        // A cache of nothing is no cure, so one that was negative gets room for some requests.
        let spare_gib = if self.get(KvGib)? > 0.0 { 0.0 } else { HEADROOM_GIB };
        let higher = self.get(GpuMemoryUtilization)? + self.lacking_share(spare_gib)? + 0.01;
        let why = "Gives the KV cache what it lacks, if nothing else uses the GPU.";
        utilization(higher, why).filter(|_| higher < UTILIZATION_MAX + 0.01)
    }

    fn utilization_within_free(&self) -> Option<Remedy> {
        let why = "Asks for no more than was free. The model and its cache must fit in that.";
        utilization(self.get(InitialFreeGib)? / self.get(TotalGib)? - 0.005, why)
    }

    fn shorter_context(&self) -> Option<Remedy> {
        let in_proportion = || Some(self.get(MaxModelLen)? * self.get(KvGib)? / self.get(KvNeededGib)?);
        let longest = self.get(EstimatedMaxLen).or(self.get(KvTokens)).or_else(in_proportion)? as u64;
        // The cache's size varies a little from start to start.
        let context = (longest - longest / 100) / CONTEXT_STEP * CONTEXT_STEP;
        flag("--max-model-len", context, "The cache holds one request of this length. Longer ones are refused.")
    }

    fn seqs_within_blocks(&self) -> Option<Remedy> {
        flag(
            "--max-num-seqs",
            self.get(MambaBlocks)? as u64,
            "Each running sequence needs one state; further ones wait.",
        )
    }

    fn fewer_seqs(&self) -> Option<Remedy> {
        let seqs = self.get(MaxNumSeqs).unwrap_or(SEQS_DEFAULT) as u64 / 4;
        flag(
            "--max-num-seqs",
            seqs,
            "The sampler, the graphs and the cache in use grow with the sequences; others wait.",
        )
    }

    fn smaller_steps(&self) -> Option<Remedy> {
        let tokens = self.get(MaxNumBatchedTokens).unwrap_or(BATCHED_TOKENS_DEFAULT).min(8192.0) as u64 / 2;
        // vLLM refuses fewer tokens than sequences.
        let tokens = Some(tokens).filter(|&tokens| tokens as f64 >= self.get(MaxNumSeqs).unwrap_or(SEQS_DEFAULT))?;
        let why = "A step's buffers grow with its tokens. Long prompts take more steps.";
        let mut fix = flag("--max-num-batched-tokens", tokens, why)?;
        if self.settings.text("enable-chunked-prefill") != Some("True") {
            fix.flags.push("--enable-chunked-prefill".into());
        }
        Some(fix)
    }

    fn eager(&self) -> Option<Remedy> {
        let fix =
            Remedy::new(vec!["--enforce-eager".into()], "Does without compiling and CUDA graphs. Decoding is slower.");
        (self.settings.text("enforce-eager") != Some("True")).then_some(fix)
    }

    fn fp8_cache(&self) -> Option<Remedy> {
        let is_wide = self.settings.text("kv-cache-dtype").is_none_or(|dtype| dtype == "auto" || dtype.ends_with("16"));
        let is_enough = shortfall_gib(self.figures).zip(self.get(KvGib)).is_none_or(|(lacking, kv)| lacking < kv);
        let why = "The cache holds twice the tokens, at a small cost in accuracy.";
        (is_wide && is_enough).then(|| Remedy::new(vec!["--kv-cache-dtype".into(), "fp8".into()], why))
    }

    /// Only where the log says how many there were.
    fn more_gpus(&self) -> Option<Remedy> {
        match self.settings.number("tensor-parallel-size").or(self.settings.has_arguments.then_some(1.0)) {
            Some(gpus) => {
                flag("--tensor-parallel-size", gpus as u64 * 2, "Halves the weights on each GPU; takes twice the GPUs.")
            }
            None => advice("Spread the model over more GPUs, with --tensor-parallel-size."),
        }
    }

    fn quantise(&self) -> Option<Remedy> {
        advice("Serve a smaller model, or a checkpoint with fewer bits a weight (FP8, AWQ or GPTQ).")
    }

    fn rebalance(&self) -> Option<Remedy> {
        advice(
            "Give that pipeline stage fewer layers: VLLM_PP_LAYER_PARTITION lists each stage's count, as in 20,20,16.",
        )
    }

    fn defragment(&self) -> Option<Remedy> {
        let why = "torch held enough idle memory, but in pieces. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.";
        advice(why).filter(|_| self.get(TorchIdleGib).zip(self.get(TriedGib)).is_some_and(|(idle, tried)| idle > tried))
    }

    /// Newer releases have no such flag, and do not list it.
    fn no_swap(&self) -> Option<Remedy> {
        let fix =
            Remedy::new(vec!["--swap-space".into(), "0".into()], "Each rank pins this many GiB of RAM for swapping.");
        self.settings.number("swap-space").is_some_and(|gib| gib > 0.0).then_some(fix)
    }
}

const PROMPT_LOGPROBS: &str = "If clients ask for `prompt_logprobs` or `echo`, have them stop: each prompt token then takes a whole row of logits.";
const FREE_THE_GPU: &str = "Stop the other process, which `nvidia-smi` lists and which is often a worker left by an \
                            earlier run, or choose another GPU with CUDA_VISIBLE_DEVICES. With unified \
                            memory, the page cache counts too.";
const FREE_BEFORE_WAKING: &str = "Before waking vLLM, offload the trainer's tensors and call torch.cuda.empty_cache(). \
                                  Wake the weights first, and the cache once they are updated.";
const START_ALONE: &str = "Start again while no other process on this GPU is starting or stopping.";
const DRIVER: &str = "Under WSL, unset PYTORCH_CUDA_ALLOC_CONF, update the Windows driver, and give WSL more RAM. \
                      Elsewhere, look for a cap on the process's GPU memory, such as MPS's or a vGPU's.";
const MORE_RAM: &str = "Give the container or the host more RAM. If it failed while compiling kernels, set MAX_JOBS=2.";
const MORE_SHM: &str = "Give Docker --ipc=host or --shm-size=16g. In Kubernetes, mount an emptyDir with `medium: Memory` \
                        at /dev/shm.";

impl Remedy {
    pub(crate) fn new(flags: Vec<String>, why: &str) -> Remedy {
        Remedy { flags, why: why.into(), checked: false }
    }
}

fn advice(why: &str) -> Option<Remedy> {
    Some(Remedy::new(vec![], why))
}

fn flag(name: &str, value: u64, why: &str) -> Option<Remedy> {
    (value > 0).then(|| Remedy::new(vec![name.into(), value.to_string()], why))
}

/// Rounds down to a hundredth. Less than a tenth of a card serves nothing.
fn utilization(share: f64, why: &str) -> Option<Remedy> {
    let share = (share * 100.0 + 1e-6).floor() / 100.0;
    (0.1..=1.0)
        .contains(&share)
        .then(|| Remedy::new(vec!["--gpu-memory-utilization".into(), format!("{share:.2}")], why))
}
