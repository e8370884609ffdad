//! From a plan to a running engine. Whatever can fail cheaply is tried before whatever costs time.

use std::sync::Arc;
use std::thread;

use plimsoll_cpu::{Cpu, Placement};
use plimsoll_engine::{Handle, Options, Rank};
use plimsoll_http::{FrontEnd, Text};
use plimsoll_planner::{Bytes, Fitted, Ledger, MIB};
use plimsoll_request::Engine;
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::flags::EngineFlags;
use crate::gpu::{Gpus, Watch};
use crate::process;
use crate::report::Report;
use crate::target::Target;
use crate::weights::Checkpoint;

/// A plan that fits, on its way to being served.
pub struct Launch<'a> {
    pub target: Target,
    pub flags: &'a EngineFlags,
    pub fitted: Fitted,
}

impl<'a> Launch<'a> {
    /// Plans, and refuses what does not fit.
    pub fn plan(target: Target, flags: &'a EngineFlags) -> Result<Self, Failure> {
        let launch = Self { fitted: target.fit(), target, flags };
        let (ledger, available) = (&launch.fitted.ledger, launch.target.budget.available);
        if !ledger.fits {
            return Err(Failure::Failed(format!("not enough memory for {}", launch.report().trim_end())));
        }
        if launch.target.gpus.is_some() {
            if ledger.host.total > available {
                let (needed, available) = (Bytes(ledger.host.total), Bytes(available));
                return Err(Failure::Failed(format!(
                    "beside the GPUs the server takes {needed} of the host, which has only {available} free; free some \
                     memory, or lower --max-num-seqs or --max-model-len"
                )));
            }
            return Ok(launch);
        }
        if flags.gpu.are_given() {
            tracing::warn!("flags for a GPU are ignored on the CPU; cap its memory with --memory-limit");
        }
        if ledger.total > available {
            return Err(Failure::Failed(format!(
                "the plan takes {}, but this machine has only {} free; free some memory, or leave out --memory-limit, \
                 or lower it below {}MiB",
                Bytes(ledger.total),
                Bytes(available),
                available / MIB,
            )));
        }
        Ok(launch)
    }

    /// Downloads the weights, and plans again if they need more than their config implies. Says whether they do.
    pub fn fetch_weights(mut self) -> Result<(Self, bool), Failure> {
        if self.flags.files.has_random_weights() || !self.target.inspect_weights()? {
            return Ok((self, false));
        }
        Ok((Self::plan(self.target, self.flags)?, true))
    }

    pub fn report(&self) -> String {
        Report { target: &self.target, ledger: &self.fitted.ledger, cause: self.fitted.cause }.to_string()
    }

    /// Loads the tokenizer and the chat template, and checks that the process is still inside its lines.
    pub fn text(&self) -> Result<Text, Failure> {
        let limits = self.target.host.limits(&self.fitted.plan, self.fitted.ledger.max_model_len);
        let mut text = self.flags.files.text(&self.target.source, &self.target.config, &limits)?;
        self.flags.chat.apply(&mut text)?;
        process::trim_heap();
        // No limit covers the host there, and NVIDIA's libraries have no line.
        if self.target.gpus.is_some() {
            return Ok(text);
        }
        let Fitted { ledger, plan, .. } = &self.fitted;
        let allowed = self.target.host.startup_bytes(plan, ledger.max_model_len);
        let excess = process::anonymous_bytes().unwrap_or(0).saturating_sub(allowed);
        let cause = format!("the program and its tokenizer take {} more than the ledger allows them", Bytes(excess));
        if excess > ledger.memory_limit - ledger.total {
            let cache = plan.cache_bytes().saturating_sub(excess);
            return Err(Failure::Failed(format!("{cause}; make room with --kv-cache-memory-bytes {cache}")));
        } else if excess > 0 {
            tracing::warn!("{cause}; the memory limit has room for that");
        }
        Ok(text)
    }

    pub fn checkpoint(&self) -> Result<Checkpoint, Failure> {
        Checkpoint::open(&self.target, self.fitted.ledger.max_model_len, self.flags.files.has_random_weights())
    }

