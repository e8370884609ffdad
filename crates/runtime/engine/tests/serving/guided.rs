//! Requests with a grammar, among others.

use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use plimsoll_engine::{Handle, Options, start};
use plimsoll_request::{Engine, Event, Grammar, Guide, Mask, Request};

use crate::client::{PATIENCE, call, ranks, rest};
use crate::fake::{VOCAB, mix, request};
use crate::outputs::config;

#[test]
fn every_choice_obeys_its_guide_whatever_its_company() {
    let mut preemptions = 0;
    for seed in 0..24 {
        let rng = &mut Rng::with_seed(seed);
        let config = config(rng);
        let engine = start(config.clone(), ranks(&config, 1 + seed as usize % 2, |_, _| {}), Options::default());
        let any = |first| {
            let request = Request { choices: rng.u32(1..4), ..request(first..first + rng.u32(1..70), 40) };
            if first % 3 == 0 { request } else { Chain::new(|_| Ok(())).holding(request) }
        };
        let requests: Vec<_> = (0..9).map(any).collect();
        let calls: Vec<_> = requests.iter().map(|request| call(&engine, request)).collect();
        let crowded: Vec<_> = calls.iter().map(|call| rest(&call.events)).collect();
        preemptions += engine.stats().preemptions;
        for (request, crowded) in requests.iter().zip(crowded) {
            let alone = rest(&call(&engine, request).events);
            for choice in 0..request.choices {
                let output = tokens(&crowded, choice);
                assert_eq!((output.len(), &output), (40, &tokens(&alone, choice)), "seed {seed}");
                let Some(mut guide) = request.grammar.as_ref().map(|grammar| grammar.guide(40)) else { continue };
                for token in output {
                    assert!(guide.mask().unwrap().unwrap().allows(token), "seed {seed}");
                    guide.accept(token).unwrap();
                }
            }
        }
        engine.shutdown();
    }
    assert!(preemptions > 20, "{preemptions} preemptions");
}

#[test]
fn a_fault_in_a_guide_ends_its_request_alone() {
    let engine = engine();
    let faults = [
        (Chain::new(|read| if read == 3 { Err("too deep".into()) } else { Ok(()) }), "too deep"),
        (Chain::new(|read| if read == 3 { panic!("torn") } else { Ok(()) }), "torn"),
        (Chain::new(|_| panic!("at once")), "at once"),
    ];
    for (chain, cause) in faults {
        let faulty = call(&engine, &chain.holding(Request { choices: 3, ..request(0..5, 20) }));
        let sound = call(&engine, &Chain::new(|_| Ok(())).holding(request(0..5, 20)));
        let events = rest(&faulty.events);
        assert!(matches!(events.last(), Some(Event::Failed { reason }) if reason.contains(cause)), "{events:?}");
        assert_eq!(tokens(&rest(&sound.events), 0).len(), 20);
    }
    assert_eq!((engine.health().is_ok(), engine.stats().kv_blocks_used), (true, 0));
}

#[test]
fn a_stuck_guide_stalls_nobody_and_is_paid_for_until_it_returns() {
    let (engine, (release, gate)) = (engine(), channel::<()>());
    let gate: Mutex<Receiver<()>> = Mutex::new(gate);
    let chain = Chain::new(move |read| if read == 1 { gate.lock().unwrap().recv().or(Ok(())) } else { Ok(()) });
    let stuck = call(&engine, &chain.holding(request(0..5, 20)));
    while !matches!(stuck.events.recv_timeout(PATIENCE).unwrap(), Event::Token { .. }) {}
    assert_eq!(tokens(&rest(&call(&engine, &request(0..5, 20)).events), 0).len(), 20);

    drop(stuck.ticket);
    rest(&call(&engine, &request(0..5, 1)).events);
    assert_eq!(stuck.events.try_recv(), Err(TryRecvError::Empty));
    drop(release);
    assert_eq!(rest(&stuck.events), []);
}

/// Allows a few tokens, which depend on all that it has read. `hook` hears the count of those before each mask.
#[derive(Clone)]
struct Chain {
    hash: u64,
    read: usize,
    hook: Arc<dyn Fn(usize) -> Result<(), String> + Send + Sync>,
}

impl Chain {
    fn new(hook: impl Fn(usize) -> Result<(), String> + Send + Sync + 'static) -> Self {
        Self { hash: 0, read: 0, hook: Arc::new(hook) }
    }

    fn holding(self, request: Request) -> Request {
        Request { grammar: Some(Arc::new(self)), ..request }
    }
}

impl std::fmt::Debug for Chain {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Chain")
    }
}

impl Grammar for Chain {
    fn guide(&self, _: usize) -> Box<dyn Guide> {
        Box::new(self.clone())
    }

    fn heap_bytes(&self, choices: usize, _: usize) -> usize {
        choices * size_of::<Self>()
    }
}

impl Guide for Chain {
    fn mask(&mut self) -> Result<Option<Mask>, String> {
        (self.hook)(self.read)?;
        Ok(Some(Mask((0..VOCAB as u64 / 32).map(|word| 1 << (mix(self.hash, word) % 32)).collect())))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        (self.hash, self.read) = (mix(self.hash, token.into()), self.read + 1);
        Ok(())
    }
}

fn engine() -> Arc<Handle> {
    let mut config = config(&mut Rng::with_seed(1));
    (config.max_num_seqs, config.pages) = (4, 4 * config.pages_per_sequence());
    start(config.clone(), ranks(&config, 1, |_, _| {}), Options::default())
}

fn tokens(events: &[Event], of: u32) -> Vec<u32> {
    let token = |event: &Event| match *event {
        Event::Token { choice, token, .. } if choice == of => Some(token),
        _ => None,
    };
    events.iter().filter_map(token).collect()
}
