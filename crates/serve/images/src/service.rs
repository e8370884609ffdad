//! The messages between a server and its image helper. Each is an order, followed by a file.

use plimsoll_processor::Layout;
use serde::{Deserialize, Serialize};

use crate::decoder::Decoder;
use crate::picture::crop_bytes;
use crate::{Fault, Header, Scale};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Reads the header and, if decoding fits in these bytes, checks the rest. [`header_in`] reads the reply.
    Examine { limit_bytes: u64 },
    /// For a file that has been examined. [`crops_in`] reads the reply.
    Crop { layout: Layout, scale: Scale },
}

impl Order {
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("numbers can be written")
    }
}

pub fn answer(message: Vec<u8>) -> Vec<u8> {
    let (order, file) = postcard::take_from_bytes(&message).expect("a message starts with an order");
    match order {
        Order::Examine { limit_bytes } => {
            postcard::to_allocvec(&examine(file, limit_bytes)).expect("numbers and texts can be written")
        }
        Order::Crop { layout, scale } => {
            let decoded = Decoder::open(file).and_then(|decoder| Ok((decoder.header, decoder.read(scale)?)));
            drop(message);
            decoded.map(|(header, picture)| picture.into_crops(&header, &layout)).unwrap_or_default()
        }
    }
}

fn examine(file: &[u8], limit_bytes: u64) -> Result<Header, Fault> {
    let decoder = Decoder::open(file)?;
    let header = decoder.header;
    decoder.read(header.least_scale(limit_bytes)?).map(|_| header)
}

pub fn header_in(reply: &[u8]) -> Result<Header, Fault> {
    postcard::from_bytes(reply).unwrap_or_else(|error| Err(Fault::damaged(error)))
}

/// The pixels of each crop. `None` if the file could not be decoded after all.
pub fn crops_in(reply: Vec<u8>, layout: &Layout) -> Option<Vec<Vec<u8>>> {
    let (mut rest, sizes) = (&reply[..], layout.crops.iter().map(crop_bytes));
    match layout.crops.len() {
        _ if reply.len() != sizes.clone().sum::<usize>() => None,
        1 => Some(vec![reply]),
        _ => sizes.map(|bytes| rest.split_off(..bytes).map(<[u8]>::to_vec)).collect(),
    }
}
