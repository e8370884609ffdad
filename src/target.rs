//! A model and the resources that it is to run on: all that a plan needs, from `config.json` alone.

use std::num::NonZero;

use plimsoll_cpu::{CpuSizing, Path};
use plimsoll_families::{Findings, Hints, Model};
use plimsoll_graph::Graph;
use plimsoll_hub::Source;
use plimsoll_planner::{Budget, Fitted, Known, Line, LineName, MIB, Memory, Problem, RankPlan, Settings, StepLimits};
use serde_json::Value;

use crate::failure::Failure;
use crate::flags::{EngineFlags, Executor};
use crate::gpu::{self, Gpus, Seating, Started};
use crate::host::Host;
use crate::machine::Machine;

/// Larger steps are no faster on a CPU, and keep running streams waiting for longer.
const DEFAULT_STEP: StepLimits = StepLimits { tokens: 512, sequences: 64 };
/// What `plan` allows for an MPI library; `serve` measures it.
const MPI_BYTES: u64 = 48 * MIB;

const KERNELS_VARIABLE: &str = "PLIMSOLL_CPU_KERNELS";
const LONG_CONTEXT_VARIABLE: &str = "VLLM_ALLOW_LONG_MAX_MODEL_LEN";

pub struct Target {
    pub name: String,
    pub source: Source,
    pub config: Value,
    pub model: Model,
    /// What the weights show that the config does not, once they have been inspected.
    pub findings: Option<Findings>,
    pub path: Path,
    pub ranks: usize,
    /// For each of this process's ranks. Under MPI, other processes may have more, and the plan is for the most.
    pub threads: usize,
    pub host: Host,
    pub machine: Machine,
    pub budget: Budget,
    pub settings: Settings,
    /// Absent on the CPU.
    pub gpus: Option<Gpus>,
}

impl Target {
    pub fn open(name: &str, flags: &EngineFlags) -> Result<Self, Failure> {
        kernels()?;
        let source = flags.files.open(name, flags.revision.as_deref())?;
        let config = flags.files.config(&source)?;
        let model = Model::from_config(&config)?;
        Self::new(name, source, config, model, flags)
    }

    pub fn new(name: &str, source: Source, config: Value, model: Model, flags: &EngineFlags) -> Result<Self, Failure> {
        let path = kernels()?;
        let ranks = flags.tensor_parallel_size.unwrap_or(1);
        flags.bits.check(model.quantization.as_ref())?;
        model.check_ranks(ranks)?;
        let mpi = flags.distributed_executor_backend == Executor::Mpi;
        let local_ranks = if mpi { 1 } else { ranks };
        let threads = flags.threads.map_or(cores() / local_ranks, |threads| threads / ranks).max(1);
        let host = Host {
            sizing: CpuSizing::new(threads),
            local_ranks,
            prefix_caching: !flags.no_enable_prefix_caching,
            mpi: mpi.then_some(Line::new(LineName::Mpi, MPI_BYTES, Known::Estimated)),
            caps: flags.server.limits.caps(),
        };
        let settings = Settings {
            max_model_len: context(flags, &model)?,
            max_num_seqs: flags.max_num_seqs,
            max_num_batched_tokens: flags.max_num_batched_tokens,
            kv_cache_bytes: flags.kv_cache_memory_bytes.map(|size| size.0),
            precision: flags.bits.precision(),
            no_in_place: flags.no_in_place,
            gather_logits: false,
        };
        let machine = Machine::read();
        let budget = machine.budget(flags.memory_limit.map(|size| size.0), 1, host.untouched_bytes(model.graph.vocab));
        let (name, findings, gpus) = (name.to_owned(), None, None);
        let mut target =
            Self { name, source, config, model, findings, path, ranks, threads, host, machine, budget, settings, gpus };
        // A window that held the model's own context does not hold a longer one.
        if settings.max_model_len.is_some_and(|context| context > target.model.max_context) {
            target.rebuild()?;
        }
        // A plan needs no weights, so what is wrong with them is reported only when they are loaded.
        if !flags.files.has_random_weights() && std::path::Path::new(&target.name).exists() {
            let _ = target.inspect_weights();
        }
        Ok(target)
    }

    /// Downloads the weights, and lets them overrule the config. Says whether that changes the model.
    pub fn inspect_weights(&mut self) -> Result<bool, Failure> {
        if self.findings.is_some() {
            return Ok(false);
        }
        let mut findings = Findings::default();
        if self.model.tied_head.is_some() || self.model.quantization.is_some() {
            let weights = self.source.weights()?;
            let hints = Hints { has: &|name| plimsoll_weights::has(&weights, name), ..Hints::default() };
            findings = plimsoll_weights::findings(&weights, &Model::for_checkpoint(&self.config, hints)?)?;
        }
        self.findings = Some(findings);
        let overrules = findings != Findings::default();
        if overrules {
            self.rebuild()?;
        }
        Ok(overrules)
    }

    fn rebuild(&mut self) -> Result<(), Failure> {
        let (context, findings) = (self.settings.max_model_len.unwrap_or(0), self.findings.unwrap_or_default());
        self.model = Model::for_checkpoint(&self.config, Hints { context, findings, ..Hints::default() })?;
        Ok(())
    }

