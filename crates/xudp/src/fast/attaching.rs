//! Loading the XDP program, and getting it onto an interface.

use std::io;

use xudp_host::Link;
use xudp_progs::{Attachment, Hook, Redirect};

use crate::{Queues, Reason, ReasonKind as Kind};

pub(super) fn load(queues: &Queues) -> Result<Redirect, Reason> {
    Redirect::load(queues.as_slice().last().map_or(1, |last| last + 1)).map_err(|error| match error.cause.kind() {
        io::ErrorKind::PermissionDenied => Reason::new(
            Kind::Privileges,
            format!("{error}; it needs CAP_BPF and CAP_NET_ADMIN outside any user namespace, and no sandbox that forbids bpf()"),
        ),
        _ => Reason::new(Kind::Unsupported, format!("{error}; use Linux 5.15 or later, with CONFIG_BPF_SYSCALL")),
    })
}

pub(super) fn attach(
    program: &Redirect,
    link: &Link,
    zero_copy: bool,
) -> Result<(Attachment, Hook), Reason> {
    let name = &link.name;
    let reason = |error: xudp_progs::Error| match error.cause.raw_os_error() {
        Some(libc::EBUSY | libc::EEXIST) => {
            let other = link.xdp_program.map_or("another XDP program".into(), |id| {
                format!("XDP program {id}")
            });
            let text = format!(
                "{name} has {other} attached (`ip link show {name}` names it); stop its owner, or run `ip link set {name} xdp off`"
            );
            Reason::new(Kind::InterfaceBusy, text)
        }
        _ if zero_copy => Reason::new(
            Kind::NoZeroCopy,
            format!("{error}; zero-copy needs XDP in the driver of {name}"),
        ),
        _ => Reason::new(
            Kind::InterfaceUnsuitable,
            format!("{error}; {name} takes no XDP"),
        ),
    };
    match program.attach(link.index, Hook::Native) {
        Ok(attachment) => Ok((attachment, Hook::Native)),
        Err(error) if zero_copy => Err(reason(error)),
        Err(error) => {
            log::debug!("{name}: {error}; trying generic XDP");
            program
                .attach(link.index, Hook::Generic)
                .map(|attachment| (attachment, Hook::Generic))
                .map_err(reason)
        }
    }
}
