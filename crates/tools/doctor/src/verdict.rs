//! The cause, from the phase that failed and the figures.

use crate::cause::DiagnosedCause::{self, *};
use crate::engine::LoggedEngine::*;
use crate::errors;
use crate::figures::Figure::*;
use crate::figures::Figures;
use crate::oom::Oom;
use crate::run::LoggedRun;
use crate::signs::{Buffer, RunStage};
use crate::stack::Mark;

/// Others hold a card when they have more than both of these. A desktop and stray contexts stay below.
const OCCUPIED_SHARE: f64 = 0.2;
const OCCUPIED_GIB: f64 = 2.0;
/// Where torch lists no processes, what it does not hold may still be the engine's own: NCCL, graphs and workspaces.
const OWN_NON_TORCH_SHARE: f64 = 0.15;
/// The driver keeps some of what it reports as free.
const UNUSABLE_GIB: f64 = 0.5;
/// The ratio of two ranks' weights that an embedding or a head does not explain.
const UNEVEN_RATIO: f64 = 1.25;

pub struct Finding {
    pub cause: DiagnosedCause,
    pub evidence: Vec<String>,
    pub note: Option<String>,
}

impl Finding {
    pub fn of(run: &LoggedRun, figures: &Figures) -> Finding {
        let mut verdict = match (&run.stated, &run.oom) {
            _ if run.engine == Some(LlamaCpp) && run.lacks_memory() => of_llama_cpp(run, figures),
            // The host's troubles may follow from the GPU's, but an engine's own checks come before any crash.
            (Some((HostRam | ShmTooSmall, _)) | None, Some(oom)) => out_of_memory(run, oom),
            (Some((cause, line)), _) => stated(run, *cause, line),
            (None, None) => unexplained(run),
        };
        verdict.evidence.dedup();
        verdict
    }

    fn new<'a>(cause: DiagnosedCause, evidence: impl IntoIterator<Item = &'a String>) -> Finding {
        Finding { cause, evidence: evidence.into_iter().cloned().collect(), note: None }
    }

    fn noting(self, note: &str) -> Finding {
        Finding { note: Some(note.into()), ..self }
    }

    /// The cause in a sentence. Most are worded for vLLM on a GPU.
    pub fn summary(&self, run: &LoggedRun) -> &'static str {
        match (self.cause, run.engine) {
            (NoFailure, _) if run.stop.is_some() => "The server was asked to stop. Nothing failed.",
            (NoFailure, _) if run.is_plan && run.stage < RunStage::Ready => "This is a plan, and it fits.",
            (RuntimeActivationOom, Some(Sglang)) if run.stated.is_some() => {
                "Under load, the cache's pool had no room for a batch that had been admitted."
            }
            (RuntimeActivationOom, Some(Sglang | LlamaCpp)) => "Under load, a step did not fit beside the KV cache.",
            (NoMemoryForCache, Some(Sglang)) => "The weights leave nothing of --mem-fraction-static for the cache.",
            (SeqsExceedMambaBlocks, Some(Sglang)) => "The cache has too few recurrent states for even one request.",
            (ProfileRunOom, Some(LlamaCpp)) => "The weights and the KV cache left no room for a step's compute buffer.",
            (ProfileRunOom, Some(Sglang)) => "The weights loaded, but what follows them did not fit.",
            (Preemption, Some(LlamaCpp)) => {
                "Nothing crashed, but the KV cache filled up, so requests were slowed or failed."
            }
            (HostRam, Some(LlamaCpp | Plimsoll)) => HostRam.summary_on_cpu(),
            (WeightsDoNotFit, Some(Plimsoll)) if run.states("lossless has room") => {
                "These weights do not fit the room that --quantization lossless has. More memory would not help."
            }
            (GpuOccupied, Some(Plimsoll)) if run.states("ran out of memory") => {
                "The GPU had less memory free than the plan was made for. Another program may have taken some."
            }
            (NoMemoryForCache, Some(Plimsoll)) if run.states("left for inputs") => {
                "The weights leave too little of the budget for the longest input."
            }
            (WeightsDoNotFit, Some(Plimsoll)) if !run.on_cpu => "The weights alone are larger than the GPU's memory.",
            (cause, _) if run.on_cpu => cause.summary_on_cpu(),
            (cause, _) => cause.summary(),
        }
    }
}

