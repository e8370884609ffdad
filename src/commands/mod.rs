//! A function for each subcommand.

mod bench;
mod chat;
mod completions;
mod doctor;
mod models;
mod plan;
mod selftest;
mod serve;

pub use bench::{Bench, bench};
pub use chat::chat;
pub use completions::completions;
pub use doctor::{Doctor, doctor};
pub use models::{Models, models};
pub use plan::{Plan, plan};
pub use selftest::selftest;
pub use serve::serve;