    /// Loads one rank, on the calling thread and its own.
    pub fn load(&self, checkpoint: &Checkpoint, rank: usize, cores: Vec<usize>) -> Result<Cpu, Failure> {
        let Target { path, threads, host, .. } = self.target;
        let plan = self.fitted.plan.for_rank(&checkpoint.whole, rank, &host.sizing);
        let mut cpu = Cpu::new(plan, &host.sizing, Placement { rank, path, threads, cores })?;
        cpu.load(&|tensor, rows, columns, out| checkpoint.read(tensor, rows, columns, out))?;
        if !self.flags.no_preallocate {
            // It inherits the rank's cores, so the pages land beside them.
            let pages = cpu.pages();
            let commit = thread::Builder::new().name("preallocate".into()).spawn(|| {
                process::lower_thread_priority();
                pages.commit();
            });
            commit.map_err(|error| Failure::Failed(format!("cannot start a thread: {error}; try --no-preallocate")))?;
        }
        Ok(cpu)
    }

    /// Loads every rank into this process, side by side.
    pub fn local_ranks(&self) -> Result<Vec<Rank>, Failure> {
        let (checkpoint, ranks) = (&self.checkpoint()?, self.target.ranks);
        let ends = plimsoll_collective::threads(ranks, self.flags.step_timeout());
        if let Some(gpus) = &self.target.gpus {
            let cards = gpus.load(&self.fitted, checkpoint)?.warm_up()?.into_iter().zip(ends);
            return Ok(cards.map(|(cuda, collective)| Rank { backend: Box::new(cuda), collective }).collect());
        }
        thread::scope(|scope| {
            let start =
                |(rank, cores)| thread::Builder::new().spawn_scoped(scope, move || self.load(checkpoint, rank, cores));
            let loaders: Vec<_> = plimsoll_cpu::deal_cores(ranks).into_iter().enumerate().map(start).collect();
            let finish = |(loader, collective): (std::io::Result<thread::ScopedJoinHandle<_>>, _)| {
                let loader = loader.map_err(|error| Failure::Failed(format!("cannot start {ranks} ranks: {error}")))?;
                let cpu: Result<Cpu, Failure> = loader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                Ok(Rank { backend: Box::new(cpu?), collective })
            };
            loaders.into_iter().zip(ends).map(finish).collect()
        })
    }

    pub fn start(self, ranks: Vec<Rank>, text: Text) -> (Arc<Handle>, FrontEnd) {
        process::trim_heap();
        let timeout = self.flags.step_timeout();
        let Self { target, flags, fitted: Fitted { ledger, plan, .. } } = self;
        let options = Options { remote_ranks: ranks.len() < target.ranks, timeout };
        let engine = plimsoll_engine::start(target.host.scheduler(&plan, ledger.max_model_len), ranks, options);
        let (watched, cards) = (engine.clone(), target.gpus.as_ref().map(Gpus::watch));
        let config = plimsoll_http::Config {
            served_names: match flags.served_model_name.is_empty() {
                true => vec![target.name.clone()],
                false => flags.served_model_name.clone(),
            },
            root: target.name,
            limits: target.host.limits(&plan, ledger.max_model_len),
            access: flags.access.access(),
            drain_time: flags.server.drain_time(),
            seed: flags.files.seed,
            kv_blocks: plan.blocks,
            parsers: flags.chat.parsers(),
            memory: Box::new(move |helpers| memory(&ledger, &*watched, cards.as_ref(), helpers)),
        };
        (engine.clone(), FrontEnd::new(engine, text, config))
    }
}

/// The body of `GET /memory`.
fn memory(ledger: &Ledger, engine: &dyn Engine, cards: Option<&Watch>, helpers: &[u32]) -> Value {
    let (mut body, stats) = (json!(ledger), engine.stats());
    body["cause"] = Value::Null;
    body["measured"] = json!({
        "resident_bytes": process::resident_bytes(helpers),
        "peak_bytes": process::peak_bytes(helpers),
        "log_lines_lost": crate::log::lost_lines(),
        "kv_blocks_used": stats.kv_blocks_used,
        "preemptions": stats.preemptions,
        "prefix_hit_tokens": stats.prefix_hit_tokens,
        "sampling_rounds": stats.sampling_rounds,
        "sampling_bytes": stats.sampling_bytes,
    });
    if let Some(cards) = cards {
        body["measured"]["device_bytes"] = json!(cards.bytes());
    }
    body
}
