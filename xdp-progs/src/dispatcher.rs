//! Joining and leaving libxdp's dispatcher, which runs several XDP programs on one interface.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use libbpf_rs::{AsRawLibbpf, ObjectBuilder};
use libxdp_sys as sys;

use crate::Hook;
use crate::kernel::check;

/// The name of the dispatcher's own program.
pub(crate) const NAME: &str = "xdp_dispatcher";

struct Member(NonNull<sys::xdp_program>);

impl Member {
    /// # Safety
    /// `program` has just been returned by one of libxdp's constructors.
    unsafe fn new(program: *mut sys::xdp_program) -> io::Result<Self> {
        // SAFETY: it only looks at the pointer's value, and at errno.
        check(unsafe { sys::libxdp_get_error(program.cast()) } as i32)?;
        let program = NonNull::new(program).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self(program))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // SAFETY: it is ours, and not used again.
        unsafe { sys::xdp_program__close(self.0.as_ptr()) };
    }
}

fn mode(hook: Hook) -> sys::xdp_attach_mode {
    match hook {
        Hook::Native => sys::xdp_attach_mode_XDP_MODE_NATIVE,
        Hook::Generic => sys::xdp_attach_mode_XDP_MODE_SKB,
    }
}

/// One call at a time, as libxdp caches paths without a lock, and without its words on standard error.
fn quietly<T>(work: impl FnOnce() -> T) -> T {
    static LOCK: Mutex<()> = Mutex::new(());
    let _one_at_a_time = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: libxdp takes no function to mean silence.
    let printer = unsafe { sys::libxdp_set_print(None) };
    let outcome = work();
    // SAFETY: it is the function that was there before.
    unsafe { sys::libxdp_set_print(printer) };
    outcome
}

/// Adds the first program of a BPF object file to the interface's dispatcher, and returns its id.
///
/// On an interface without a program, libxdp makes a dispatcher, or attaches directly where the
/// kernel allows none. It never replaces a program that is not a dispatcher.
pub fn join_dispatcher(object: &[u8], interface: u32, hook: Hook) -> io::Result<u32> {
    crate::redirect::quieten_libbpf();
    let object = ObjectBuilder::default().open_memory(object);
    let object = object.map_err(io::Error::other)?;
    // SAFETY: the object outlives the member, which leaves closing it to us.
    quietly(|| unsafe {
        let raw = object.as_libbpf_object().as_ptr().cast();
        let member = Member::new(sys::xdp_program__from_bpf_obj(raw, ptr::null()))?;
        let program = member.0.as_ptr();
        // Without this the whole dispatcher would lose large frames. An old kernel may refuse it.
        sys::xdp_program__set_xdp_frags_support(program, true);
        check(sys::xdp_program__attach(
            program,
            interface as _,
            mode(hook),
            0,
        ))?;
        Ok(sys::xdp_program__id(program))
    })
}

/// Takes one member out. The others go on without a gap.
pub(crate) fn leave(program: BorrowedFd<'_>, interface: u32, hook: Hook) -> io::Result<()> {
    // SAFETY: libxdp duplicates the descriptor, and the member is valid until it is dropped.
    quietly(|| unsafe {
        let member = Member::new(sys::xdp_program__from_fd(program.as_raw_fd()))?;
        let status = sys::xdp_program__detach(member.0.as_ptr(), interface as _, mode(hook), 0);
        check(status).map(drop)
    })
}
