//! Where the weights overrule the configs, of a model or of its drafter.

use std::path::Path;

use plimsoll_families::Findings;
use plimsoll_graph::Weight;
use plimsoll_weights::Tensors;

use crate::failure::Failure;
use crate::speculation::{DraftSource, Speculation};
use crate::target::Target;

impl Target {
    /// A plan needs no weights, so it downloads none, and what is wrong with them is reported only when they are loaded.
    pub(crate) fn inspect_local_weights(&mut self) {
        if Path::new(&self.name).exists() {
            let _ = self.inspect_model();
        }
        if self.speculation.checkpoint().is_some_and(|drafter| Path::new(&drafter.name).exists()) {
            let _ = self.inspect_drafter();
        }
    }

    /// Downloads the weights, and lets them overrule the configs. Says whether that changes the graph. A drafter
    /// that cannot be loaded is dropped.
    pub fn inspect_weights(&mut self) -> Result<bool, Failure> {
        let overrules = self.inspect_model()?;
        match self.inspect_drafter().and_then(|overrules| self.check_drafter().map(|()| overrules)) {
            Ok(drafter_overrules) => Ok(overrules || drafter_overrules),
            Err(fault) => {
                self.speculation = self.speculation.failed(fault);
                self.rebuild().map(|()| true)
            }
        }
    }

    fn inspect_model(&mut self) -> Result<bool, Failure> {
        if self.findings.is_some() {
            return Ok(false);
        }
        let (mut findings, mut lacks_layers) = (Findings::default(), false);
        if self.model.needs_inspection() {
            let weights = self.source.weights()?;
            let has = &|name: &str| plimsoll_weights::has(&weights, name);
            let model = self.build(has, 0)?;
            lacks_layers = !model.graph.drafter_weights().iter().flat_map(Weight::tensors).all(|(name, _)| has(&name));
            findings = plimsoll_weights::findings(&weights, &model.keeping_types(&self.model.graph.weights))?;
        }
        self.findings = Some(findings);
        if lacks_layers {
            self.speculation = Speculation::lacking("the MTP layers have been left out of this checkpoint");
        }
        let overrules = lacks_layers || findings != Findings::default();
        if overrules {
            self.rebuild()?;
        }
        let tower_fault = self.check_tower().err().map(|fault| fault.message().to_owned());
        Ok(tower_fault.map(|fault| self.drop_tower(fault)).is_some() || overrules)
    }

    /// Opens the tower's tensors as loading will, while there is still time to plan without it.
    fn check_tower(&self) -> Result<(), Failure> {
        let planned = &self.model.graph;
        if planned.tower.is_some() {
            let weights = self.source.weights()?;
            let mut tower =
                self.build(&|name| plimsoll_weights::has(&weights, name), 0)?.keeping_types(&planned.weights);
            tower.graph.weights.truncate(planned.tower_weights().len());
            Tensors::open(weights, &tower)?;
        }
        Ok(())
    }

    fn inspect_drafter(&mut self) -> Result<bool, Failure> {
        let Some(drafter) = self.speculation.checkpoint().filter(|it| it.findings.is_none()) else { return Ok(false) };
        let weights = drafter.source.weights()?;
        let own = drafter.add_to(&mut self.build(&|_| false, 0)?, &|name| plimsoll_weights::has(&weights, name))?;
        let findings = plimsoll_weights::findings(&weights, &own)?;
        if let DraftSource::Checkpoint(drafter) = &mut self.speculation.source {
            drafter.findings = Some(findings);
        }
        self.rebuild()?;
        Ok(findings != Findings::default())
    }

    /// Opens the drafter's tensors as loading will, while there is still time to plan without it.
    fn check_drafter(&self) -> Result<(), Failure> {
        let planned = &self.model.graph;
        if let Some(drafter) = self.speculation.checkpoint() {
            drafter.open(&mut self.build(&|_| false, 0)?, planned)?;
        } else if planned.drafter.is_some() {
            let weights = self.source.weights()?;
            let mut layers =
                self.build(&|name| plimsoll_weights::has(&weights, name), 0)?.keeping_types(&planned.weights);
            layers.graph.weights.drain(..planned.first_drafter_weight());
            Tensors::open(weights, &layers)?;
        }
        Ok(())
    }
}
