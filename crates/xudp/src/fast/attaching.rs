//! Loading the XDP program, and getting it onto an interface.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use xudp_host::Link;
use xudp_progs::{Attachment, Hook, Redirect};

use crate::{Queues, Reason, ReasonKind as Kind};

/// How long a program that is in the way may take to go. A killed process closes its queues one by
/// one, 16 ms or more each, and may detach only then.
const BUSY_PATIENCE: Duration = Duration::from_secs(2);

fn is_busy(error: &xudp_progs::Error) -> bool {
    matches!(error.cause.raw_os_error(), Some(libc::EBUSY | libc::EEXIST))
}

/// Attaches in the driver. It waits for each other program once, so that later binds fail quickly.
fn attach_natively(program: &Redirect, link: &Link) -> Result<Attachment, xudp_progs::Error> {
    static STAYED: [AtomicU64; 16] = [const { AtomicU64::new(0) }; _];
    let stayed = &STAYED[link.index as usize % STAYED.len()];
    let other = u64::from(link.index) << 32 | u64::from(link.xdp_program.unwrap_or(0));
    let deadline = Instant::now() + BUSY_PATIENCE;
    loop {
        match program.attach(link.index, Hook::Native) {
            Err(error) if is_busy(&error) && stayed.load(Relaxed) != other => {
                if Instant::now() >= deadline {
                    stayed.store(other, Relaxed);
                    return Err(error);
                }
                std::thread::sleep(Duration::from_millis(5));
            }
            outcome => return outcome,
        }
    }
}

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
    match attach_natively(program, link) {
        Ok(attachment) => Ok((attachment, Hook::Native)),
        Err(error) if zero_copy || is_busy(&error) => Err(reason(error)),
        Err(error) => {
            log::debug!("{name}: {error}; trying generic XDP");
            program
                .attach(link.index, Hook::Generic)
                .map(|attachment| (attachment, Hook::Generic))
                .map_err(reason)
        }
    }
}
