//! Whether `serve` would start a model on this machine, from its config alone.

use plimsoll_families::Model;
use plimsoll_hub::Source;
use plimsoll_launch::{DryDriver, Failure, LaunchOptions, Target};
use plimsoll_planner::{Bytes, Ledger};
use tracing::subscriber::{NoSubscriber, with_default};

use crate::flags::EngineFlags;
use crate::report::reason;

pub struct DryRun {
    pub target: Target,
    pub ledger: Ledger,
    /// Why it does not fit, as a clause.
    pub refusal: Option<String>,
}

/// It fails for a model that cannot be served in any amount of memory.
pub fn dry_run(
    name: &str,
    source: Source,
    flags: &EngineFlags,
    options: LaunchOptions,
    driver: &dyn DryDriver,
) -> Result<DryRun, Failure> {
    let config = flags.files.config(&source)?;
    let model = Model::from_config(&config)?;
    let (speculation, images) = (flags.speculation.open(name, &flags.files), flags.images.settings());
    let mut target = Target::new(name, source, config, model, speculation, &images, options)?
        .with_adapters(flags.adapter_options())?;
    if driver.card().is_some() {
        target.settle_on_cards()?;
    }
    if let Some(why) = driver.refusal(&target.whole()) {
        return Err(Failure::BadInput(why));
    }
    let (fitted, free) = (driver.fit(std::slice::from_ref(&target)), target.budget.available);
    let is_crowded = driver.card().is_none() && fitted.ledger.total > free;
    let refusal = fitted.cause.map(|cause| reason(cause, &fitted.ledger));
    let refusal = refusal.or_else(|| is_crowded.then(|| format!("this machine has only {} free", Bytes(free))));
    Ok(DryRun { target, ledger: fitted.ledger, refusal })
}

/// Warnings about a model that is only being looked at would read as if it were being started.
pub fn without_logs<T>(work: impl FnOnce() -> T) -> T {
    with_default(NoSubscriber::new(), work)
}
