//! One rank for each process of an MPI job: the processes check that they belong together, and agree on one plan.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::ManuallyDrop;
use std::time::Duration;

use plimsoll_backend::Backend;
use plimsoll_collective::{Collective, Mpi, exchange_text};
use plimsoll_cpu::Path;
use plimsoll_cuda_driver::GroupId;
use plimsoll_engine::Rank;
use plimsoll_graph::Values;
use plimsoll_planner::{Budget, Known, Line, LineName, MIB};
use serde::{Deserialize, Serialize};

use crate::failure::Failure;
use crate::flags::{Device, EngineFlags};
use crate::gpu::{self, Gpus, Seating, Started};
use crate::launch::Launch;
use crate::process;
use crate::target::{Target, cores, usable_kernels};
use crate::weights::Checkpoint;

/// Another host may be downloading the model. A rank that fails ends the job, so only a hung one takes this long.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
const JOIN_TIMEOUT: Duration = Duration::from_secs(120);
/// A library touches a few more of its buffers once the traffic is steady.
const LIBRARY_GROWTH_BYTES: u64 = 2 * MIB;

pub struct Cluster {
    /// A cluster is dropped only on the way to ending the job. Parting from the others first would delay the message.
    mpi: ManuallyDrop<Mpi>,
    library_bytes: u64,
}

/// What must be the same on every rank, by the name that an error calls it.
type Identity = BTreeMap<String, String>;

/// What may differ.
#[derive(Serialize, Deserialize)]
struct Resources {
    limit: Option<u64>,
    available: u64,
    threads: usize,
    library_bytes: u64,
}

impl Cluster {
    pub fn join(flags: &EngineFlags) -> Result<Self, Failure> {
        let before = process::resident_bytes(&[]).unwrap_or(0);
        let mut mpi = Mpi::join(JOIN_TIMEOUT.max(flags.step_timeout()))?;
        mpi.set_timeout(STARTUP_TIMEOUT);
        // The rise includes our own staging buffers, which have their own line.
        let before = before + plimsoll_collective::staging_bytes(mpi.ranks()) as u64;
        let library_bytes = process::resident_bytes(&[]).unwrap_or(0).saturating_sub(before).next_multiple_of(MIB)
            + LIBRARY_GROWTH_BYTES;
        let mut cluster = Self { mpi: ManuallyDrop::new(mpi), library_bytes };
        // Alone and first, since another version might not read the rest.
        cluster.require_same(Identity::from([("Plimsoll's version".into(), env!("CARGO_PKG_VERSION").into())]))?;
        Ok(cluster)
    }

    pub fn leads(&self) -> bool {
        self.mpi.rank() == 0
    }

    /// Makes the target the same on every rank: the smallest budget, and room for the most threads.
    pub fn agree(&mut self, target: &mut Target, flags: &EngineFlags) -> Result<(), Failure> {
        self.require_same(identity(target, flags))?;
        let (ranks, (_, on_this_host)) = (self.mpi.ranks(), self.mpi.local_rank());
        if let Some(size) = flags.tensor_parallel_size.filter(|&size| size != ranks) {
            return Err(self.once(Failure::BadInput(format!(
                "--tensor-parallel-size is {size}, but MPI started {ranks} processes; use `mpiexec -n {size}`, or leave \
                 the flag out"
            ))));
        }
        target.ranks = ranks;
        target.threads = flags.threads.map_or(cores() / on_this_host, |threads| threads / ranks).max(1);
        let (limit, untouched) =
            (flags.memory_limit.map(|size| size.0), target.host.untouched_bytes(target.model.graph.vocab));
        let Budget { limit, available } = target.machine.budget(limit, on_this_host, untouched);
        let (threads, library_bytes) = (target.threads, self.library_bytes);
        let all: Vec<Resources> = self.exchange(&Resources { limit, available, threads, library_bytes })?;
        let least_limit = all.iter().map(|rank| rank.limit.unwrap_or(rank.available)).min();
        target.budget = Budget {
            limit: least_limit.filter(|_| all.iter().any(|rank| rank.limit.is_some())),
            available: all.iter().map(|rank| rank.available).fold(available, u64::min),
        };
        target.host.sizing.threads = all.iter().map(|rank| rank.threads).fold(threads, usize::max);
        let library_bytes = all.iter().map(|rank| rank.library_bytes).fold(library_bytes, u64::max);
        target.host.mpi = Some(Line::new(LineName::Mpi, library_bytes, Known::Measured));
        target.gpus = self.start_gpus(target, flags)?;
        if target.gpus.is_none() {
            target.path = self.agree_on_kernels()?;
        }
        Ok(())
    }

