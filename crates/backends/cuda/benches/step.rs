//! What the host asks of a card for one step of decoding, counted on the simulated device.

#[path = "../tests/decoding/mod.rs"]
mod decoding;

use plimsoll_cuda_driver::CallCounts;
use plimsoll_request::Sampling;

fn main() {
    println!("| Model | Ranks | Sampling | Launches | Replays | Nodes in them | Copies | Waits | Drains |");
    println!("|---|--:|---|--:|--:|--:|--:|--:|--:|");
    for (model, case) in [("dense", decoding::DENSE), ("experts", decoding::EXPERTS)] {
        for ranks in [1, 2] {
            for (name, temperature, top_p) in [("greedy", 0.0, 1.0), ("top-p", 1.0, 0.9)] {
                let CallCounts { launches, replays, graph_nodes, copies, waits, drains } =
                    decoding::counts(case, ranks, &Sampling { temperature, top_p, ..Sampling::default() });
                let counts = [launches, replays, graph_nodes, copies, waits, drains].map(|count| count.to_string());
                println!("| {model} | {ranks} | {name} | {} |", counts.join(" | "));
            }
        }
    }
}
