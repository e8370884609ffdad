//! When `--device auto` takes the CPU. It never does for a card that ought to work and fails, because a server that is
//! quietly a hundred times slower is worse than one that does not start.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cluster::Cluster;
use crate::failure::Failure;
use crate::options::DeviceKind;

const CURE: &str = "--device cpu";

/// `None` is the CPU.
pub fn settle<T>(device: DeviceKind, attempt: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match (attempt, device) {
        (Ok(found), _) => return Ok(Some(found)),
        (Err(_), DeviceKind::Cpu) => {}
        (Err(Failure::NoGpu(why)), DeviceKind::Auto) => tracing::info!("taking the CPU, since no GPU will do: {why}"),
        // The second is a model or a count of ranks that the cards cannot take.
        (Err(Failure::NoLibrary(why) | Failure::BadInput(why)), DeviceKind::Auto) => {
            tracing::warn!("taking the CPU, though this host seems to have a GPU: {why}");
        }
        (Err(Failure::Failed(why)), DeviceKind::Auto) if !why.contains(CURE) => {
            return Err(Failure::Failed(format!("{why}; to go without the GPU, use {CURE}")));
        }
        (Err(failure), _) => return Err(failure),
    }
    Ok(None)
}

/// The same for all the processes of a job at once, with each one's value.
pub(super) fn settle_together<T: Serialize + DeserializeOwned>(
    device: DeviceKind,
    cluster: &mut Cluster,
    mine: Result<T, Failure>,
) -> Result<Option<Vec<T>>, Failure> {
    let all = if device == DeviceKind::Auto { together(cluster.exchange(mine)?) } else { cluster.gather(mine) };
    settle(device, all).map_err(|failure| cluster.once(failure))
}

/// Where one process lacks a card or a library, the others may fail only because they waited for it.
fn together<T>(attempts: Vec<Result<T, Failure>>) -> Result<Vec<T>, Failure> {
    let failures = attempts.iter().enumerate().filter_map(|(rank, attempt)| Some((rank, attempt.as_ref().err()?)));
    match failures.min_by_key(|(_, failure)| matches!(failure, Failure::Failed(_))) {
        Some((rank, failure)) if attempts.len() > 1 => Err(failure.clone().of_rank(rank)),
        _ => attempts.into_iter().collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_the_cpu_together_unless_a_card_has_failed_and_none_is_lacking() {
        let (stalled, lacking) = (Err(Failure::failed("stalled")), Err(Failure::NoLibrary("no NCCL".into())));
        let auto = |attempts| settle(DeviceKind::Auto, together(attempts));
        assert_eq!(auto(vec![Ok(1), Ok(2)]).unwrap(), Some(vec![1, 2]));
        assert_eq!(auto(vec![stalled.clone(), lacking]).unwrap(), None);
        let failure = auto(vec![Ok(1), stalled]).unwrap_err();
        assert_eq!(failure.message(), "rank 1: stalled; to go without the GPU, use --device cpu");
    }
}
