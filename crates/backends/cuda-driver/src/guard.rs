//! Makes a [`Device`] of a queue. The same checks stand before the real one and the simulated one, so a call that
//! passes in a test passes on a card.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::launch::Parameters;
use crate::queue::{Collective, Exchange, Flag, Gauge, PerGroup, Queue, Work, lock};
use crate::rules::{Rules, require};
use crate::{
    Arg, CudaGraph, Device, DeviceSpan, Error, Group, Kernel, KernelSource, Launch, Matmul, Memory, Number, Pinned,
    Properties, Result,
};

static ABANDONED: PerGroup<Flag> = PerGroup::new();

pub(crate) struct Guard<Q> {
    properties: Properties,
    state: Arc<Mutex<State<Q>>>,
    /// These two are outside the lock, which a waiting rank holds.
    gauge: Gauge,
    abandoned: OnceLock<Arc<Flag>>,
}

struct State<Q> {
    queue: Q,
    rules: Rules,
    kernels: HashMap<(&'static str, String), Kernel>,
    graphs: usize,
    sealed: bool,
    capturing: Option<ThreadId>,
}

struct Buffer<Q: Queue> {
    /// Dropped before the queue.
    buffer: Q::Buffer,
    bytes: usize,
    state: Arc<Mutex<State<Q>>>,
}

impl<Q: Queue> Guard<Q> {
    pub fn around(queue: Q, properties: Properties) -> Arc<dyn Device> {
        let rules = Rules { arenas: Vec::new(), group: None, shared_bytes: properties.shared_bytes };
        let gauge = queue.gauge();
        let state = State { queue, rules, kernels: HashMap::new(), graphs: 0, sealed: false, capturing: None };
        Arc::new(Self { properties, state: Arc::new(Mutex::new(state)), gauge, abandoned: OnceLock::new() })
    }

    fn growing(&self, what: &str) -> Result<MutexGuard<'_, State<Q>>> {
        let state = outside_capture(&self.state, what)?;
        require!(!state.sealed, "{what} after the device was sealed");
        Ok(state)
    }

    fn run(&self, work: Work) -> Result<()> {
        let mut state = lock(&self.state);
        require!(state.capturing.is_none_or(|id| id == thread::current().id()), "work during another thread's capture");
        if let Work::Launch(launch, _) = work {
            require!(launch.kernel.0 < state.kernels.len(), "a kernel is of another device");
        }
        if !state.rules.check(&work)? {
            return Ok(());
        }
        state.queue.enter()?;
        state.queue.run(work)
    }

    fn exchange(&self, kind: Collective, from: DeviceSpan, to: DeviceSpan) -> Result<()> {
        self.run(Work::Exchange(Exchange { kind, from, to }))
    }
}

fn outside_capture<'a, Q: Queue>(state: &'a Mutex<State<Q>>, what: &str) -> Result<MutexGuard<'a, State<Q>>> {
    let mut state = lock(state);
    require!(state.capturing.is_none(), "{what} during a capture");
    state.queue.enter()?;
    Ok(state)
}

impl<Q: Queue> Device for Guard<Q> {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn memory(&self) -> Result<Memory> {
        (self.gauge)()
    }

    fn arena(&self, bytes: usize) -> Result<DeviceSpan> {
        let mut state = self.growing("an arena")?;
        let arena = state.queue.arena(bytes.max(1))?.first(bytes);
        state.rules.arenas.push(arena);
        Ok(arena)
    }

    fn pinned(&self, bytes: usize) -> Result<Box<dyn Pinned>> {
        let buffer = self.growing("a pinned buffer")?.queue.buffer(bytes.max(1))?;
        Ok(Box::new(Buffer { buffer, bytes, state: self.state.clone() }))
    }

    fn kernel(&self, source: &KernelSource, name: &str) -> Result<Kernel> {
        let key = (source.file, name.replace(' ', ""));
        if let Some(&kernel) = lock(&self.state).kernels.get(&key) {
            return Ok(kernel);
        }
        require!(source.exports().any(|export| export == key.1), "{} does not export {name}", source.file);
        let mut state = self.growing(&format!("loading {name}"))?;
        let kernel = state.queue.load(source, &key.1)?;
        Ok(*state.kernels.entry(key).or_insert(kernel))
    }

