//! The adapters that a model serves, by name. Which of them have slots is the engine's business.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use hyper::StatusCode;
use parking_lot::RwLock;
use plimsoll_request::{Adapter, AdapterFiles};

use crate::ApiError;

pub const ADAPTER_LOADING_VARIABLE: &str = "VLLM_ALLOW_RUNTIME_LORA_UPDATING";
/// How many clients may add to those that the operator has named.
const LOADED_MAX: usize = 256;

/// From a folder or an id on the Hub to files that suit the model, or else to the cause and the cure. It may take long.
pub type AdapterCheck = Box<dyn Fn(&str) -> Result<AdapterFiles, String> + Send + Sync>;

#[derive(Clone, Copy, Debug, Default)]
pub struct RegistryLimits {
    names: usize,
    /// Whether clients may load and unload adapters.
    pub may_load: bool,
}

/// The default is that of a model with no slots.
#[derive(Default)]
pub struct AdapterRegistry {
    pub(crate) limits: RegistryLimits,
    pub(crate) slots: usize,
    check: Option<AdapterCheck>,
    named: RwLock<BTreeMap<String, Arc<Adapter>>>,
}

impl RegistryLimits {
    /// A name is also a key, and may stand twice in a page of metrics.
    pub fn bytes(self) -> u64 {
        (self.names * (Adapter::BYTES_MAX + 4 * Adapter::NAME_BYTES_MAX)) as u64
    }
}

impl std::iter::Sum for RegistryLimits {
    fn sum<I: Iterator<Item = Self>>(each: I) -> Self {
        each.fold(Self::default(), |sum, it| Self {
            names: sum.names + it.names,
            may_load: sum.may_load || it.may_load,
        })
    }
}

impl AdapterRegistry {
    pub fn limits(named: usize, may_load: bool) -> RegistryLimits {
        RegistryLimits { names: named + if may_load { LOADED_MAX } else { 0 }, may_load }
    }

    pub fn new(limits: RegistryLimits, slots: usize, check: AdapterCheck) -> Self {
        Self { limits, slots, check: Some(check), ..Self::default() }
    }

    /// Requests that are under way keep the adapter that they had.
    pub fn load(&self, name: &str, root: &str, may_replace: bool) -> Result<(), ApiError> {
        let (name_bytes, path_bytes) = (Adapter::NAME_BYTES_MAX, Adapter::PATH_BYTES_MAX);
        // A label of the metrics lists names, with commas between them.
        if !(1..=name_bytes).contains(&name.len()) || name.contains(|it: char| it.is_control() || ",\"\\".contains(it))
        {
            return Err(ApiError::bad_request(format!(
                "an adapter's name must have 1 to {name_bytes} bytes, and no comma, quote, backslash or control character"
            )));
        }
        let refusal = |cause: &str| ApiError::bad_request(format!("cannot load the adapter {name:?}: {cause}"));
        let long_path = || refusal(&format!("its path must have 1 to {path_bytes} bytes"));
        let check = self
            .check
            .as_ref()
            .ok_or_else(|| refusal("the model has no slots; only one that generates gets them, with --enable-lora"))?;
        match self.get(name) {
            Some(_) if !may_replace => return Err(refusal("it is loaded already; unload it, or set `load_inplace`")),
            None if self.named.read().len() >= self.limits.names => {
                return Err(refusal(&format!("the server has its most of {} adapters; unload one", self.limits.names)));
            }
            _ if !(1..=path_bytes).contains(&root.len()) => return Err(long_path()),
            _ => {}
        }
        let files = check(root).map_err(|cause| refusal(&cause))?;
        if files.folder.as_os_str().len() > path_bytes {
            return Err(long_path());
        } else if files.folder.to_str().is_none() {
            return Err(refusal("its path is not UTF-8; move it"));
        }
        self.named.write().insert(name.into(), Arc::new(Adapter::new(name.into(), root.into(), files)));
        Ok(())
    }

    pub(crate) fn unload(&self, name: &str) -> Result<(), ApiError> {
        let absent = || ApiError::field("lora_name", "names no adapter; /v1/models lists those that there are");
        self.named.write().remove(name).map(drop).ok_or_else(|| absent().with_status(StatusCode::NOT_FOUND))
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<Adapter>> {
        self.named.read().get(name).cloned()
    }

    /// In the order of their names. It holds no lock, so a slow client can be served from it.
    pub(crate) fn all(&self) -> impl Iterator<Item = Arc<Adapter>> {
        let after =
            |name: &str| self.named.read().range::<str, _>((Excluded(name), Unbounded)).next().map(|it| it.1.clone());
        std::iter::successors(after(""), move |last| after(&last.name))
    }
}
