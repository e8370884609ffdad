//! An NVIDIA GPU behind one small trait. The feature `cuda-sim` adds a simulated one, which runs the same kernels on
//! the host.

mod device;
mod error;
mod guard;
mod launch;
mod queue;
mod real;
mod rules;
pub mod selftest;
#[cfg(feature = "cuda-sim")]
mod sim;
mod source;
mod span;

pub use device::{CudaGraph, Device, Group, GroupId, Matmul, Memory, Number, Pinned, Platform, Properties};
pub use error::{Error, Result};
pub use launch::{Arg, Kernel, Launch};
pub use real::{LEAST_CAPABILITY, Usage, cuda, inspect};
#[cfg(feature = "cuda-sim")]
pub use sim::simulated;
pub use source::KernelSource;
pub use span::DeviceSpan;
