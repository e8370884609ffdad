//! Where the weights overrule the configs, of a model or of its drafter.

use std::path::Path;

use plimsoll_families::Findings;
use plimsoll_graph::Weight;

use crate::failure::Failure;
use crate::speculation::{DraftCheckpoint, DraftSource, Speculation};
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

    /// Downloads the weights, and lets them overrule the configs. Says whether that changes the graph.
    pub fn inspect_weights(&mut self) -> Result<bool, Failure> {
        Ok(self.inspect_model()? | self.inspect_drafter()?)
    }

    fn inspect_model(&mut self) -> Result<bool, Failure> {
        if self.findings.is_some() {
            return Ok(false);
        }
        let (mut findings, mut lacks_layers) = (Findings::default(), false);
        if self.model.tied_head.is_some() || self.model.quantization.is_some() || self.model.drafting_layers().is_some()
        {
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
        Ok(overrules)
    }

    fn inspect_drafter(&mut self) -> Result<bool, Failure> {
        let Some(drafter) = self.speculation.checkpoint().filter(|it| it.findings.is_none()) else { return Ok(false) };
        let mut model = self.build(&|_| false, 0)?;
        let mut inspect = || -> Result<Findings, Failure> {
            let weights = drafter.source.weights()?;
            let own = drafter.add_to(&mut model, &|name| plimsoll_weights::has(&weights, name))?;
            Ok(plimsoll_weights::findings(&weights, &own)?)
        };
        let findings = inspect().map_err(|fault| DraftCheckpoint::blame(&drafter.name, fault))?;
        if let DraftSource::Checkpoint(drafter) = &mut self.speculation.source {
            drafter.findings = Some(findings);
        }
        self.rebuild()?;
        Ok(findings != Findings::default())
    }
}
