//! Changes to the kernels that need no rebuild, for profiling and tuning on a card.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::{fs, io};

use crate::{Error, Result};

const LINEINFO: &str = "PLIMSOLL_CUDA_LINEINFO";
const DEFINES: &str = "PLIMSOLL_CUDA_DEFINES";
const KERNELS: &str = "PLIMSOLL_CUDA_KERNELS";
/// Such a define is for the host's code, and no kernel is compiled again for it.
const LAUNCH_PREFIX: &str = "LAUNCH_";

#[derive(Default, Hash)]
pub(super) struct Overrides {
    /// For NVRTC.
    pub options: Vec<String>,
    /// Sources and headers, by name.
    pub files: BTreeMap<String, String>,
}

impl Overrides {
    pub fn read(variable: impl Fn(&'static str) -> Option<OsString>) -> Result<Self> {
        let [lineinfo, defines, folder] = [LINEINFO, DEFINES, KERNELS].map(|name| variable(name).unwrap_or_default());
        let defines = defines.to_string_lossy();
        let macros = defines.split_whitespace().filter(|define| !define.starts_with(LAUNCH_PREFIX));
        let mut options: Vec<_> = macros.map(|it| format!("-D{it}")).collect();
        let files = if folder.is_empty() { Ok(BTreeMap::new()) } else { files(Path::new(&folder)) };
        let files = files.map_err(|error| Error::Failed {
            call: "reading kernels",
            cause: format!("{}: {error}; correct {KERNELS}, or unset it", folder.display()),
        })?;
        if !options.is_empty() || !files.is_empty() {
            tracing::warn!("the kernels are changed by the options {options:?} and the files {:?}", files.keys());
        }
        if !lineinfo.is_empty() && lineinfo != "0" {
            options.push("-lineinfo".into());
        }
        Ok(Self { options, files })
    }
}

fn files(folder: &Path) -> io::Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.ends_with(".cu") || name.ends_with(".cuh") {
            let text = fs::read_to_string(entry.path())?;
            if text.contains('\0') {
                return Err(io::Error::other(format!("{name} has a zero byte")));
            }
            if text.contains("KERNEL(") && !text.contains("await_earlier") {
                return Err(io::Error::other(format!("each kernel of {name} must begin with `await_earlier();`")));
            }
            files.insert(name, text);
        }
    }
    if files.is_empty() { Err(io::Error::other("it holds no .cu or .cuh file")) } else { Ok(files) }
}
