//! The cause, from the phase that failed and the figures.

use crate::cause::Cause;
use crate::figures::Figure::*;
use crate::oom::Oom;
use crate::run::Run;
use crate::signs::Stage;
use crate::stack::Mark;

/// Others hold a card when they have more than both of these. A desktop and stray contexts stay below.
const OCCUPIED_SHARE: f64 = 0.2;
const OCCUPIED_GIB: f64 = 2.0;
/// Where torch lists no processes, what it does not hold may still be vLLM's own: NCCL, graphs and workspaces.
const OWN_NON_TORCH_SHARE: f64 = 0.15;
/// The driver keeps some of what it reports as free.
const UNUSABLE_GIB: f64 = 0.5;
/// The ratio of two ranks' weights that an embedding or a head does not explain.
const UNEVEN_RATIO: f64 = 1.25;

pub struct Verdict {
    pub cause: Cause,
    pub evidence: Vec<String>,
    pub note: Option<&'static str>,
}

impl Verdict {
    pub fn of(run: &Run) -> Verdict {
        let mut verdict = match (&run.stated, &run.oom) {
            // The host's troubles may follow from the GPU's, but vLLM's own checks come before any crash.
            (Some((Cause::HostRam | Cause::ShmTooSmall, _)) | None, Some(oom)) => out_of_memory(run, oom),
            (Some((cause, line)), _) => stated(run, *cause, line),
            (None, None) => unexplained(run),
        };
        verdict.evidence.dedup();
        verdict
    }

    fn new<'a>(cause: Cause, evidence: impl IntoIterator<Item = &'a String>) -> Verdict {
        Verdict { cause, evidence: evidence.into_iter().cloned().collect(), note: None }
    }

    fn noting(self, note: &'static str) -> Verdict {
        Verdict { note: Some(note), ..self }
    }
}

/// Whether the cache was allocated by then, so that a smaller one would have left more room.
pub fn follows_cache(oom: &Oom) -> bool {
    match oom.stack.phase() {
        Some(phase) => !oom.stack.has(Mark::Profile) && !matches!(phase, Mark::Load | Mark::InitDevice),
        None => !matches!(oom.stage, Stage::Loading | Stage::Loaded) || oom.stack.has(Mark::Execute),
    }
}

fn stated(run: &Run, cause: Cause, line: &String) -> Verdict {
    match (cause, run.figures.get(TotalGib).zip(run.figures.get(InitialFreeGib))) {
        (Cause::UtilizationAboveFree, Some((total, free))) if occupies(total - free, total) => {
            Verdict::new(Cause::GpuOccupied, [line])
        }
        (Cause::NoMemoryForCache | Cause::MaxLenExceedsKv, _) => Verdict::new(cause, run.sizing.iter().chain([line])),
        _ => Verdict::new(cause, [line]),
    }
}

fn unexplained(run: &Run) -> Verdict {
    let has_started = run.stage >= Stage::Ready;
    if !run.errors.is_empty() {
        Verdict::new(Cause::NotMemory, &run.errors)
    } else if let Some((cause, line)) = &run.signal {
        match cause {
            Cause::ShmTooSmall => Verdict::new(*cause, [line]).noting(
                "This is inferred from a bus error, which a full /dev/shm causes. `df -h /dev/shm` shows its size.",
            ),
            _ if has_started => Verdict::new(Cause::Unknown, [line]).noting(
                "The server was killed from outside: by the kernel for lack of RAM, or by whatever stops it. \
                 `dmesg` or `kubectl describe pod` says which.",
            ),
            _ => Verdict::new(*cause, run.progress.iter().chain([line])).noting(
                "This is inferred from a SIGKILL during the start, which the kernel sends when RAM runs out. \
                 `dmesg` or `kubectl describe pod` confirms it, or shows a start-up probe that gave up.",
            ),
        }
    } else if !has_started && run.figures.get(KvGib).is_some_and(|gib| gib <= 0.0) {
        Verdict::new(Cause::NoMemoryForCache, &run.sizing)
    } else if run.death.is_some() {
        Verdict::new(Cause::Unknown, &run.death)
            .noting("vLLM failed, but the error that began it is not here. Give the whole log, with standard error.")
    } else if run.preemption.is_some() {
        Verdict::new(Cause::Preemption, &run.preemption)
    } else if run.stage >= Stage::Captured {
        Verdict::new(Cause::NoFailure, &run.progress)
    } else if run.stage > Stage::Unseen || run.settings.version.is_some() || run.settings.has_arguments {
        Verdict::new(Cause::Unknown, &run.progress)
            .noting("The log ends during the start, without an error. Give the whole log, with standard error.")
    } else {
        Verdict::new(Cause::Unknown, []).noting("No line shows vLLM starting, serving or failing.")
    }
}

