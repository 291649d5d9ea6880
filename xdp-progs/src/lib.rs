//! The BPF programs of xudp, embedded, with their loader.
//!
//! **This crate is internal to `xudp`**: any release may change it.
//!
//! [`Redirect`] is the XDP program of one interface. Most of what it knows lies in mapped memory
//! ([`Tables`]), so opening and closing a socket takes no system call and no privilege.
#![cfg(target_os = "linux")]

mod layout;
mod redirect;
mod tables;
#[cfg(feature = "trace")]
pub mod trace;

pub use layout::{
    Detour, Label, MAX_ADDRESSES, MAX_CHAIN, MAX_MEMBERSHIPS, MAX_SOCKETS, SocketEntry, SocketFlags,
};
pub use redirect::{AddressKind, Attachment, Error, Hook, Membership, Redirect};
pub use tables::{Ledger, Tables};
