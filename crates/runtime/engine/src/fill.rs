//! A rank's part in putting an adapter in a slot.

use plimsoll_adapters::AdapterTensors;
use plimsoll_backend::{AdapterStore, Backend, Fault, FillError, Outcome, SlotFill};
use plimsoll_collective::{Collective, exchange_text};

/// Each rank reads the files for itself, so the outcome has the failure of any of them.
pub(crate) fn run(
    fill: &SlotFill,
    backend: &mut dyn Backend,
    collective: &mut dyn Collective,
) -> Result<Outcome, Fault> {
    let store = backend.adapters().ok_or_else(|| Fault::Device("it has no slots for adapters".into()))?;
    let cause = match read_into(store, fill) {
        Ok(()) => String::new(),
        Err(FillError::Unreadable(cause)) => cause,
        Err(FillError::Fault(fault)) => return Err(fault),
    };
    let failed = exchange_text(collective, &cause)?.into_iter().enumerate().find(|(_, cause)| !cause.is_empty());
    let unfilled = failed.map(|(rank, cause)| if rank == 0 { cause } else { format!("on rank {rank}, {cause}") });
    Ok(Outcome { unfilled, ..Outcome::default() })
}

fn read_into(store: &mut dyn AdapterStore, SlotFill { slot, files }: &SlotFill) -> Result<(), FillError> {
    let adapter = AdapterTensors::reopen(&files.folder, files.digest, store.slots()).map_err(FillError::Unreadable)?;
    store.fill_slot(usize::from(*slot), &adapter.pairs, &|tensor, rows, columns, out| {
        adapter.read(tensor, rows, columns, out).map_err(FillError::Unreadable)
    })?;
    adapter.close().map_err(FillError::Unreadable)
}