    /// Kernel sets round differently, so ranks that ran different ones could route a token to different experts.
    fn agree_on_kernels(&mut self) -> Result<Path, Failure> {
        let mine = usable_kernels()?;
        let all: Vec<Vec<String>> = self.exchange(&mine.iter().map(|path| path.name().into()).collect())?;
        let common = all[0].iter().find(|name| all.iter().all(|names| names.contains(name)));
        let Some(&path) = common.and_then(|name| mine.iter().find(|path| path.name() == name)) else {
            let offers = all.iter().enumerate().map(|(rank, names)| format!("rank {rank} has {}", names.join(" or ")));
            return Err(self.once(Failure::BadInput(format!(
                "the ranks disagree on their CPU kernels: {}; give them all the same PLIMSOLL_CPU_KERNELS, or unset it",
                Vec::from_iter(offers).join(", ")
            ))));
        };
        if path != mine[0] {
            tracing::info!("another rank cannot use the {} kernels, so all use {}", mine[0].name(), path.name());
        }
        Ok(path)
    }

    /// Every rank gets a card, or none does.
    fn start_gpus(&mut self, target: &Target, flags: &EngineFlags) -> Result<Option<Gpus>, Failure> {
        let (place, on_this_host) = self.mpi.local_rank();
        let seating = Seating { ranks: self.mpi.ranks(), alone: Some((self.mpi.rank(), place)) };
        let started = gpu::platform(flags.device).and_then(|it| Started::new(&*it, seating, &target.whole()));
        let id = started.as_ref().map(|started| started.group.map(|id| id.0.to_vec()));
        let (Some(ids), Ok(started)) = (self.unanimous(flags.device, id)?, started) else { return Ok(None) };
        let id = ids.into_iter().flatten().find_map(|bytes| bytes.try_into().ok()).map(GroupId);
        let readings = started.join(id, flags.step_timeout()).map_err(|failure| match on_this_host {
            1 => failure,
            _ => Failure::Failed(format!("{}; check that each rank of this host has its own GPU", failure.message())),
        });
        // The others may be waiting inside NCCL, and only `auto` has a reason to outwait them.
        let readings = if flags.device == Device::Auto { readings } else { Ok(readings?) };
        let Some(readings) = self.unanimous(flags.device, readings.as_ref().cloned())? else { return Ok(None) };
        let limit = self.exchange(&flags.memory_limit.map(|size| size.0))?.into_iter().flatten().min();
        Ok(Some(Gpus::new(started, readings.concat(), flags.gpu, limit)))
    }

    /// Every rank's result of a step towards the GPUs, or `None` if one has failed and all take the CPU.
    fn unanimous<T>(&mut self, device: Device, mine: Result<T, &Failure>) -> Result<Option<Vec<T>>, Failure>
    where
        T: Serialize + for<'a> Deserialize<'a>,
    {
        let all = self.exchange(&mine.map_err(|failure| failure.message().to_owned()))?.into_iter().enumerate();
        let all = all.map(|(rank, it)| it.map_err(|why| Failure::Failed(format!("rank {rank}: {why}"))));
        gpu::settle(device, all.collect()).map_err(|failure| self.once(failure))
    }

    /// Loads this process's rank, and returns once every other has loaded too.
    pub fn load(mut self, launch: &Launch) -> Result<Rank, Failure> {
        let checkpoint = launch.checkpoint()?;
        self.require_same(Identity::from([("the model's weights".into(), fingerprint(&checkpoint)?)]))?;
        let backend: Box<dyn Backend> = match &launch.target.gpus {
            Some(gpus) => {
                let loaded = gpus.load(&launch.fitted, &checkpoint)?;
                // NCCL would not wait for a slow disk.
                self.exchange(&())?;
                Box::new(loaded.warm_up()?.remove(0))
            }
            None => Box::new(launch.load(&checkpoint, self.mpi.rank(), Vec::new())?),
        };
        self.exchange(&())?;
        self.mpi.set_timeout(launch.flags.step_timeout());
        Ok(Rank { backend, collective: Box::new(ManuallyDrop::into_inner(self.mpi)) })
    }