/// Whether the cache was allocated by then, so that a smaller one would have left more room.
pub fn follows_cache(oom: &Oom) -> bool {
    match oom.stack.phase() {
        Some(phase) => !oom.stack.has(Mark::Profile) && !matches!(phase, Mark::Load | Mark::InitDevice),
        None => !matches!(oom.stage, RunStage::Loading | RunStage::Loaded) || oom.stack.has(Mark::Execute),
    }
}

fn stated(run: &LoggedRun, cause: DiagnosedCause, line: &String) -> Finding {
    match (cause, run.figures.get(TotalGib).zip(run.figures.get(InitialFreeGib))) {
        (UtilizationAboveFree, Some((total, free))) if !run.on_cpu && occupies(total - free, total) => {
            Finding::new(GpuOccupied, [line])
        }
        (NoMemoryForCache | MaxLenExceedsKv, _) => Finding::new(cause, run.sizing.iter().chain([line])),
        _ => Finding::new(cause, [line]),
    }
}

/// llama.cpp has no tracebacks. One line says where an allocation failed, and the next what it was for.
fn of_llama_cpp(run: &LoggedRun, figures: &Figures) -> Finding {
    let (buffer, purpose) = run.buffer.as_ref().map(|(buffer, line)| (*buffer, line)).unzip();
    if let (Some((cause, line)), None) = (&run.stated, &run.oom) {
        return Finding::new(*cause, [line].into_iter().chain(purpose));
    }
    let needed: f64 = [WeightsGib, KvGib, TriedGib].into_iter().filter_map(|figure| figures.get(figure)).sum();
    let card = figures.get(TotalGib).zip(figures.get(InitialFreeGib)).filter(|_| figures.get(TriedGib).is_some());
    let cause = match (buffer, run.stage) {
        _ if run.on_cpu => HostRam,
        _ if card.is_some_and(|(total, free)| occupies(total - free, total) && needed < total) => GpuOccupied,
        (Some(Buffer::Weights), _) | (None, RunStage::Loading) => WeightsDoNotFit,
        (Some(Buffer::Cache), _) => KvAllocationOom,
        (_, RunStage::Ready | RunStage::Serving) => RuntimeActivationOom,
        // A buffer that cannot be had is an ordinary error, and only a step's own allocations abort.
        (None, RunStage::Unseen) if run.oom.iter().any(|oom| oom.line.contains(" error: ")) => RuntimeActivationOom,
        (None, RunStage::Unseen) => Unknown,
        _ => ProfileRunOom,
    };
    let finding = Finding::new(cause, run.oom.iter().map(|oom| &oom.line).chain(purpose));
    match cause {
        Unknown => finding.noting("A GPU ran out of memory, but nothing shows for which buffer. Give the whole log."),
        _ => finding,
    }
}

const OOM_KILLER: &str = "the kernel's OOM killer may have ended it for lack of RAM, which leaves no word in this log. \
                          `sudo dmesg -T | grep -i oom`, `docker inspect` or `kubectl describe pod` would show that.";

