//! The two kinds of work that an engine does.

use plimsoll_scheduler::{Config, PoolingLimits};

/// What the model serves, with the limits of its steps.
#[derive(Clone, Debug)]
pub enum Service {
    Generation(Config),
    Pooling(PoolingLimits),
}
