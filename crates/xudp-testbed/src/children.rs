//! A child shares all descriptors of the process between fork and exec. So one test's tool can keep
//! a socket open, and on its port, after another test has closed it.

use std::sync::{Arc, Mutex, PoisonError};

/// Each is locked while its child may have our descriptors.
static CHILDREN: Mutex<Vec<Arc<Mutex<()>>>> = Mutex::new(Vec::new());

/// Does `work`, which starts a child and waits until it has ended or answered.
pub fn with_child<T>(work: impl FnOnce() -> T) -> T {
    let child = Arc::new(Mutex::new(()));
    let _running = child.lock();
    let mut children = CHILDREN.lock().unwrap_or_else(PoisonError::into_inner);
    children.retain(|other| Arc::strong_count(other) > 1);
    children.push(Arc::clone(&child));
    drop(children);
    work()
}

/// Waits for each [`with_child`] that has begun. What was closed before is then really closed.
pub fn wait_for_children() {
    let children = CHILDREN.lock().unwrap_or_else(PoisonError::into_inner);
    let begun = children.clone();
    drop(children);
    begun.iter().for_each(|child| drop(child.lock()));
}
