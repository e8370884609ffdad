//! Serving on NVIDIA cards: finding them, starting and measuring them, and loading a plan into what is left.

pub mod checks;
mod load;
mod measured;
pub mod model;
mod start;
#[cfg(all(test, feature = "cuda-sim"))]
mod tests;

use std::sync::Arc;
use std::thread;

use plimsoll_cards::Card;
use plimsoll_cuda_driver::Platform;

pub use self::load::Watch;
pub use self::measured::Gpus;
use self::measured::Reading;
pub use self::start::{Seating, Started};
use crate::failure::Failure;
use crate::flags::Device;

#[cfg(feature = "cuda-sim")]
const SIMULATED: (usize, u64) = (3, 2 * plimsoll_planner::GIB);

/// The cards that a flag means, or why there are none. The CPU has none.
pub fn platform(device: Device) -> Result<Arc<dyn Platform>, Failure> {
    match device {
        Device::Cpu => Err(Failure::failed("--device cpu was given")),
        Device::Auto | Device::Cuda => Ok(plimsoll_cuda_driver::cuda()?),
        #[cfg(feature = "cuda-sim")]
        Device::CudaSim => Ok(plimsoll_cuda_driver::simulated(SIMULATED.0, SIMULATED.1, 0)),
    }
}

/// `None` is the CPU, which `auto` takes where the GPUs could not be had.
pub fn settle<T>(device: Device, attempt: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match (attempt, device) {
        (Ok(found), _) => Ok(Some(found)),
        (Err(_), Device::Cpu) => Ok(None),
        (Err(failure), Device::Auto) => {
            tracing::info!("taking the CPU, since no GPU will do: {}", failure.message());
            Ok(None)
        }
        (Err(failure), _) => Err(failure),
    }
}

/// A card that is at hand, under its own name. The catalogue adds what the driver does not say.
pub fn card(name: &str, capability: (u8, u8), total_bytes: u64) -> Card {
    Card { model: name.into(), nominal_gb: 0, capability, ..Card::with_total(Some(name), total_bytes) }
}

pub fn cards(card: &Card, ranks: usize) -> String {
    if ranks == 1 { card.to_string() } else { format!("{ranks} x {card}") }
}

/// Gives each item a thread. Of several failures it keeps one that is not the mere echo of another.
fn side_by_side<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<U, Failure> + Sync,
) -> Result<Vec<U>, Failure> {
    let mut results: Vec<_> = thread::scope(|scope| {
        let start = |item| thread::Builder::new().spawn_scoped(scope, || work(item));
        let threads: Vec<_> = items.into_iter().map(start).collect();
        let finish = |thread: std::io::Result<thread::ScopedJoinHandle<Result<U, Failure>>>| {
            let thread = thread.map_err(|error| Failure::Failed(format!("cannot start a rank's thread: {error}")))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(finish).collect()
    });
    let echo = plimsoll_cuda_driver::Error::Abandoned.to_string();
    results.sort_by_key(|result| result.as_ref().is_err_and(|failure| failure.message() == echo));
    results.into_iter().collect()
}
