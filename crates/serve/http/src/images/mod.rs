//! A request's images, from its body to the pixels that the engine asks for.

mod access;
mod limits;

pub use self::access::MediaAccess;
pub use self::limits::{ImageLimits, media_bytes};
