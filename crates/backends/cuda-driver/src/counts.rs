//! What the host asks of a device, counted. It is how a step's overhead is judged with no card.

use std::collections::HashMap;

/// Since the last reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallCounts {
    /// Kernels, products, fills, copies within the card and collectives, each queued by a call of its own.
    pub launches: usize,
    pub replays: usize,
    /// The same kinds of work, in the graphs that were replayed.
    pub graph_nodes: usize,
    /// Between the host and the card.
    pub copies: usize,
    /// Round trips: waits for work that no earlier wait had covered.
    pub waits: usize,
    /// Those with nothing queued behind, after which the card is idle.
    pub drains: usize,
}

/// A place in the queue is the count of calls up to it.
#[derive(Default)]
pub(crate) struct CallCounter {
    pub counts: CallCounts,
    queued: u64,
    awaited: u64,
    /// Of each graph, and of the one that is being captured.
    nodes: HashMap<usize, usize>,
    captured: usize,
}

impl CallCounter {
    pub fn launch(&mut self, is_captured: bool) {
        if is_captured {
            self.captured += 1;
        } else {
            self.counts.launches += 1;
            self.queued += 1;
        }
    }

    pub fn end_capture(&mut self, graph: Option<usize>) {
        let nodes = std::mem::take(&mut self.captured);
        self.nodes.extend(graph.map(|graph| (graph, nodes)));
    }

    pub fn knows(&self, graph: usize) -> bool {
        self.nodes.contains_key(&graph)
    }

    pub fn forget(&mut self, graph: usize) {
        self.nodes.remove(&graph);
    }

    pub fn replay(&mut self, graph: usize) {
        self.counts.replays += 1;
        self.counts.graph_nodes += self.nodes[&graph];
        self.queued += 1;
    }

    /// Gives its place.
    pub fn copy(&mut self) -> u64 {
        self.counts.copies += 1;
        self.queued += 1;
        self.queued
    }

    pub fn wait(&mut self, place: u64) {
        if place > self.awaited {
            self.awaited = place;
            self.counts.waits += 1;
            self.counts.drains += usize::from(place == self.queued);
        }
    }

    pub fn finish(&mut self) {
        self.wait(self.queued);
    }
}
