//! Asks the kernel which user of this machine made a connection.
//!
//! A relay such as nginx can pass on a stranger's call with no header that gives it away. It runs as a user of its
//! own, though, and no caller can forge that.

use std::net::SocketAddr;

/// The gateway's own user, or root. Either could read its configuration anyway.
pub fn is_trusted(user: u32) -> bool {
    user == 0 || user == rustix::process::geteuid().as_raw()
}

/// Whether such a user owns the TCP socket at the loopback address `peer`. It blocks.
#[cfg(target_os = "linux")]
pub fn owns(peer: SocketAddr) -> bool {
    // The kernel lists sockets a page at a time, and can skip one while others close.
    const READINGS: usize = 3;
    let owners = || -> Vec<u32> {
        let sockets = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
        let is_peer = |address: SocketAddr| address.port() == peer.port() && address.ip().to_canonical() == peer.ip();
        // A socket that has been closed has no inode, and is listed as root's.
        sockets.filter(|socket| socket.inode != 0 && is_peer(socket.local_address)).map(|socket| socket.uid).collect()
    };
    let found = std::iter::repeat_with(owners).take(READINGS).find(|owners| !owners.is_empty());
    found.is_some_and(|owners| owners.into_iter().all(is_trusted))
}

/// Other systems do not say.
#[cfg(not(target_os = "linux"))]
pub fn owns(_: SocketAddr) -> bool {
    true
}
