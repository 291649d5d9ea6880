//! The process as a whole: forks, the exit, capabilities, signals and helper threads.
#![allow(unsafe_code)]

use std::io;
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread::JoinHandle;

use nix::sched::{sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::Pid;
use rustix::thread::{CapabilitySet, CapabilitySets};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Which process made a thing.
#[derive(Clone, Copy)]
pub(super) struct Birth(u32);

impl Birth {
    pub fn now() -> Self {
        static HOOKS: Once = Once::new();
        HOOKS.call_once(|| {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Relaxed);
            }
            extern "C" fn at_exit() {
                super::network::flush_all();
            }
            // SAFETY: both are functions that live as long as the program, and the first does only
            // what is allowed after a fork. They only fail for want of memory.
            unsafe {
                libc::pthread_atfork(None, None, Some(in_child));
                libc::atexit(at_exit);
            }
        });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// The calling thread's effective capabilities.
pub(super) fn capabilities() -> CapabilitySet {
    rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

/// Starts a thread that has no capability, takes no signal, and is not pinned with its parent.
pub(super) fn spawn_helper(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (ready, wait_until_ready) = std::sync::mpsc::sync_channel(1);
    // The mask is inherited, so there is no moment at which the thread could take a signal.
    let our_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(move || {
            let none = CapabilitySet::empty();
            let dropped = rustix::thread::set_capabilities(
                None,
                CapabilitySets {
                    effective: none,
                    permitted: none,
                    inheritable: none,
                },
            );
            // At worst it shares its parent's CPU.
            let _ = sched_getaffinity(Pid::this())
                .and_then(|cpus| sched_setaffinity(Pid::from_raw(0), &cpus));
            if ready.send(dropped).is_ok() && dropped.is_ok() {
                work();
            }
        });
    our_mask.thread_set_mask()?;
    let thread = thread?;
    wait_until_ready.recv().map_err(io::Error::other)??;
    Ok(thread)
}

/// Whether the kernel would have restarted a receive after the signal that just ended a sleep.
///
/// `poll` is never restarted and does not say which signal it was. So the answer is yes if every
/// handler that may have run asks for `SA_RESTART`.
pub(super) fn signals_restart_calls() -> bool {
    const FAULTS: [i32; 6] = [
        libc::SIGSEGV,
        libc::SIGBUS,
        libc::SIGILL,
        libc::SIGFPE,
        libc::SIGTRAP,
        libc::SIGSYS,
    ];
    (1..=libc::SIGRTMAX())
        .filter(|signal| !FAULTS.contains(signal))
        .all(|signal| {
            // SAFETY: zero is a valid `sigaction`, and without a new action the call only reads.
            let action = unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut action);
                action
            };
            matches!(action.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN)
                || action.sa_flags & libc::SA_RESTART != 0
        })
}
