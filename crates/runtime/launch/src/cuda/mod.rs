//! Serving on NVIDIA cards: finding them, starting and measuring them, and loading a plan into what is left.

pub mod checks;
mod driver;
mod load;
pub mod model;
mod start;
#[cfg(all(test, feature = "cuda-sim"))]
mod tests;

use std::sync::Arc;

use plimsoll_cards::Card;
use plimsoll_cuda_driver::Platform;

pub(crate) use self::driver::CudaDriver;
use crate::failure::Failure;
use crate::options::DeviceKind;

#[cfg(feature = "cuda-sim")]
const SIMULATED: (usize, u64) = (3, 2 * plimsoll_planner::GIB);

/// The cards that a flag means, or why there are none. The CPU has none.
pub fn platform(device: DeviceKind) -> Result<Arc<dyn Platform>, Failure> {
    match device {
        DeviceKind::Cpu => Err(Failure::failed("--device cpu was given")),
        DeviceKind::Auto | DeviceKind::Cuda => Ok(plimsoll_cuda_driver::cuda()?),
        #[cfg(feature = "cuda-sim")]
        DeviceKind::CudaSim => Ok(plimsoll_cuda_driver::simulated(SIMULATED.0, SIMULATED.1, 0)),
    }
}

/// `None` is the CPU, which `auto` takes where the GPUs could not be had.
pub fn settle<T>(device: DeviceKind, attempt: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match (attempt, device) {
        (Ok(found), _) => Ok(Some(found)),
        (Err(_), DeviceKind::Cpu) => Ok(None),
        (Err(failure), DeviceKind::Auto) => {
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
