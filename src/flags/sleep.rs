//! The flags that let a server give its memory back.

use clap::Args;

use super::numbers::count;

#[derive(Debug, Args)]
#[command(next_help_heading = "Server")]
pub struct SleepFlags {
    /// Serve /sleep, /wake_up and /is_sleeping
    #[arg(long)]
    pub enable_sleep_mode: bool,
    /// Give back the weights and the cache after this long with no request; the next one loads them again
    #[arg(long, value_name = "N", value_parser = seconds, allow_negative_numbers = true)]
    pub sleep_idle_seconds: Option<IdleSeconds>,
}

/// `None` is never, which llama.cpp writes as -1.
#[derive(Clone, Copy, Debug)]
pub struct IdleSeconds(pub Option<u64>);

fn seconds(text: &str) -> Result<IdleSeconds, String> {
    match text {
        "-1" => Ok(IdleSeconds(None)),
        _ => count::<100_000_000>(text).map(|seconds| IdleSeconds(Some(seconds as u64))),
    }
}
