//! The messages of vLLM 0.4 to 0.35, and of what runs under it: what each says, and which figures it gives.

use std::sync::LazyLock;

use regex::bytes::RegexSet;

use crate::cause::DiagnosedCause::{self, *};
use crate::figures::Figure::{self, *};
use crate::pattern::Pattern;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Figures,
    /// One of the first lines of a process.
    Launch,
    /// The engine's settings, which it prints at its start.
    EngineStart,
    Settings,
    Reached(RunStage),
    /// An HTTP server is up: vLLM's, or that of a program around it.
    Listening,
    /// A request succeeded.
    Answered,
    /// An error that names its own cause.
    Stated(DiagnosedCause),
    /// A signal that usually has this cause, and leaves no other word.
    Signal(DiagnosedCause),
    GpuOutOfMemory,
    /// An error that is not about memory, and no Python exception.
    OtherError,
    /// Something died; why is said elsewhere, if at all.
    Death,
    Preempted,
    /// Ray found `/dev/shm` small, which is harmless unless NCCL then fails.
    SmallShm,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum RunStage {
    #[default]
    Unseen,
    Loading,
    Loaded,
    CacheSized,
    Capturing,
    Captured,
    Ready,
    Serving,
}

pub struct Rule {
    pub sign: Sign,
    pub pattern: Pattern,
    /// What the pattern's groups capture.
    pub figures: &'static [Figure],
}

pub fn matching(text: &str) -> impl Iterator<Item = &'static Rule> {
    static SET: LazyLock<RegexSet> = LazyLock::new(|| Pattern::set(RULES.iter().map(|rule| &rule.pattern)));
    // Most lines match nothing, which is quicker to find out than which rules match.
    let matches = SET.is_match(text.as_bytes()).then(|| SET.matches(text.as_bytes()));
    matches.into_iter().flatten().map(|index| &RULES[index])
}

const fn rule(sign: Sign, pattern: &'static str, figures: &'static [Figure]) -> Rule {
    Rule { sign, pattern: Pattern::new(pattern), figures }
}

const fn gives(pattern: &'static str, figures: &'static [Figure]) -> Rule {
    rule(Sign::Figures, pattern, figures)
}

const fn reached(stage: RunStage, pattern: &'static str, figures: &'static [Figure]) -> Rule {
    rule(Sign::Reached(stage), pattern, figures)
}

const fn states(cause: DiagnosedCause, pattern: &'static str, figures: &'static [Figure]) -> Rule {
    rule(Sign::Stated(cause), pattern, figures)
}

