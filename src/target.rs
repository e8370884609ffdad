//! A model and the resources that it is to run on: all that a plan needs, from `config.json` alone.

use std::num::NonZero;

use plimsoll_cpu::{CpuSizing, Path};
use plimsoll_families::Model;
use plimsoll_graph::Graph;
use plimsoll_hub::Source;
use plimsoll_planner::{Budget, Fitted, Known, Line, MIB, Memory, Problem, RankPlan, Settings, StepLimits};
use serde_json::Value;

use crate::failure::Failure;
use crate::flags::{EngineFlags, Executor};
use crate::gpu::{self, Gpus, Seating, Started};
use crate::host::Host;
use crate::machine;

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
    pub path: Path,
    pub ranks: usize,
    /// For each of this process's ranks. Under MPI, other processes may have more, and the plan is for the most.
    pub threads: usize,
    pub host: Host,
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
            mpi: mpi.then_some(Line::new("mpi", MPI_BYTES, Known::Estimated)),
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
        let budget = Budget { limit: flags.memory_limit.map(|size| size.0), available: machine::available_bytes() };
        Ok(Self { name: name.into(), source, config, model, path, ranks, threads, host, budget, settings, gpus: None })
    }

    /// Starts a card for each rank of this process, if the flags and the machine come to that.
    pub fn on_device(self, flags: &EngineFlags) -> Result<Self, Failure> {
        let attempt = gpu::platform(flags.device).and_then(|platform| {
            let started = Started::new(&*platform, Seating { ranks: self.ranks, alone: None }, &self.whole())?;
            let readings = started.join(started.group, flags.step_timeout())?;
            Ok(Gpus::new(started, readings, flags.gpu, self.budget.limit))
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
            Some(gpus) => gpus.fit((&self.model.graph, self.model.max_context), self.settings, &beside_cards),
            None => self.with_problem(|problem| problem.fit()),
        };
        fitted.ledger.notes.extend(self.notes());
        fitted
    }

    /// Asks a question of the plan for this machine's CPU.
    pub fn with_problem<T>(&self, ask: impl FnOnce(Problem) -> T) -> T {
        ask(Problem {
            graph: &self.model.graph,
            max_context: self.model.max_context,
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
        let towers = self.model.skipped_towers.join(" and ");
        let towers = (!towers.is_empty()).then(|| format!("Only the text model is served, without its {towers}."));
        let activations = self.model.quantization.as_ref().filter(|quantization| quantization.activations);
        towers.into_iter().chain(activations.map(|_| "The checkpoint's scheme for activations is not used.".into()))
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
    let Some(name) = std::env::var_os(KERNELS_VARIABLE).filter(|name| !name.is_empty()) else {
        return Ok(Path::best());
    };
    Path::available().into_iter().find(|path| name == path.name()).ok_or_else(|| {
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
