//! A port is held from the start, takes connections only while the server can answer them, and resets none as it closes.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread::sleep;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

/// A server that has been told to stop keeps its port this long, for the handshakes that are under way.
pub const HANDSHAKE_TIME: Duration = Duration::from_millis(50);
/// So the one that follows it waits a little for a port that is in use.
const HANDOVER_TIME: Duration = Duration::from_millis(500);
/// The kernel caps it.
const BACKLOG: i32 = u16::MAX as i32;

/// Until it is opened, a connection is refused. So a proxy tries another replica while this one loads its weights.
pub struct Port(Socket);

pub struct Ports {
    pub api: Port,
    /// For `/metrics` and the probes alone, with no key.
    pub metrics: Option<Port>,
}

impl Port {
    pub fn reserve(host: &str, port: u16) -> io::Result<Self> {
        let (addresses, deadline) = (Vec::from_iter((host, port).to_socket_addrs()?), Instant::now() + HANDOVER_TIME);
        let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
        loop {
            // Reuse lets two servers that are loading hold one port, so it is only for the last server's connections.
            for (&address, reuses) in addresses.iter().flat_map(|address| [(address, false), (address, true)]) {
                match bind(address, reuses) {
                    Ok(socket) => return Ok(Self(socket)),
                    Err(error) => failure = error,
                }
            }
            if failure.kind() != ErrorKind::AddrInUse || Instant::now() > deadline {
                return Err(failure);
            }
            sleep(HANDSHAKE_TIME);
        }
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()?.as_socket().ok_or_else(|| ErrorKind::AddrNotAvailable.into())
    }

    /// From now on, connections wait for [`crate::FrontEnd::serve`], which calls this itself.
    pub fn open(&self) -> io::Result<()> {
        // Connections inherit this. Without it, they would keep the next server from the port.
        self.0.set_reuse_address(true)?;
        self.0.listen(BACKLOG)
    }

    pub(crate) fn into_listener(self) -> io::Result<TcpListener> {
        self.open()?;
        self.0.set_nonblocking(true)?;
        TcpListener::from_std(self.0.into())
    }
}

/// Closing a listener resets the connections in its backlog. A proxy has sent its POST on them, and cannot send it again.
/// So the kernel first drops every SYN. Its sender tries again after a second, and finds the port closed or the next server.
#[cfg(target_os = "linux")]
pub fn stop_handshakes(listener: &TcpListener) -> io::Result<()> {
    const LOAD_BYTE: u16 = 0x30;
    const JUMP_IF_SET: u16 = 0x45;
    const KEEP_BYTES: u16 = 0x06;
    const TCP_FLAGS_OFFSET: u32 = 13;
    const SYN: u32 = 0x02;
    let step = socket2::SockFilter::new;
    socket2::SockRef::from(listener).attach_filter(&[
        step(LOAD_BYTE, 0, 0, TCP_FLAGS_OFFSET),
        step(JUMP_IF_SET, 0, 1, SYN),
        step(KEEP_BYTES, 0, 0, 0),
        step(KEEP_BYTES, 0, 0, u32::MAX),
    ])
}

#[cfg(not(target_os = "linux"))]
pub fn stop_handshakes(_: &TcpListener) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

fn bind(address: SocketAddr, reuses: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(reuses)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use super::*;

    #[test]
    fn a_port_refuses_then_accepts_then_keeps_only_its_backlog_and_is_free_at_once() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let (_inside, port) = (runtime.enter(), Port::reserve("127.0.0.1", 0).unwrap());
        let address = port.address().unwrap();
        assert_eq!(TcpStream::connect(address).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert_eq!(Port::reserve("127.0.0.1", address.port()).err().unwrap().kind(), ErrorKind::AddrInUse);

        let listener = port.into_listener().unwrap();
        let mut early = TcpStream::connect(address).unwrap();
        stop_handshakes(&listener).unwrap();
        assert_eq!(TcpStream::connect_timeout(&address, HANDSHAKE_TIME).unwrap_err().kind(), ErrorKind::TimedOut);
        let mut accepted = listener.into_std().unwrap().accept().unwrap().0;

        Port::reserve("127.0.0.1", address.port()).unwrap().open().unwrap();
        early.write_all(b"a").unwrap();
        accepted.read_exact(&mut [0]).unwrap();
    }
}
