//! A model's slots for adapters, and the registry of those that it may serve.

use std::sync::Arc;

use plimsoll_adapters::{AdapterBase, ends_with};
use plimsoll_families::Model;
use plimsoll_http::AdapterRegistry;
use plimsoll_hub::{HubSettings, Source};
use plimsoll_request::AdapterFiles;

use crate::failure::Failure;
use crate::options::AdapterOptions;
use crate::target::Target;

impl Target {
    /// With `None` it stays as it is.
    pub fn with_adapters(mut self, options: Option<AdapterOptions>) -> Result<Self, Failure> {
        let Some(options) = options else { return Ok(self) };
        if self.model.graph.pools {
            return Err(Failure::bad_input(
                "--enable-lora is only for models that generate; merge the adapter into this one, and serve that",
            ));
        }
        self.host.adapters = AdapterRegistry::limits(options.named.len(), options.may_load);
        let modules = options.modules.clone();
        self.adapters = Some(options);
        self.rebuild()?;
        let sections = || self.model.graph.adapters.iter().flat_map(|slots| &slots.sections);
        match modules.iter().find(|name| !sections().any(|section| ends_with(section.module(), name))) {
            Some(name) => Err(Failure::BadInput(format!(
                "--lora-target-modules has {name:?}, and this model has no such module that takes an adapter; write \
                 names such as q_proj or lm_head"
            ))),
            None => Ok(self),
        }
    }

    /// Checks every adapter that the operator has named.
    pub(crate) fn open_adapters(&self) -> Result<AdapterRegistry, Failure> {
        let Some((options, slots)) = self.adapters.as_ref().zip(self.model.graph.adapters.clone()) else {
            return Ok(AdapterRegistry::default());
        };
        let skipped_modules = Model::as_in_transformers(&self.config)?.skipped_modules().to_vec();
        let (base, slot_count) =
            (AdapterBase { source: Arc::clone(&self.source), skipped_modules, slots }, options.slots);
        let hub = HubSettings::from_env().with_cache(options.download_dir.clone());
        let check = move |root: &str| {
            let folder = Source::open_with(root, None, &hub).and_then(|source| source.adapter_folder());
            let folder = folder.map_err(|error| error.to_string())?;
            Ok(AdapterFiles { digest: base.check(&folder)?, folder })
        };
        let limits = AdapterRegistry::limits(options.named.len(), options.may_load);
        let registry = AdapterRegistry::new(limits, slot_count, Box::new(check));
        for (name, root) in &options.named {
            registry.load(name, root, false).map_err(Failure::bad_input)?;
        }
        Ok(registry)
    }
}