    /// For a failure that every rank meets: the others wait here until rank 0 has printed it and ended the job.
    pub fn once(&mut self, failure: Failure) -> Failure {
        if !self.leads() {
            self.mpi.set_timeout(JOIN_TIMEOUT);
            let _ = self.exchange(&());
        }
        failure
    }

    fn require_same(&mut self, mine: Identity) -> Result<(), Failure> {
        difference(&self.exchange(&mine)?).map_or(Ok(()), |message| Err(self.once(Failure::BadInput(message))))
    }

    fn exchange<T: Serialize + for<'a> Deserialize<'a>>(&mut self, mine: &T) -> Result<Vec<T>, Failure> {
        let texts = exchange_text(&mut *self.mpi, &serde_json::to_string(mine).map_err(Failure::failed)?)?;
        let unreadable =
            |_| Failure::bad_input("the ranks run different builds of Plimsoll; give them all the same one");
        texts.iter().map(|text| serde_json::from_str(text).map_err(unreadable)).collect()
    }
}

fn identity(target: &Target, flags: &EngineFlags) -> Identity {
    let number = |value: Option<usize>| value.map_or("not set".into(), |value| value.to_string());
    let settings = target.settings;
    let flags = [
        ("--tensor-parallel-size", number(flags.tensor_parallel_size)),
        ("--max-model-len", number(settings.max_model_len)),
        ("--max-num-seqs", number(settings.max_num_seqs)),
        ("--max-num-batched-tokens", number(settings.max_num_batched_tokens)),
        ("--kv-cache-memory-bytes", number(settings.kv_cache_bytes.map(|bytes| bytes as usize))),
        ("the limits on requests", format!("{:?}", target.host.caps)),
        ("--quantization", format!("{:?}", settings.precision.weights)),
        ("--kv-cache-dtype", format!("{:?}", settings.precision.cache)),
        ("--device", format!("{:?}", flags.device)),
        ("--gpu-memory-utilization", flags.gpu.utilization().to_string()),
        ("--enforce-eager", flags.gpu.enforce_eager.to_string()),
        ("--no-in-place", settings.no_in_place.to_string()),
        ("--enable-prefix-caching", target.host.prefix_caching.to_string()),
    ];
    let keys = target.config.as_object().into_iter().flatten();
    let config = keys.map(|(key, value)| (format!("the model's config.json, in {key:?}"), value.to_string()));
    flags.into_iter().map(|(name, value)| (name.into(), value)).chain(config).collect()
}

/// A hash of the start of every tensor, which tells fine-tunes of one model apart.
fn fingerprint(checkpoint: &Checkpoint) -> Result<String, Failure> {
    let (mut hasher, mut values) = (DefaultHasher::new(), [0f32; 64]);
    for (name, shape) in checkpoint.whole.weights.iter().flat_map(|weight| weight.tensors()) {
        let values = &mut values[..shape.last().map_or(1, |&columns| columns.min(64))];
        checkpoint.read(&name, 0..1, 0..values.len(), Values::F32(values))?;
        for value in values {
            value.to_bits().hash(&mut hasher);
        }
    }
    Ok(format!("a fingerprint of {:016x}", hasher.finish()))
}

/// The first thing in which a rank differs from rank 0.
fn difference(ranks: &[Identity]) -> Option<String> {
    let first = ranks.first()?;
    ranks.iter().enumerate().find_map(|(rank, other)| {
        let name = first.keys().chain(other.keys()).find(|&name| first.get(name) != other.get(name))?;
        let [ours, theirs] = [first, other].map(|identity| identity.get(name).map_or("nothing", String::as_str));
        Some(format!(
            "the ranks disagree on {name}: rank 0 has {ours}, and rank {rank} has {theirs}; start them all with the \
             same build, model and flags"
        ))
    })
}
