pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The driver, a library or a suitable card is missing. The text gives the cure.
    #[error("{0}")]
    Unavailable(String),
    #[error(
        "the GPU ran out of memory in {0}; see what else uses it with nvidia-smi, or lower --gpu-memory-utilization"
    )]
    OutOfMemory(String),
    #[error("{call} failed: {cause}")]
    Failed { call: &'static str, cause: String },
    #[error("{file} did not compile:\n{log}")]
    Compile { file: &'static str, log: String },
    #[error(
        "the other GPUs did not answer within {seconds} s; if they are only slow, raise --distributed-timeout-seconds"
    )]
    Stalled { seconds: u64 },
    #[error("another rank has failed; its own message gives the cause")]
    Abandoned,
    /// The caller or a kernel broke one of the device's rules.
    #[error("a bug in Plimsoll: {0}")]
    Misuse(String),
}
