//! What keeps a redirect program on its interface.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::Dispatcher;

/// The program on an interface. It is detached when this is dropped.
#[derive(Debug)]
pub struct Attachment {
    /// A `bpf_link`, or the program itself if it is in a dispatcher.
    descriptor: OwnedFd,
    dispatcher: Option<Dispatcher>,
}

impl Attachment {
    pub(crate) fn by_link(link: OwnedFd) -> Self {
        Self {
            descriptor: link,
            dispatcher: None,
        }
    }

    pub(crate) fn in_dispatcher(program: OwnedFd, dispatcher: Dispatcher) -> Self {
        Self {
            descriptor: program,
            dispatcher: Some(dispatcher),
        }
    }

    /// Whether the program stays if the process ends without dropping this.
    pub fn outlasts_process(&self) -> bool {
        self.dispatcher.is_some()
    }
}

impl AsFd for Attachment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.dispatcher.map(|host| host.leave(self.as_fd())) {
            log::info!(
                "an idle program stays in libxdp's dispatcher: {error}; the next bind or `xudp detach` takes it out"
            );
        }
    }
}
