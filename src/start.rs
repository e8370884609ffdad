//! From flags to a launch, and from a launch to a front end.

use std::sync::Arc;
use std::time::Duration;

use plimsoll_engine::Handle;
use plimsoll_families::Model;
use plimsoll_http::{FrontEnd, Limits, ServerConfig, Text};
use plimsoll_launch::{CardOptions, DeviceKind, Failure, LaunchOptions, Leader, Overview, Target};
use plimsoll_planner::Settings;

use crate::failure::{report, say};
use crate::flags::{DeviceFlag, EngineFlags, Executor};
use crate::report::Report;

pub fn options(flags: &EngineFlags) -> LaunchOptions {
    LaunchOptions {
        device: flags.device.into(),
        threads: flags.threads,
        ranks: flags.tensor_parallel_size,
        mpi: flags.distributed_executor_backend == Executor::Mpi,
        timeout: Duration::from_secs(flags.distributed_timeout_seconds as u64),
        memory_limit: flags.memory_limit.map(|size| size.0),
        settings: Settings {
            max_model_len: flags.max_model_len.and_then(|context| context.0),
            max_num_seqs: flags.max_num_seqs,
            max_num_batched_tokens: flags.max_num_batched_tokens,
            kv_cache_bytes: flags.kv_cache_memory_bytes.map(|size| size.0),
            precision: flags.bits.precision(),
            no_in_place: flags.no_in_place,
            ..Settings::default()
        },
        cards: CardOptions {
            utilization: flags.gpu.utilization(),
            graphs: !flags.gpu.enforce_eager,
            checks: !flags.gpu.skip_gpu_checks,
        },
        caps: flags.server.limits.caps(),
        prefix_caching: !flags.no_enable_prefix_caching,
        preallocate: !flags.no_preallocate,
        random_weights: flags.files.has_random_weights(),
    }
}

pub fn open(name: &str, flags: &EngineFlags, options: LaunchOptions) -> Result<Target, Failure> {
    // A mistake in the environment should not wait for a download.
    plimsoll_launch::cpu::kernels()?;
    let source = flags.files.open(name, flags.revision.as_deref())?;
    let config = flags.files.config(&source)?;
    let model = Model::from_config(&config)?;
    flags.bits.check(model.quantization.as_ref())?;
    Target::new(name, source, config, model, flags.speculation.open(name, &flags.files), options)?
        .with_adapters(flags.adapter_options())
}

/// Shows a refusal, and a plan that fits if it is `wanted`.
pub fn announce(overview: &Overview, wanted: bool) {
    if !overview.fitted.ledger.fits {
        report(&Failure::Failed(format!("not enough memory for {}", Report(overview).to_string().trim_end())));
    } else if wanted && tracing::enabled!(tracing::Level::INFO) {
        say(Report(overview));
    }
}

/// Loads the tokenizer and the chat template.
pub fn text(flags: &EngineFlags, target: &Target, limits: &Limits) -> Result<Text, Failure> {
    if let Some(drafter) = target.speculation.checkpoint() {
        // First, so that it has the room in which the tokenizer is then parsed.
        flags.files.check_vocabulary(&target.source, drafter, limits.vocab)?;
    }
    let mut text = flags.files.text(&target.source, &target.config, limits)?;
    text.set_recipe(target.model.recipe.clone()).map_err(Failure::bad_input)?;
    flags.chat.apply(&mut text)?;
    Ok(text)
}

pub fn front_end(name: &str, flags: &EngineFlags, leader: Leader) -> (Arc<Handle>, FrontEnd) {
    let Leader { engine, text, adapters, limits, kv_blocks, memory } = leader;
    let config = ServerConfig {
        served_names: if flags.served_model_name.is_empty() {
            vec![name.into()]
        } else {
            flags.served_model_name.clone()
        },
        root: name.into(),
        adapters: Arc::new(adapters),
        limits,
        access: flags.access.access(),
        drain_time: Duration::from_secs(flags.server.shutdown_timeout.into()),
        root_path: flags.server.root_path.clone().unwrap_or_default(),
        status_period: flags.server.logs.status_period,
        seed: flags.files.seed,
        kv_blocks,
        parsers: flags.chat.parsers(),
        memory: Box::new(move |helpers| {
            let mut body = memory(helpers);
            body["measured"]["log_lines_lost"] = crate::log::lost_lines().into();
            body
        }),
    };
    (Arc::clone(&engine), FrontEnd::new(engine, text, config))
}

impl From<DeviceFlag> for DeviceKind {
    fn from(device: DeviceFlag) -> Self {
        match device {
            DeviceFlag::Auto => Self::Auto,
            DeviceFlag::Cpu => Self::Cpu,
            DeviceFlag::Cuda => Self::Cuda,
            #[cfg(feature = "cuda-sim")]
            DeviceFlag::CudaSim => Self::CudaSim,
        }
    }
}