fn unexplained(run: &LoggedRun) -> Finding {
    let has_started = run.stage >= RunStage::Ready;
    if let Some((cause, line)) = &run.signal {
        match cause {
            ShmTooSmall => Finding::new(*cause, [line]).noting(
                "This is inferred from a bus error, which a full /dev/shm causes. `df -h /dev/shm` shows its size.",
            ),
            _ if has_started => Finding::new(Unknown, [line]).noting(
                "The server was killed from outside: by the kernel's OOM killer, or by whatever stops it. \
                 `dmesg` or `kubectl describe pod` says which.",
            ),
            _ => Finding::new(*cause, run.progress.iter().chain([line])).noting(
                "This is inferred from a SIGKILL during the start, which the kernel sends when RAM runs out. \
                 `dmesg` or `kubectl describe pod` confirms it, or shows a start-up probe that gave up.",
            ),
        }
    } else if errors::are_not_about_memory(&run.errors) {
        Finding::new(NotMemory, &run.errors)
    } else if !has_started && run.figures.get(KvGib).is_some_and(|gib| gib <= 0.0) && run.sizing.is_some() {
        Finding::new(NoMemoryForCache, &run.sizing)
    } else if !run.errors.is_empty() {
        Finding::new(Unknown, &run.errors)
            .noting("This error is not one that doctor knows. It may be about memory or not.")
    } else if run.death.is_some() {
        Finding::new(Unknown, &run.death).noting(&format!(
            "A process failed, but the error that began it is not here. Give the whole log, with standard error. \
             If this is all of it, {OOM_KILLER}"
        ))
    } else if run.preemption.is_some() {
        Finding::new(Preemption, &run.preemption)
    } else if run.stop.is_some() {
        Finding::new(NoFailure, &run.stop)
    } else if run.is_plan && run.stage == RunStage::Loading {
        Finding::new(NoFailure, &run.progress)
    } else if run.stage >= RunStage::Captured {
        Finding::new(NoFailure, &run.progress)
            .noting(&format!("If the server is gone though nobody stopped it, {OOM_KILLER}"))
    } else if run.stage > RunStage::Unseen || run.engine.is_some() {
        Finding::new(Unknown, &run.progress).noting(&format!(
            "The log ends during the start, without an error. If it has standard error and the server is gone, {OOM_KILLER}"
        ))
    } else {
        Finding::new(Unknown, [])
            .noting("No line shows vLLM, SGLang, llama.cpp or Plimsoll starting, serving or failing.")
    }
}

fn out_of_memory(run: &LoggedRun, oom: &Oom) -> Finding {
    let (cause, mark) = by_phase(oom);
    let is_the_engines = cause != Unknown;
    if cause != SleepWakeOom {
        if is_the_engines && had_room(oom) {
            return Finding::new(OomWithMemoryFree, [&oom.line]);
        }
        if is_occupied(oom) && !oom.stack.has(Mark::Training) {
            return Finding::new(GpuOccupied, [&oom.line]);
        }
        if let Some(lines) = uneven_weights(run, oom, cause).filter(|_| is_the_engines) {
            return Finding::new(UnevenRankMemory, lines.into_iter().chain([&oom.line]));
        }
    }
    let place = match mark {
        // The error may be its own frame.
        Some(mark) => oom.stack.frame(mark).filter(|frame| !frame.contains("Tried to allocate")),
        None => run.progress.as_ref().filter(|_| oom.stage == run.stage),
    };
    let verdict = Finding::new(cause, place.into_iter().chain([&oom.line]));
    match (cause, mark) {
        (Unknown, Some(_)) => verdict.noting("The GPU ran out of memory in the training code, not in the server."),
        (Unknown, None) => verdict.noting(
            "A GPU ran out of memory, but nothing shows that it was in the server, or in which phase. Give the traceback too.",
        ),
        (_, None) => verdict.noting("No traceback shows the phase, so it is taken from the lines before the error."),
        _ => verdict,
    }
}

/// The cause, and the frame that shows it.
fn by_phase(oom: &Oom) -> (DiagnosedCause, Option<Mark>) {
    let has = |mark| oom.stack.has(mark);
    let (cause, mark) = match oom.stack.phase() {
        Some(Mark::Wake) => (SleepWakeOom, Mark::Wake),
        // Pinned host memory fails with CUDA's error, which has no sizes.
        _ if has(Mark::HostBuffer) && oom.figures.count() == 0 => (HostRam, Mark::HostBuffer),
        Some(Mark::Load) => (WeightsDoNotFit, Mark::Load),
        None if has(Mark::Training) => (Unknown, Mark::Training),
        _ if has(Mark::Autotune) => (CompileAutotuneOom, Mark::Autotune),
        Some(Mark::SamplerWarmUp) => (SamplerWarmupOom, Mark::SamplerWarmUp),
        Some(Mark::Capture) => (GraphCaptureOom, Mark::Capture),
        _ if has(Mark::Experts) => (MoeWorkspaceOom, Mark::Experts),
        Some(Mark::Profile) => (ProfileRunOom, Mark::Profile),
        Some(Mark::WarmUp) if has(Mark::Logits) => (SamplerWarmupOom, Mark::WarmUp),
        Some(Mark::WarmUp) => (GraphCaptureOom, Mark::WarmUp),
        Some(Mark::AllocateCache) => (KvAllocationOom, Mark::AllocateCache),
        // The engine holds nothing yet, so the card was full already.
        Some(Mark::InitDevice) => (GpuOccupied, Mark::InitDevice),
        None if has(Mark::DummyRun) && oom.stage < RunStage::CacheSized => (ProfileRunOom, Mark::DummyRun),
        None if has(Mark::DummyRun) && oom.stage < RunStage::Ready => (GraphCaptureOom, Mark::DummyRun),
        None if !has(Mark::Execute) => return by_stage(oom),
        _ if has(Mark::Logits) => (RuntimeLogprobsOom, Mark::Logits),
        phase => (RuntimeActivationOom, phase.unwrap_or(Mark::Execute)),
    };
    (cause, Some(mark))
}