    fn join(&self, group: Group) -> Result<()> {
        let mut state = self.growing("joining a group")?;
        require!(state.rules.group.is_none(), "a device joins a second group");
        require!(group.rank < group.ranks, "rank {} of {}", group.rank, group.ranks);
        state.rules.group = Some(group);
        let abandoned = self.abandoned.get_or_init(|| ABANDONED.of(group.id));
        state.queue.join(group, abandoned.clone()).inspect_err(|_| abandoned.raise())
    }

    fn seal(&self) {
        lock(&self.state).sealed = true;
    }

    fn fill(&self, span: DeviceSpan, byte: u8) -> Result<()> {
        self.run(Work::Fill(span, byte))
    }

    fn copy(&self, from: DeviceSpan, to: DeviceSpan) -> Result<()> {
        self.run(Work::Copy { from, to })
    }

    fn launch(&self, launch: Launch, args: &[Arg]) -> Result<()> {
        self.run(Work::Launch(launch, Parameters::new(args))).map_err(|error| {
            let Error::Misuse(cause) = error else { return error };
            let state = lock(&self.state);
            let name = state.kernels.iter().find(|(_, kernel)| **kernel == launch.kernel);
            Error::Misuse(name.map_or(String::new(), |((file, name), _)| format!("{name} of {file}: ")) + &cause)
        })
    }

    fn matmul(&self, matmul: &Matmul) -> Result<()> {
        self.run(Work::Matmul(*matmul))
    }

    fn all_reduce(&self, values: DeviceSpan, number: Number) -> Result<()> {
        self.exchange(Collective::AllReduce(number), values, values)
    }

    fn reduce_scatter(&self, whole: DeviceSpan, mine: DeviceSpan, number: Number) -> Result<()> {
        self.exchange(Collective::ReduceScatter(number), whole, mine)
    }

    fn all_gather(&self, mine: DeviceSpan, whole: DeviceSpan) -> Result<()> {
        self.exchange(Collective::AllGather, mine, whole)
    }

    fn abandon(&self) {
        if let Some(abandoned) = self.abandoned.get() {
            abandoned.raise();
        }
    }

    fn begin_capture(&self) -> Result<()> {
        let mut state = outside_capture(&self.state, "a capture")?;
        state.queue.begin_capture()?;
        state.capturing = Some(thread::current().id());
        Ok(())
    }

    fn end_capture(&self) -> Result<CudaGraph> {
        let mut state = lock(&self.state);
        require!(state.capturing == Some(thread::current().id()), "a thread ends a capture that it did not begin");
        state.capturing = None;
        state.queue.enter()?;
        state.queue.end_capture().inspect(|_| state.graphs += 1)
    }

    fn replay(&self, graph: CudaGraph) -> Result<()> {
        let mut state = outside_capture(&self.state, "a replay")?;
        require!(graph.0 < state.graphs, "a graph is of another device");
        state.queue.replay(graph)
    }

    fn finish(&self) -> Result<()> {
        outside_capture(&self.state, "waiting")?.queue.finish()
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        outside_capture(&self.state, "timing")?.queue.start_clock()?;
        work()?;
        outside_capture(&self.state, "timing")?.queue.stop_clock()
    }
}

impl<Q: Queue> Buffer<Q> {
    fn transfer(
        &mut self,
        offset: usize,
        span: DeviceSpan,
        start: impl FnOnce(&mut Q, &mut Q::Buffer) -> Result<()>,
    ) -> Result<()> {
        let mut state = outside_capture(&self.state, "a copy with the host")?;
        state.rules.own(span)?;
        let fits = offset.checked_add(span.bytes).is_some_and(|end| end <= self.bytes);
        require!(fits, "{} bytes at {offset} are past a pinned buffer of {}", span.bytes, self.bytes);
        if span.bytes == 0 { Ok(()) } else { start(&mut state.queue, &mut self.buffer) }
    }
}

impl<Q: Queue> Pinned for Buffer<Q> {
    fn bytes(&mut self) -> Result<&mut [u8]> {
        let bytes = outside_capture(&self.state, "waiting for a pinned buffer")?.queue.settle(&mut self.buffer)?;
        Ok(&mut bytes[..self.bytes])
    }

    fn upload(&mut self, offset: usize, to: DeviceSpan) -> Result<()> {
        self.transfer(offset, to, |queue, buffer| queue.upload(buffer, offset, to))
    }

    fn download(&mut self, from: DeviceSpan, offset: usize) -> Result<()> {
        self.transfer(offset, from, |queue, buffer| queue.download(from, buffer, offset))
    }
}

/// A copy may still be under way.
impl<Q: Queue> Drop for Buffer<Q> {
    fn drop(&mut self) {
        let _ = self.bytes();
    }
}
