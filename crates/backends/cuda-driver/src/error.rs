pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The host has no card that we support. This text and the next two give the cure.
    #[error("{0}")]
    NoCard(String),
    /// It may have one, but the driver or a library is missing or will not do.
    #[error("{0}")]
    NoLibrary(String),
    #[error("{0}")]
    Unavailable(String),
    #[error(
        "the GPU ran out of memory in {0}; see what else uses it with nvidia-smi, or lower --gpu-memory-utilization"
    )]
    OutOfMemory(String),
    #[error("{call} failed: {cause}")]
    Failed { call: &'static str, cause: String },
    /// Nothing was queued, and the device is as it was.
    #[error("cuBLASLt has no algorithm for a product")]
    Refused,
    #[error("{file} did not compile:\n{log}")]
    Compile { file: &'static str, log: String },
    #[error(
        "the other GPUs did not answer within {seconds} s; if they are only slow, raise --distributed-timeout-seconds; \
         if they hang, try --enforce-eager, or a process for each GPU under mpiexec"
    )]
    Stalled { seconds: u64 },
    #[error("another rank has failed; its own message gives the cause")]
    Abandoned,
    /// The caller or a kernel broke one of the device's rules.
    #[error("a bug in Plimsoll: {0}")]
    Misuse(String),
}