fn by_stage(oom: &Oom) -> (DiagnosedCause, Option<Mark>) {
    let cause = match oom.stage {
        // Sleep mode has an allocator of its own.
        RunStage::Unseen | RunStage::Ready | RunStage::Serving if oom.line.contains("cumem_allocator") => SleepWakeOom,
        RunStage::Unseen | RunStage::Ready | RunStage::Serving if oom.stack.has(Mark::Logits) => {
            return (RuntimeLogprobsOom, Some(Mark::Logits));
        }
        RunStage::Unseen => Unknown,
        RunStage::Loading => WeightsDoNotFit,
        RunStage::Loaded => ProfileRunOom,
        RunStage::CacheSized | RunStage::Capturing if oom.stack.has(Mark::Logits) => {
            return (SamplerWarmupOom, Some(Mark::Logits));
        }
        // Only graphs have private pools, and they come after the cache.
        RunStage::CacheSized if oom.line.contains("private pools") => GraphCaptureOom,
        RunStage::CacheSized => KvAllocationOom,
        RunStage::Capturing => GraphCaptureOom,
        RunStage::Captured => SamplerWarmupOom,
        RunStage::Ready | RunStage::Serving => RuntimeActivationOom,
    };
    (cause, None)
}

fn had_room(oom: &Oom) -> bool {
    let [tried, free, cap] = [TriedGib, FreeGib, TorchAllowedGib].map(|figure| oom.figures.get(figure));
    cap.is_none() && tried.zip(free).is_some_and(|(tried, free)| free > tried + UNUSABLE_GIB)
}

/// Whether others hold much of the card, and the allocation would have succeeded without them.
fn is_occupied(oom: &Oom) -> bool {
    let get = |figure| oom.figures.get(figure);
    let (Some(total), Some(free), Some(tried)) = (get(TotalGib), get(FreeGib), get(TriedGib)) else { return false };
    let unlisted = || {
        let torch = get(TorchAllocatedGib)? + get(TorchIdleGib).unwrap_or(0.0);
        Some(total - free - torch - OWN_NON_TORCH_SHARE * total)
    };
    get(OtherProcessGib).or_else(unlisted).is_some_and(|others| occupies(others, total) && others + free > tried)
}

fn occupies(others_gib: f64, total_gib: f64) -> bool {
    others_gib > OCCUPIED_GIB.max(OCCUPIED_SHARE * total_gib)
}

/// The lines which show that another rank holds much less than the one that failed.
fn uneven_weights<'a>(run: &'a LoggedRun, oom: &Oom, cause: DiagnosedCause) -> Option<Vec<&'a String>> {
    let others = run.weights.iter().filter(|(process, _)| **process != oom.process).map(|(_, weights)| weights);
    let (lightest_gib, lightest) = others.min_by(|a, b| a.0.total_cmp(&b.0))?;
    match run.weights.get(&oom.process) {
        Some((gib, own)) => (*gib > lightest_gib * UNEVEN_RATIO).then(|| vec![lightest, own]),
        // It failed to load what another rank had finished loading.
        None => (cause == WeightsDoNotFit && !oom.process.is_empty()).then(|| vec![lightest]),
    }
}
