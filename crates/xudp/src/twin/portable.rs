//! The twin on systems other than Linux, with what std and socket2 offer everywhere.
//!
//! Received datagrams carry no metadata here but their sender, and sends cannot choose their source.

use std::io::{self, IoSliceMut};
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};

use socket2::{SockRef, Socket};

use super::message::{Arrival, Extras, with_scratch};
use crate::Flags;
use crate::types::envelope::Target;

fn unsupported<T>(what: &str) -> io::Result<T> {
    Err(io::Error::new(
        io::ErrorKind::Unsupported,
        format!("xudp cannot {what} on this system; it can on Linux"),
    ))
}

pub(crate) fn cpus_near(_node: Option<u32>) -> io::Result<Vec<usize>> {
    Ok((0..std::thread::available_parallelism()?.get()).collect())
}

pub(crate) fn pin_thread(_cpu: usize) -> io::Result<()> {
    unsupported("pin a thread")
}

pub(crate) fn ask_for_metadata(_: &Socket, _ipv6: bool, _timestamps: bool) -> io::Result<()> {
    Ok(())
}

pub(crate) fn drops(_: &Socket) -> Option<u32> {
    None
}

pub(crate) fn change_ssm_v6(
    _: &Socket,
    _join: bool,
    _source: Ipv6Addr,
    _group: Ipv6Addr,
    _interface: u32,
) -> io::Result<()> {
    unsupported("join an IPv6 group for one source")
}

#[cfg(unix)]
mod family {
    use super::*;

    pub(crate) fn set_reuse_port(socket: &Socket) -> io::Result<()> {
        socket.set_reuse_port(true)
    }

    pub(crate) fn reuse_port(socket: &Socket) -> io::Result<bool> {
        socket.reuse_port()
    }

    pub(crate) fn is_nonblocking(socket: &Socket) -> io::Result<bool> {
        socket.nonblocking()
    }

    /// Fails with `WouldBlock` if a receive would wait.
    pub(super) fn check_readable(socket: &Socket) -> io::Result<()> {
        socket
            .recv_with_flags(
                &mut [std::mem::MaybeUninit::uninit()],
                libc::MSG_PEEK | libc::MSG_DONTWAIT,
            )
            .map(drop)
    }
}

#[cfg(not(unix))]
mod family {
    use super::*;

    pub(crate) fn set_reuse_port(_: &Socket) -> io::Result<()> {
        unsupported("share a port")
    }

    pub(crate) fn reuse_port(_: &Socket) -> io::Result<bool> {
        Ok(false)
    }

    /// It cannot be read here, and the socket itself decides whether a call waits.
    pub(crate) fn is_nonblocking(_: &Socket) -> io::Result<bool> {
        Ok(false)
    }

    pub(super) fn check_readable(_: &Socket) -> io::Result<()> {
        unsupported("use DONTWAIT on a blocking socket")
    }
}

pub(crate) use family::{is_nonblocking, reuse_port, set_reuse_port};

pub(crate) fn receive(
    socket: &UdpSocket,
    buffers: &mut [IoSliceMut<'_>],
    arrivals: &mut [Arrival],
    flags: Flags,
) -> io::Result<usize> {
    let ([buffer, ..], [arrival, ..]) = (buffers, arrivals) else {
        return Ok(0);
    };
    if flags.contains(Flags::DONTWAIT) {
        family::check_readable(&SockRef::from(socket))?;
    }
    // Only a buffer that is long enough tells a datagram's length on every system.
    let (full_len, peer) = with_scratch(1, |whole| {
        let (len, peer) = if flags.contains(Flags::PEEK) {
            socket.peek_from(whole)
        } else {
            socket.recv_from(whole)
        }?;
        let copied = len.min(buffer.len());
        buffer[..copied].copy_from_slice(&whole[..copied]);
        Ok((len, peer))
    })?;
    (arrival.meta.len, arrival.meta.full_len) = (full_len.min(buffer.len()), full_len);
    arrival.meta.envelope.target = Target::new(Some(peer));
    Ok(1)
}

/// Segments leave one by one here, so a failure may come after the first ones.
pub(crate) fn send(
    socket: &UdpSocket,
    bound: SocketAddr,
    payload: &[u8],
    peer: Option<SocketAddr>,
    extras: &Extras,
    _: Flags,
) -> io::Result<()> {
    if extras
        .source
        .is_some_and(|source| source != bound.ip().to_canonical())
    {
        return unsupported("choose a datagram's source");
    }
    let send = |datagram: &[u8]| match peer {
        Some(peer) => socket.send_to(datagram, peer).map(drop),
        None => socket.send(datagram).map(drop),
    };
    match extras.segment_size {
        0 => send(payload),
        size => payload.chunks(size.into()).try_for_each(send),
    }
}

pub(crate) fn set_traffic_class(socket: &Socket, ipv6: bool, traffic_class: u8) -> io::Result<()> {
    if ipv6 {
        return unsupported("set the IPv6 traffic class");
    }
    socket.set_tos_v4(traffic_class.into())
}

pub(crate) fn traffic_class(socket: &Socket, ipv6: bool) -> io::Result<u8> {
    Ok(if ipv6 { 0 } else { socket.tos_v4()? as u8 })
}

pub(crate) fn set_dont_fragment(_: &Socket, _ipv6: bool, on: bool) -> io::Result<()> {
    if on {
        unsupported("forbid fragmentation")
    } else {
        Ok(())
    }
}

pub(crate) use set_dont_fragment as set_mtu_probing;

pub(crate) fn dont_fragment(_: &Socket, _ipv6: bool) -> io::Result<bool> {
    Ok(false)
}