fn out_of_memory(run: &Run, oom: &Oom) -> Verdict {
    let (cause, mark) = by_phase(oom);
    let is_vllms = cause != Cause::Unknown;
    if cause != Cause::SleepWakeOom {
        if is_vllms && had_room(oom) {
            return Verdict::new(Cause::OomWithMemoryFree, [&oom.line]);
        }
        if is_occupied(oom) && !oom.stack.has(Mark::Training) {
            return Verdict::new(Cause::GpuOccupied, [&oom.line]);
        }
        if let Some(lines) = uneven_weights(run, oom, cause).filter(|_| is_vllms) {
            return Verdict::new(Cause::UnevenRankMemory, lines.into_iter().chain([&oom.line]));
        }
    }
    let place = match mark {
        // The error may be its own frame.
        Some(mark) => oom.stack.frame(mark).filter(|frame| !frame.contains("Tried to allocate")),
        None => run.progress.as_ref().filter(|_| oom.stage == run.stage),
    };
    let verdict = Verdict::new(cause, place.into_iter().chain([&oom.line]));
    match (cause, mark) {
        (Cause::Unknown, Some(_)) => verdict.noting("The GPU ran out of memory in the training code, not in vLLM."),
        (Cause::Unknown, None) => verdict.noting(
            "A GPU ran out of memory, but nothing shows that it was in vLLM, or in which phase. Give the traceback too.",
        ),
        (_, None) => verdict.noting("No traceback shows the phase, so it is taken from the lines before the error."),
        _ => verdict,
    }
}

/// The cause, and the frame that shows it.
fn by_phase(oom: &Oom) -> (Cause, Option<Mark>) {
    let has = |mark| oom.stack.has(mark);
    let (cause, mark) = match oom.stack.phase() {
        Some(Mark::Wake) => (Cause::SleepWakeOom, Mark::Wake),
        // Pinned host memory fails with CUDA's error, which has no sizes.
        _ if has(Mark::HostBuffer) && oom.figures.count() == 0 => (Cause::HostRam, Mark::HostBuffer),
        Some(Mark::Load) => (Cause::WeightsDoNotFit, Mark::Load),
        None if has(Mark::Training) => (Cause::Unknown, Mark::Training),
        _ if has(Mark::Autotune) => (Cause::CompileAutotuneOom, Mark::Autotune),
        Some(Mark::SamplerWarmUp) => (Cause::SamplerWarmupOom, Mark::SamplerWarmUp),
        Some(Mark::Capture) => (Cause::GraphCaptureOom, Mark::Capture),
        _ if has(Mark::Experts) => (Cause::MoeWorkspaceOom, Mark::Experts),
        Some(Mark::Profile) => (Cause::ProfileRunOom, Mark::Profile),
        Some(Mark::WarmUp) if has(Mark::Logits) => (Cause::SamplerWarmupOom, Mark::WarmUp),
        Some(Mark::WarmUp) => (Cause::GraphCaptureOom, Mark::WarmUp),
        Some(Mark::AllocateCache) => (Cause::KvAllocationOom, Mark::AllocateCache),
        // vLLM holds nothing yet, so the card was full already.
        Some(Mark::InitDevice) => (Cause::GpuOccupied, Mark::InitDevice),
        None if has(Mark::DummyRun) && oom.stage < Stage::CacheSized => (Cause::ProfileRunOom, Mark::DummyRun),
        None if has(Mark::DummyRun) && oom.stage < Stage::Ready => (Cause::GraphCaptureOom, Mark::DummyRun),
        None if !has(Mark::Execute) => return by_stage(oom),
        _ if has(Mark::Logits) => (Cause::RuntimeLogprobsOom, Mark::Logits),
        phase => (Cause::RuntimeActivationOom, phase.unwrap_or(Mark::Execute)),
    };
    (cause, Some(mark))
}

fn by_stage(oom: &Oom) -> (Cause, Option<Mark>) {
    let cause = match oom.stage {
        // Sleep mode has an allocator of its own.
        Stage::Unseen | Stage::Ready | Stage::Serving if oom.line.contains("cumem_allocator") => Cause::SleepWakeOom,
        Stage::Unseen | Stage::Ready | Stage::Serving if oom.stack.has(Mark::Logits) => {
            return (Cause::RuntimeLogprobsOom, Some(Mark::Logits));
        }
        Stage::Unseen => Cause::Unknown,
        Stage::Loading => Cause::WeightsDoNotFit,
        Stage::Loaded => Cause::ProfileRunOom,
        Stage::CacheSized | Stage::Capturing if oom.stack.has(Mark::Logits) => {
            return (Cause::SamplerWarmupOom, Some(Mark::Logits));
        }
        // Only graphs have private pools, and they come after the cache.
        Stage::CacheSized if oom.line.contains("private pools") => Cause::GraphCaptureOom,
        Stage::CacheSized => Cause::KvAllocationOom,
        Stage::Capturing => Cause::GraphCaptureOom,
        Stage::Captured => Cause::SamplerWarmupOom,
        Stage::Ready | Stage::Serving => Cause::RuntimeActivationOom,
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
fn uneven_weights<'a>(run: &'a Run, oom: &Oom, cause: Cause) -> Option<Vec<&'a String>> {
    let others = run.weights.iter().filter(|(process, _)| **process != oom.process).map(|(_, weights)| weights);
    let (lightest_gib, lightest) = others.min_by(|a, b| a.0.total_cmp(&b.0))?;
    match run.weights.get(&oom.process) {
        Some((gib, own)) => (*gib > lightest_gib * UNEVEN_RATIO).then(|| vec![lightest, own]),
        // It failed to load what another rank had finished loading.
        None => (cause == Cause::WeightsDoNotFit && !oom.process.is_empty()).then(|| vec![lightest]),
    }
}
