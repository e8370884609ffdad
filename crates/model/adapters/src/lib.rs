//! Checks PEFT's LoRA adapters against a model, and reads them. It knows no device.
//!
//! [`AdapterBase::check`] runs once, when an adapter gets its name, and gives a digest. [`AdapterTensors::reopen`] runs on
//! each rank whenever the adapter gets a slot, and holds the files to that digest.

mod base;
mod config;
mod names;
mod pattern;
mod tensors;

pub use base::{AdapterBase, base_tables};
pub use names::ends_with;
pub use tensors::{AdapterTensors, reading_bytes};
