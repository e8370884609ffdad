//! The constants of launches that only a card can tune. None changes the size of a buffer.

use plimsoll_cuda_driver::{Error, Result};

/// cuBLASLt takes a head in slabs of at most about this many weights, so that a lossless one needs no scratch of its
/// whole size. One in BF16 is cut alike, since the shape decides the order of the sums.
pub(crate) const SLAB_WEIGHTS: usize = 1 << 27;
const VARIABLE: &str = "PLIMSOLL_CUDA_DEFINES";
const PREFIX: &str = "LAUNCH_";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaunchConstants {
    /// A step this small, or with this few picks for each expert, is bound by the weights' bandwidth.
    pub few_tokens: usize,
    pub few_picks: usize,
    /// Up to this many picks for each expert, most experts fit one thin group.
    pub thin_picks: usize,
    /// With few rows, a block has a warp for each of these in a row of weights, as far as it may.
    pub warp_bytes: usize,
    /// With few rows, a shorter split would save less time than the launch that adds the splits up.
    pub split_bytes: usize,
    /// With more rows, sums are split only as far as this depth.
    pub split_depth: usize,
    /// Up to this many rows, our own kernels take dense layers in BF16, and so lossless ones need no widening.
    pub own_rows: usize,
    /// Tests lower it, so that a small head has several slabs.
    pub slab_weights: usize,
}

/// Up to this many rows, our own kernel is at least as fast as cuBLASLt on an H100. No other card has been timed.
pub fn own_rows(capability: (u8, u8)) -> usize {
    if capability == (9, 0) { 16 } else { 0 }
}

impl LaunchConstants {
    const DEFAULT: Self = Self {
        few_tokens: 64,
        few_picks: 8,
        thin_picks: 24,
        warp_bytes: 256,
        split_bytes: 2048,
        split_depth: 256,
        own_rows: 0,
        slab_weights: SLAB_WEIGHTS,
    };

    pub fn from_environment(capability: (u8, u8)) -> Result<Self> {
        let defaults = Self { own_rows: own_rows(capability), ..Self::DEFAULT };
        let failed = |cause| Error::Failed { call: "reading PLIMSOLL_CUDA_DEFINES", cause };
        defaults.read(&std::env::var(VARIABLE).unwrap_or_default()).map_err(failed)
    }

    /// The other defines are the compiler's.
    fn read(self, defines: &str) -> std::result::Result<Self, String> {
        let mut constants = self;
        for define in defines.split_whitespace().filter_map(|define| define.strip_prefix(PREFIX)) {
            let (name, value) = define.split_once('=').unwrap_or((define, ""));
            // Each split has at least one pass of its kernel's loop.
            let (constant, least) = match name {
                "FEW_TOKENS" => (&mut constants.few_tokens, 0),
                "FEW_PICKS" => (&mut constants.few_picks, 0),
                "THIN_PICKS" => (&mut constants.thin_picks, 0),
                "OWN_ROWS" => (&mut constants.own_rows, 0),
                "WARP_BYTES" => (&mut constants.warp_bytes, 1),
                "SPLIT_BYTES" => (&mut constants.split_bytes, 1024),
                "SPLIT_DEPTH" => (&mut constants.split_depth, 64),
                _ => return Err(format!("there is no {PREFIX}{name}; docs/gpu-kernels.md lists the constants")),
            };
            let number = value.parse().ok().filter(|&number| number >= least);
            *constant = number.ok_or_else(|| format!("{PREFIX}{name} must be a whole number of at least {least}"))?;
        }
        Ok(constants)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launch_constant_is_applied_or_refused() {
        let expected = LaunchConstants { thin_picks: 0, warp_bytes: 512, ..LaunchConstants::DEFAULT };
        assert_eq!(
            LaunchConstants::DEFAULT.read("LAUNCH_THIN_PICKS=0 TILE_STAGES=2 LAUNCH_WARP_BYTES=512"),
            Ok(expected)
        );
        for define in ["LAUNCH_WARP_BYTES=0", "LAUNCH_SPLIT_DEPTH=many", "LAUNCH_FEW_PICKS", "LAUNCH_OTHER=1"] {
            assert!(LaunchConstants::DEFAULT.read(define).unwrap_err().contains(define.split('=').next().unwrap()));
        }
    }
}
