//! What the kernels need of each generation of cards, found with NVRTC alone.

use std::{env, panic, thread};

use super::compiler::Compiler;
use super::overrides::Overrides;
use super::search::LibrarySearch;
use super::{BLACKWELL_CUDA, Error, Result};
use crate::KernelSource;

const ARCHITECTURES: [u32; 4] = [80, 90, 100, 120];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelUsage {
    pub file: &'static str,
    pub kernel: String,
    /// The linker's name for it.
    pub symbol: String,
    /// As in `sm_90`.
    pub architecture: u32,
    pub registers: usize,
    /// A thread's local memory: spills, and arrays that could not live in registers.
    pub stack_bytes: usize,
    pub spilled_bytes: usize,
    pub static_shared_bytes: usize,
}

/// Compiles every export for sm_80, sm_90, sm_100 and sm_120.
pub fn inspect(sources: &[KernelSource]) -> Result<Vec<KernelUsage>> {
    let compiler = &compiler()?;
    let of =
        |architecture| sources.iter().map(|source| Ok(usages(compiler, source, architecture)?.0)).collect::<Vec<_>>();
    let results = thread::scope(|scope| {
        let threads = ARCHITECTURES.map(|architecture| scope.spawn(move || of(architecture)));
        threads.map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    });
    Ok(results.into_iter().flatten().collect::<Result<Vec<_>>>()?.concat())
}

/// Compiles one file for one architecture, and also returns its cubin.
pub fn inspect_file(source: &KernelSource, architecture: u32) -> Result<(Vec<KernelUsage>, Vec<u8>)> {
    usages(&compiler()?, source, architecture)
}

fn compiler() -> Result<Compiler> {
    let cure = "install it with `pip install 'nvidia-cuda-nvrtc==13.0.*'`";
    let mut compiler = Compiler::load(&LibrarySearch::from_environment(), &[13, 12], BLACKWELL_CUDA, cure)?;
    compiler.overrides = Overrides::read(env::var_os)?;
    Ok(compiler)
}

fn usages(compiler: &Compiler, source: &KernelSource, architecture: u32) -> Result<(Vec<KernelUsage>, Vec<u8>)> {
    let (binary, log) = compiler.compile(source, architecture)?;
    let usage = |(kernel, symbol): (String, &String)| {
        let report = log.split("Compiling entry function '").find(|part| part.starts_with(&format!("{symbol}'")))?;
        let before = |words| report.split_once(words)?.0.rsplit(' ').next()?.parse().ok();
        Some(KernelUsage {
            file: source.file,
            kernel,
            symbol: symbol.clone(),
            architecture,
            registers: before(" registers")?,
            stack_bytes: before(" bytes stack frame")?,
            spilled_bytes: before(" bytes spill stores")?,
            static_shared_bytes: before(" bytes smem").unwrap_or(0),
        })
    };
    let usages = source.exports().zip(&binary.symbols).map(usage).collect::<Option<_>>();
    Ok((usages.ok_or(Error::Failed { call: "reading NVRTC's log", cause: log })?, binary.cubin))
}