#[rustfmt::skip]
static RULES: [Rule; 62] = [
    // The banner is drawn in block characters, which a wrong code page turns into others.
    rule(Sign::Launch, r"vLLM (?:API )?server version|[\x80-\xff?#]\s\s+version\s\d|non-default args:|args: Namespace\(", &[]),
    rule(Sign::EngineStart, r"Initializing an? (?:V[01] )?LLM engine", &[]),
    rule(Sign::Settings, r"[\x80-\xff?#]\s\s+model\s\s+\S|Starting to load model|LLM engine \(v|vllm\sserve\s|api_server\s+--", &[]),
    gives(r"Using max model len <n>", &[MaxModelLen]),
    gives(r"Chunked prefill is enabled with max_num_batched_tokens=<n>", &[MaxNumBatchedTokens]),

    reached(RunStage::Loading, r"Starting to load model|Loading \w+ checkpoint shards|Loading weights took|Loading model from scratch", &[]),
    reached(RunStage::Loaded, r"(?:Loading model weights|Model loading) took <size>", &[WeightsGib]),
    reached(RunStage::Loaded, r"Encoder cache will be initialized|Starting profile run|Dynamo bytecode transform", &[]),

    gives(r"total_gpu_memory=<size>", &[TotalGib]),
    gives(r"non_torch_memory=<size> kv_cache_size=<size> gpu_memory_utilization=<n>", &[NonTorchGib, KvGib, GpuMemoryUtilization]),
    gives(r"total_gpu_memory \(<size>\) x gpu_memory_utilization \(<n>\) = <size>", &[TotalGib, GpuMemoryUtilization, RequestedGib]),
    gives(r"model weights take <size>; non_torch_memory takes <size>", &[WeightsGib, NonTorchGib]),
    gives(r"(?:activation peak memory takes|torch peak memory increase:) <size>", &[ActivationPeakGib]),
    gives(r"non-torch forward increase memory: <size>", &[NonTorchGib]),
    gives(r"Free memory on device (?:\w+:\d+ )?\(<n>/<n> GiB\)", &[InitialFreeGib, TotalGib]),
    gives(r"(?:[Dd]esired GPU memory utilization(?: is)?|process's weights) \(<n>, <size>\)", &[GpuMemoryUtilization, RequestedGib]),
    gives(r"<size> for consumed memory", &[ConsumedGib]),
    gives(r"<size> for peak activation", &[ActivationPeakGib]),
    gives(r"<size> for non-torch memory", &[NonTorchGib]),
    gives(r"(?:Estimated CUDA graph memory:|Graph capturing finished in \d+ secs, took) <size>", &[GraphsGib]),
    gives(r"KV cache blocks \(<size>\) fit within the requested <size>", &[KvGib, RequestedGib]),
    gives(r"KV cache size: <n> tokens", &[KvTokens]),
    gives(r"Maximum concurrency for <n> tokens", &[MaxModelLen]),
    reached(RunStage::CacheSized, r"(?:Available KV cache memory:|reserved for KV Cache is) <size>", &[KvGib]),
    reached(RunStage::CacheSized, r"reserved <size> memory for KV Cache", &[KvGib]),
    reached(RunStage::CacheSized, r"# (?:GPU|cuda) blocks: <n>,", &[GpuBlocks]),

    gives(r"warming up (?:sampler|pooler) with <n> dummy requests", &[MaxNumSeqs]),
    reached(RunStage::Capturing, r"Capturing (?:CUDA graph|cudagraphs|the model for CUDA graphs)", &[]),
    reached(RunStage::Captured, r"Graph capturing finished", &[]),
    reached(RunStage::Ready, r"init engine \(profile", &[]),
    rule(Sign::Listening, r"Application startup complete|Uvicorn running on", &[]),
    reached(RunStage::Serving, r"Added request|Avg prompt throughput|Processed prompts:", &[]),
    rule(Sign::Answered, r#"POST /\S+ HTTP/[\d.]+\\?" 200"#, &[]),
    reached(RunStage::Serving, r"Dumping (?:input data|scheduler output)|It took \S+ seconds to (?:fall asleep|wake up)", &[]),

    states(UtilizationAboveFree, r"on startup is less than (?:desired|the engine)", &[]),
    states(NoMemoryForCache, r"No available memory for the cache blocks|Cannot auto-fit max_model_len|leaving none for the KV cache", &[]),
    states(MaxLenExceedsKv, r"max seq len \(<n>\) is larger than the maximum number of tokens", &[MaxModelLen]),
    states(MaxLenExceedsKv, r"To serve at least one request with the model\S* max seq len", &[]),
    states(MaxLenExceedsKv, r"can be stored in KV cache \(<n>\)", &[KvTokens]),
    states(MaxLenExceedsKv, r"larger than the available KV cache memory \(<size>\)", &[KvGib]),
    gives(r"max seq len \(<n>\), \(<size> KV cache is needed", &[MaxModelLen, KvNeededGib]),
    gives(r"estimated maximum model length is <n>\.", &[EstimatedMaxLen]),
    states(SeqsExceedMambaBlocks, r"\(<n>\) exceeds available Mamba cache blocks \(<n>\)", &[MaxNumSeqs, MambaBlocks]),
    states(MemoryChangedDuringProfile, r"Error in memory profiling", &[]),
    gives(r"Initial free memory <size>, current free memory <size>", &[InitialFreeGib, CurrentFreeGib]),
    states(SleepWakeOom, r"Memory usage increased after sleeping", &[]),

    states(HostRam, r"killed due to (?:the node running low on memory|memory pressure)|Too large swap space|Available memory on node", &[]),
    states(HostRam, r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|std::bad_alloc|^(?:\S*_Array)?MemoryError(?:$|: Unable)", &[]),
    states(HostRam, r"\[Errno 12\]|Cannot allocate memory \((?:os error )?12\)|paging file is too small|Killed signal terminated program|died due to signal 9|FAILED: \[code=137\]", &[]),
    states(HostRam, r#"OOMKilled(?:"?[:=] true|$|[\s,.)])|\boom[-_]kill(?:er|\s+event|:|')|[Oo]ut of memory: Kill|killed by the OOM killer"#, &[]),
    gives(r"was running was <size> / <size>", &[HostUsedGib, HostTotalGib]),
    states(ShmTooSmall, r"Error while creating shared memory segment|Insufficient space in /dev/shm|insufficient shared memory", &[]),
    states(ShmTooSmall, r"failed to extend /dev/shm|/dev/shm.*No space left|No space left.*/dev/shm|unable to write to file </torch_", &[]),
    gives(r"Insufficient space in /dev/shm.*: <size> required", &[ShmNeededGib]),
    rule(Sign::SmallShm, r"/dev/shm has only", &[]),

    rule(Sign::GpuOutOfMemory, concat!(
        r"(?:CUDA|HIP|XPU|NPU) out of memory|(?i:(?:cuda|hip|triton) (?:runtime |driver )?(?:error|failure).{0,80}out of memory)|torch\.(?:cuda\.)?OutOfMemoryError",
        r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED|load model - not enough GPU|Tried to allocate \d.*total capac",
    ), &[]),
    rule(Sign::Signal(HostRam), r"^Killed$|\d\s+Killed(?:\s|$)|(?i:exit(?:ed with)? ?code) [:=]? (?:-9|137)\b|proc\(s\): \{[^}]*: -9\b|status=9/KILL|died with <Signals.SIGKILL", &[]),
    rule(Sign::Signal(ShmTooSmall), r"Bus error|SIGBUS|(?i:exit(?:ed with)? ?code) [:=]? (?:-7|135)\b|proc\(s\): \{[^}]*: -7\b", &[]),
    rule(Sign::OtherError, r"(?:vllm(?: serve)?|\.py): error: |Value error, ", &[]),
    rule(Sign::Death, r"failed to start|died unexpectedly|died, exit code|is already dead|encountered a fatal error|hit an exception|worker died|Segmentation fault|Segfault", &[]),
    rule(Sign::Preempted, r"total_num_cumulative_preemption=<n>|Preemptions: ([1-9]\d*)|num_preemptions_total\{.*\} ([1-9][\d.]*)", &[Preemptions]),
    rule(Sign::Preempted, r"is preempted by PreemptionMode|lack of CPU swap space", &[]),
];
