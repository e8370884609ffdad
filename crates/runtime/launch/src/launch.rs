//! The pass itself. Whatever can fail cheaply is tried before whatever costs time.

use std::sync::Arc;

use plimsoll_engine::{EngineOptions, Handle, Rank};
use plimsoll_http::{AdapterRegistry, Limits, MemoryReport, Text};
use plimsoll_planner::Fitted;
use plimsoll_request::Engine;
use serde_json::json;

use crate::checkpoint::Checkpoint;
use crate::cluster::Cluster;
use crate::cpu::CpuDriver;
use crate::cuda::CudaDriver;
use crate::driver::{Driver, Loading, Overview};
use crate::failure::Failure;
use crate::options::LaunchOptions;
use crate::process;
use crate::target::Target;

pub enum Launched {
    Leader(Box<Leader>),
    Follower(RemoteRank),
}

/// The process that holds rank 0: a running engine, and what its front end needs.
pub struct Leader {
    pub engine: Arc<Handle>,
    pub text: Text,
    pub adapters: AdapterRegistry,
    pub limits: Limits,
    pub kv_blocks: u32,
    pub memory: MemoryReport,
}

/// Any other process of an MPI job.
pub struct RemoteRank(Rank);

/// Only the leader calls `announce` and `load_text`. `announce` gets each plan, and must tell the user of one that does
/// not fit, since that ends the launch.
pub fn launch(
    options: LaunchOptions,
    open: impl FnOnce() -> Result<Target, Failure>,
    announce: impl Fn(&Overview),
    load_text: impl FnOnce(&Target, &Limits) -> Result<Text, Failure>,
) -> Result<Launched, Failure> {
    let mut cluster = if options.mpi { Cluster::join(options.timeout)? } else { Cluster::alone() };
    let mut target = open()?;
    cluster.agree(&mut target)?;
    let driver = start_driver(&mut target, &mut cluster)?;
    let mut fitted = plan(&target, &*driver, &mut cluster, &announce)?;

    let mut text = None;
    if cluster.leads() {
        text = Some(load_text(&target, &target.host.limits(&fitted.plan, fitted.ledger.max_model_len))?);
        process::trim_heap();
        driver.check_heap(&target, &fitted)?;
    }

    let adapters = target.open_adapters()?;
    if !options.random_weights && target.inspect_weights()? {
        fitted = plan(&target, &*driver, &mut cluster, &announce)?;
    }
    let checkpoint = Checkpoint::open(&target, fitted.ledger.max_model_len, options.random_weights)?;
    cluster.require_same_weights(&checkpoint)?;
    let backends = driver.load(Loading { target: &target, fitted: &fitted, checkpoint: &checkpoint }, &mut cluster)?;
    target.speculation.options.token_map = checkpoint.token_map.clone();
    drop(checkpoint);
    process::trim_heap();

    let mut ranks = cluster.connect(backends, options.timeout)?;
    Ok(match text {
        Some(text) => Launched::Leader(Box::new(lead(&target, &*driver, fitted, ranks, text, adapters))),
        None => Launched::Follower(RemoteRank(ranks.remove(0))),
    })
}

impl RemoteRank {
    /// Runs the leader's steps, until it shuts down or something fails.
    pub fn follow(self) -> Result<(), Failure> {
        // A launcher passes SIGTERM to every rank. Rank 0 needs the others while it drains, and then stops them.
        process::ignore_sigterm();
        Ok(plimsoll_engine::follow(self.0)?)
    }
}

pub(crate) fn start_driver(target: &mut Target, cluster: &mut Cluster) -> Result<Box<dyn Driver>, Failure> {
    let Some(cuda) = CudaDriver::start(target, cluster)? else {
        return Ok(Box::new(CpuDriver::start(target, cluster)?));
    };
    target.settle_on_cards()?;
    Ok(Box::new(cuda))
}

/// Every rank comes to the same verdict, and rank 0 gives it.
fn plan(
    target: &Target,
    driver: &dyn Driver,
    cluster: &mut Cluster,
    announce: &dyn Fn(&Overview),
) -> Result<Fitted, Failure> {
    let fitted = driver.fit(target);
    if fitted.ledger.fits {
        driver.check_host(target, &fitted).map_err(|failure| cluster.once(failure))?;
    }
    if cluster.leads() {
        announce(&Overview::new(target, driver, &fitted));
    }
    if fitted.ledger.fits { Ok(fitted) } else { Err(cluster.once(Failure::Reported)) }
}

fn lead(
    target: &Target,
    driver: &dyn Driver,
    fitted: Fitted,
    ranks: Vec<Rank>,
    text: Text,
    adapters: AdapterRegistry,
) -> Leader {
    let (ledger, Fitted { plan, .. }, context) = (json!(fitted), &fitted, fitted.ledger.max_model_len);
    let options = EngineOptions {
        remote_ranks: ranks.len() < target.ranks,
        timeout: target.options.timeout,
        drafts: target.speculation.options.clone(),
        adapter_slots: plan.graph.adapters.as_ref().map_or(0, |slots| slots.count),
    };
    let engine = plimsoll_engine::start(target.host.service(plan, context), ranks, options);
    let (watched, gauge) = (Arc::clone(&engine), driver.gauge());
    let memory = move |helpers: &[u32]| {
        let (mut body, stats) = (ledger.clone(), watched.stats());
        body["measured"] = json!({
            "resident_bytes": process::resident_bytes(helpers),
            "peak_bytes": process::peak_bytes(helpers),
            "kv_blocks_used": stats.kv_blocks_used,
            "preemptions": stats.preemptions,
            "prefix_hit_tokens": stats.prefix_hit_tokens,
            "sampling_rounds": stats.sampling_rounds,
            "sampling_bytes": stats.sampling_bytes,
            "draft_tokens": stats.drafts.drafted.iter().sum::<u64>(),
            "accepted_draft_tokens": stats.drafts.accepted.iter().sum::<u64>(),
        });
        if let Some(bytes) = gauge() {
            body["measured"]["device_bytes"] = json!(bytes);
        }
        body
    };
    Leader {
        engine,
        text,
        adapters,
        limits: target.host.limits(plan, context),
        kv_blocks: plan.blocks,
        memory: Box::new(memory),
    }
}
