//! Starting an unmodified program with the preloaded library, and telling what became of its sockets.

mod folder;
mod interfaces;
#[cfg(feature = "timing")]
mod profile;
mod program;
mod summary;
mod supervise;

pub use folder::Folder;
pub use interfaces::{Interfaces, choose_interfaces};
#[cfg(feature = "timing")]
pub use profile::Profile;
pub use program::{Refusal, examine};
pub use summary::Summary;
pub use supervise::{Ending, supervise};
