//! What passes between the server and a helper: messages with their lengths, and at the start the lanes' sockets.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

use crate::exit::LANES_MAX;

/// On the control socket, tells a helper to end.
pub const END: u8 = 1;
const SOCKETS_BYTES: usize = rustix::cmsg_space!(ScmRights(LANES_MAX));

/// In one write, so that the reader wakes once.
pub fn send(stream: impl Write, message: &[u8]) -> io::Result<()> {
    send_parts(stream, [message, &[]])
}

pub fn send_parts(mut stream: impl Write, [head, tail]: [&[u8]; 2]) -> io::Result<()> {
    let length = ((head.len() + tail.len()) as u64).to_le_bytes();
    let mut rest = &mut [&length, head, tail].map(IoSlice::new)[..];
    while !rest.is_empty() {
        let written = stream.write_vectored(rest)?;
        IoSlice::advance_slices(&mut rest, written);
    }
    Ok(())
}

pub fn receive(mut stream: impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 8];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u64::from_le_bytes(length) as usize];
    stream.read_exact(&mut message)?;
    Ok(message)
}

/// Inheriting them would need a `fork`, which copies the page tables of the whole model.
pub fn send_sockets(control: &UnixStream, sockets: &[UnixStream]) -> io::Result<()> {
    let sockets: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); SOCKETS_BYTES];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    assert!(attached.push(SendAncillaryMessage::ScmRights(&sockets)), "a helper has at most {LANES_MAX} lanes");
    sendmsg(control, &[IoSlice::new(&[0])], &mut attached, SendFlags::empty())?;
    Ok(())
}

pub fn receive_sockets(control: &UnixStream) -> io::Result<Vec<UnixStream>> {
    let mut space = [MaybeUninit::uninit(); SOCKETS_BYTES];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    // The order that ended the last helper may come first.
    let mut byte = [END];
    while byte == [END] {
        byte = [0];
        recvmsg(control, &mut [IoSliceMut::new(&mut byte)], &mut attached, RecvFlags::empty())?;
    }
    match attached.drain().next() {
        // A copy is closed by `exec`, which is how the server's lanes learn of a helper's end.
        Some(RecvAncillaryMessage::ScmRights(sockets)) => sockets.map(|it| UnixStream::from(it).try_clone()).collect(),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}
