//! From an image's file to its crops' pixels. The decoders are other people's code, so a server runs [`answer`] behind
//! its fence.

mod decoder;
mod encoded;
mod fault;
mod header;
mod jpeg;
mod picture;
mod service;

pub use encoded::{decode_base64, decoded_bytes_max};
pub use fault::Fault;
pub use header::{Header, Scale};
pub use service::{Order, answer, crops_in, header_in};
