//! A child process that cannot outlive its test.

use std::ops::{Deref, DerefMut};
use std::process::{Child, Command};
use std::sync::mpsc;
use std::{io, thread};

use crate::{context, sys};

/// A running program, such as a server under test, that is killed when this is dropped or when our
/// process ends in any way. A child left running would keep its namespace alive.
#[derive(Debug)]
pub struct Background {
    child: Child,
    _keep_parent_thread: mpsc::Sender<()>,
}

impl Background {
    /// Starts `command`, which usually comes from [`Namespace::command`](crate::Namespace::command).
    pub fn start(mut command: Command) -> io::Result<Self> {
        sys::die_with_parent(&mut command);
        let doing = format!("starting {:?}", command.get_program());
        let (started, outcome) = mpsc::channel();
        let (keep, dropped) = mpsc::channel();
        // For the kernel, a child's parent is the thread that started it. Ours might end too soon.
        thread::Builder::new().spawn(move || {
            let _ = started.send(command.spawn());
            drop(command);
            let _ = dropped.recv();
        })?;
        let child = outcome
            .recv()
            .map_err(io::Error::other)?
            .map_err(|error| context(doing, error))?;
        Ok(Self {
            child,
            _keep_parent_thread: keep,
        })
    }
}

impl Deref for Background {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.child
    }
}

impl DerefMut for Background {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.child
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
