//! A load generator for any OpenAI-compatible server. It knows nothing of Plimsoll's own.

mod acceptance;
mod client;
mod error;
mod load;
mod page;
mod plot;
mod reply;
mod report;
mod run;
mod summary;
mod sweep;

pub use acceptance::Acceptance;
pub use client::Client;
pub use error::Error;
pub use load::{Endpoint, Load, LoadSampling};
pub use page::SweepPage;
pub use summary::{Failed, Spread, Summary};
pub use sweep::Sweep;
