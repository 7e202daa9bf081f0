//! Opens listening sockets, and sets the options of those that they accept.

use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io, net, os};

use gateway_spec::Profile;
use gateway_transport::Reset;
use socket2::{Domain, SockRef, TcpKeepalive, Type};
use tidegate_rpc::{Address, Stream};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream, lookup_host};

/// The kernel cuts this to its own limit.
const BACKLOG: i32 = 65_535;

pub(super) enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener, #[expect(dead_code, reason = "it acts when dropped")] SocketFile),
}

/// A connection that belongs to no runtime yet.
pub(super) enum Accepted {
    Tcp(net::TcpStream, SocketAddr),
    /// With the id of the user who connected.
    Unix(os::unix::net::UnixStream, u32),
    InProcess(Stream),
}

impl Socket {
    /// Returns the address too, with the port that was taken. `[::]` also takes IPv4, unless `only_v6`.
    pub(super) async fn bind(address: &Address, profile: &Profile, only_v6: bool) -> io::Result<(Self, Address)> {
        let mut bound = address.clone();
        let socket = match &mut bound {
            Address::Tcp { host, port, .. } => {
                // Callers of `localhost` find IPv4 more often than IPv6.
                let mut found: Vec<_> = lookup_host((host.as_str(), *port)).await?.collect();
                found.sort_by_key(SocketAddr::is_ipv6);
                let first = found.first().ok_or_else(|| io::Error::other("the host has no address"))?;
                let listener = bind_tcp(*first, profile, only_v6)?;
                *port = listener.local_addr()?.port();
                Self::Tcp(listener)
            }
            Address::Unix(path) => {
                remove_if_stale(path).await?;
                Self::Unix(
                    UnixListener::bind(&path)?,
                    SocketFile { inode: fs::metadata(&path)?.ino(), path: path.clone() },
                )
            }
            Address::InProcess(_) => return Err(io::Error::other("a listener needs host:port or unix:PATH")),
        };
        Ok((socket, bound))
    }

    pub(super) async fn accept(&self) -> io::Result<Accepted> {
        Ok(match self {
            Self::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                Accepted::Tcp(stream.into_std()?, peer)
            }
            Self::Unix(listener, _) => {
                let (stream, _) = listener.accept().await?;
                let user = stream.peer_cred()?.uid();
                Accepted::Unix(stream.into_std()?, user)
            }
        })
    }
}

impl Accepted {
    /// `None` for a Unix socket, or another role of this process.
    pub(super) fn peer(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(_, peer) => Some(SocketAddr::new(peer.ip().to_canonical(), peer.port())),
            Self::Unix(..) | Self::InProcess(_) => None,
        }
    }

    pub(super) fn unix_user(&self) -> Option<u32> {
        if let Self::Unix(_, user) = self { Some(*user) } else { None }
    }

    /// Hands it to the current runtime.
    pub(super) fn open(self, profile: &Profile, reset: &Reset) -> io::Result<Stream> {
        Ok(match self {
            Self::Tcp(stream, _) => {
                let socket = SockRef::from(&stream);
                socket.set_tcp_nodelay(profile.nodelay)?;
                if !profile.tcp_keepalive.is_zero() {
                    // The kernel takes whole seconds, up to about nine hours.
                    let time = std::time::Duration::from_secs(profile.tcp_keepalive.as_secs().clamp(1, 32_767));
                    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(time))?;
                }
                set_buffers(&socket, profile)?;
                reset.watch(TcpStream::from_std(stream)?)
            }
            Self::Unix(stream, _) => {
                set_buffers(&SockRef::from(&stream), profile)?;
                Box::pin(UnixStream::from_std(stream)?)
            }
            Self::InProcess(stream) => stream,
        })
    }
}

fn bind_tcp(address: SocketAddr, profile: &Profile, only_v6: bool) -> io::Result<TcpListener> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(profile.reuse_address)?;
    socket.set_reuse_port(profile.reuse_port)?;
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    // TCP agrees on its window scale before a connection is accepted.
    set_buffers(&socket, profile)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

fn set_buffers(socket: &socket2::Socket, profile: &Profile) -> io::Result<()> {
    let largest = i32::MAX as usize;
    profile.send_buffer.map_or(Ok(()), |size| socket.set_send_buffer_size(size.min(largest)))?;
    profile.receive_buffer.map_or(Ok(()), |size| socket.set_recv_buffer_size(size.min(largest)))
}

/// Removes a socket that a crash left behind. A live socket, or any other file, makes the bind fail.
async fn remove_if_stale(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket && UnixStream::connect(path).await.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    Ok(())
}

/// Removes a socket's file when dropped, unless another has taken its place.
pub(super) struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