    /// The longest context that a plan may choose. LongRoPE's long factors change short prompts' answers, so only
    /// `--max-model-len` goes past its short ones.
    pub fn max_context(&self) -> usize {
        let asked = self.settings.max_model_len.unwrap_or(0);
        self.model.short_context.filter(|&short| asked <= short).unwrap_or(self.model.max_context)
    }

    /// Starts a card for each rank of this process, if the flags and the machine come to that.
    pub fn on_device(self, flags: &EngineFlags) -> Result<Self, Failure> {
        let attempt = gpu::platform(flags.device).and_then(|platform| {
            let started = Started::new(&*platform, Seating { ranks: self.ranks, alone: None }, &self.whole())?;
            let readings = started.join(started.group, flags.step_timeout())?;
            Ok(Gpus::new(started, readings, flags.gpu, flags.memory_limit.map(|size| size.0)))
        });
        Ok(Self { gpus: gpu::settle(flags.device, attempt)?, ..self })
    }

    /// Unsharded, in the precision that it is to be served in.
    pub fn whole(&self) -> Graph {
        self.model.graph.clone().with_precision(self.settings.precision)
    }

    pub fn fit(&self) -> Fitted {
        let beside_cards = |plan: &RankPlan, context| self.host.lines_beside_cards(plan, context);
        let mut fitted = match &self.gpus {
            Some(gpus) => gpus.fit((&self.model.graph, self.max_context()), self.settings, &beside_cards),
            None => self.with_problem(|problem| problem.fit()),
        };
        fitted.ledger.notes.extend(self.notes().chain(self.machine.notes().filter(|_| self.gpus.is_none())));
        fitted
    }

    /// Asks a question of the plan for this machine's CPU.
    pub fn with_problem<T>(&self, ask: impl FnOnce(Problem) -> T) -> T {
        ask(Problem {
            graph: &self.model.graph,
            max_context: self.max_context(),
            sizing: &self.host.sizing,
            default_step: DEFAULT_STEP,
            ranks: self.ranks,
            host: &|plan: &RankPlan, context| self.host.lines(plan, context),
            memory: Memory::Process { budget: self.budget, local_ranks: self.host.local_ranks },
            settings: self.settings,
        })
    }

    /// Where the model is served otherwise than it is published.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let Model { skipped_towers, quantization, short_context, max_context, .. } = &self.model;
        let (mut notes, findings) = (Vec::new(), self.findings.unwrap_or_default());
        if !skipped_towers.is_empty() {
            notes.push(format!("Only the text model is served, without its {}.", skipped_towers.join(" and ")));
        }
        if quantization.as_ref().is_some_and(|quantization| quantization.activations) {
            notes.push("The checkpoint's scheme for activations is not used.".into());
        }
        if findings.own_head {
            notes.push("The config ties the head to the embedding, but the stored head differs, so it is used.".into());
        }
        if findings.zero_points {
            notes.push(
                "The config implies symmetric weights, but the stored zero points vary, so they are used.".into(),
            );
        }
        match *short_context {
            Some(short) if self.max_context() == short => notes.push(format!(
                "LongRoPE's short factors reach {short} tokens. A larger --max-model-len, up to {max_context}, gives \
                 every request the long factors, which changes the answers to short prompts."
            )),
            Some(short) => notes.push(format!(
                "Every request gets LongRoPE's long factors. For the model's own answers to short prompts, keep \
                 --max-model-len to {short}."
            )),
            None => {}
        }
        notes.into_iter()
    }

    /// The first line of a report.
    pub fn heading(&self) -> String {
        if let Some(gpus) = &self.gpus {
            return format!("{} on {}", self.name.escape_debug(), gpu::cards(&gpus.card, self.ranks));
        }
        let threads = format!("{} thread{}", self.threads, if self.threads == 1 { "" } else { "s" });
        let spread = if self.ranks == 1 { threads } else { format!("{} ranks of {threads}", self.ranks) };
        format!("{} on the CPU ({} kernels, {spread})", self.name.escape_debug(), self.path.name())
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// The fastest kernels that this CPU can run, unless the environment names others.
pub fn kernels() -> Result<Path, Failure> {
    Ok(usable_kernels()?[0])
}

/// Fastest first.
pub fn usable_kernels() -> Result<Vec<Path>, Failure> {
    let Some(name) = std::env::var_os(KERNELS_VARIABLE).filter(|name| !name.is_empty()) else {
        return Ok(Path::available());
    };
    Path::available().into_iter().find(|path| name == path.name()).map(|path| vec![path]).ok_or_else(|| {
        let names: Vec<_> = Path::available().into_iter().map(Path::name).collect();
        Failure::BadInput(format!("{KERNELS_VARIABLE} is {name:?}; unset it, or name one of: {}", names.join(", ")))
    })
}

fn context(flags: &EngineFlags, model: &Model) -> Result<Option<usize>, Failure> {
    let allowed = std::env::var_os(LONG_CONTEXT_VARIABLE).is_some_and(|value| value == "1" || value == "true");
    match flags.max_model_len.and_then(|context| context.0) {
        Some(length) if length > model.max_context && !allowed => Err(Failure::BadInput(format!(
            "--max-model-len {length} is longer than the {} tokens that the model is made for; lower it, or set \
             {LONG_CONTEXT_VARIABLE}=1 and expect poor answers past that length",
            model.max_context
        ))),
        length => Ok(length),
    }
}
