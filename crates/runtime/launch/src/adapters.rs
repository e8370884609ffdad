//! A model's slots for adapters, and the registry of those that it may serve.

use std::sync::{Arc, LazyLock};

use plimsoll_adapters::{AdapterBase, base_tables, ends_with};
use plimsoll_families::Model;
use plimsoll_http::{AdapterRegistry, RegistryLimits};
use plimsoll_hub::{HubSettings, adapter_folder};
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
        self.host.adapters = options.limits();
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
        let (source, is_random) = (Arc::clone(&self.source), self.options.random_weights);
        let open = move || match is_random {
            true => Err("the model's weights are random, so its tables cannot be compared".to_owned()),
            false => source.weights().map(base_tables).map_err(|error| error.to_string()),
        };
        let tables = LazyLock::new(Box::new(open) as _);
        let base = Arc::new(AdapterBase { name: self.name.clone(), tables, skipped_modules, slots });
        let (hub, checker) = (HubSettings::from_env().with_cache(options.download_dir.clone()), Arc::clone(&base));
        let check = move |root: &str| {
            let folder = adapter_folder(root, &hub).map_err(|error| error.to_string())?;
            Ok(AdapterFiles { digest: checker.check(&folder)?, folder })
        };
        let registry = AdapterRegistry::new(options.limits(), options.slots, Box::new(check));
        for (name, root) in &options.named {
            registry.load(name, root, false).map_err(Failure::bad_input)?;
        }
        if options.may_load {
            LazyLock::force(&base.tables);
        }
        Ok(registry)
    }
}

impl AdapterOptions {
    fn limits(&self) -> RegistryLimits {
        AdapterRegistry::limits(self.named.len(), self.may_load)
    }
}
