//! Finds NVIDIA's libraries: where the user says, where the system has them, in a toolkit, or among pip's wheels.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs, mem};

use libloading::Library;

use super::api::FunctionTable;
use crate::{Error, Result};

/// Folders to look in first, with colons between them.
const VARIABLE: &str = "PLIMSOLL_CUDA_LIBRARIES";
/// CUDA 13's wheels share a folder, and older ones have one each.
const WHEELS: [&str; 4] = ["cu13", "cuda_nvrtc", "cublas", "nccl"];

pub(super) struct LibrarySearch {
    /// An empty one leaves the search to the system's loader.
    pub folders: Vec<PathBuf>,
    /// Python is asked only when all else has failed.
    pub wheels: OnceLock<Vec<PathBuf>>,
}

pub(super) struct Wanted<'a> {
    pub title: &'a str,
    /// The best first.
    pub files: &'a [String],
    pub in_wheels: bool,
    pub cure: &'a str,
}

impl LibrarySearch {
    pub fn from_environment() -> Self {
        let named = env::var_os(VARIABLE).unwrap_or_default();
        let under = |(variable, folder)| Some(Path::new(&env::var_os(variable)?).join(folder));
        let kits =
            [("CUDA_HOME", "lib64"), ("CUDA_PATH", "lib64"), ("CONDA_PREFIX", "lib")].into_iter().filter_map(under);
        let folders = (env::split_paths(&named).filter(|folder| folder != Path::new("")))
            .chain([PathBuf::new()])
            .chain(kits)
            .chain(["/usr/local/cuda/lib64", "/usr/lib/wsl/lib"].map(PathBuf::from));
        Self { folders: folders.collect(), wheels: OnceLock::new() }
    }

    /// The first copy that loads and that `accept` takes. Otherwise the error says what was wrong with each.
    pub fn load<T: FunctionTable + 'static, V>(
        &self,
        wanted: &Wanted,
        accept: impl Fn(&T, &Path) -> std::result::Result<V, String>,
    ) -> Result<(&'static T, V)> {
        let wheels = wanted.in_wheels.then_some(&self.wheels).into_iter().flat_map(|found| found.get_or_init(wheels));
        let mut faults = String::new();
        for path in
            self.folders.iter().chain(wheels).flat_map(|folder| wanted.files.iter().map(|file| folder.join(file)))
        {
            match bind(&path).and_then(|table| Ok((accept(&table, &path)?, table))) {
                Ok((verdict, table)) => return Ok((Box::leak(Box::new(table)), verdict)),
                Err(fault) if fault.starts_with(&format!("{}: cannot open shared", path.display())) => {}
                Err(_) if path.is_absolute() && !path.exists() => {}
                Err(fault) => faults += &format!("; {} will not do: {fault}", path.display()),
            }
        }
        let Wanted { title, files, cure, .. } = wanted;
        let files = files.join(" or ");
        let message = format!("found no usable {title} ({files}){faults}; {cure}, or name its folder in {VARIABLE}");
        // Only the driver is in no wheel, and a host without a trace of one has no card.
        Err(if wanted.in_wheels || !faults.is_empty() { Error::NoLibrary(message) } else { Error::NoCard(message) })
    }
}

/// It is never unloaded, since these libraries start threads and leave handlers behind.
pub(super) fn open(path: &Path) -> std::result::Result<mem::ManuallyDrop<Library>, String> {
    // SAFETY: this runs the initialisers of a library that the user installed.
    let library = unsafe { Library::new(path) }.map(mem::ManuallyDrop::new);
    library.map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))
}

fn bind<T: FunctionTable>(path: &Path) -> std::result::Result<T, String> {
    // SAFETY: the file has the name of the table's library.
    unsafe { T::bind(&*open(path)?) }.map_err(|function| format!("it is too old to have {function}"))
}

fn wheels() -> Vec<PathBuf> {
    let mut folders = env::current_exe().map(|program| wheels_beside(&program)).unwrap_or_default();
    folders.extend(wheels_of_python());
    folders
}

/// pip and uv put a program in `PREFIX/bin`, whose environment need not be active, nor that of `python3`.
fn wheels_beside(program: &Path) -> Vec<PathBuf> {
    let Some(prefix) = program.ancestors().nth(2) else { return Vec::new() };
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| fs::read_dir(prefix.join(lib))).flatten().flatten();
    let pythons = pythons.filter(|entry| entry.file_name().to_string_lossy().starts_with("python"));
    wheels_under(pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|it| python.path().join(it))))
}

fn wheels_of_python() -> Vec<PathBuf> {
    let mut python = Command::new("python3");
    python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null());
    let roots = python.output().map_or(String::new(), |output| String::from_utf8_lossy(&output.stdout).into());
    wheels_under(roots.lines().map(PathBuf::from))
}

pub(super) fn wheels_under(roots: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let roots = roots.into_iter().filter(|root| root.is_absolute());
    let folders = roots.flat_map(|root| WHEELS.map(|wheel| root.join("nvidia").join(wheel).join("lib")));
    folders.filter(|folder| fs::exists(folder).unwrap_or(false)).collect()
}
