//! Changing blobs. A `Draft` gathers a file's writes on the local disk, and every change, of content
//! or of names, then passes through one `Log`. The two modes differ only in whether the caller waits.

mod apply;
pub mod attributes;
mod content;
mod draft;
mod entry;
mod gather;
mod journal;
mod log;
mod move_folder;
mod plan;
mod queue;
mod record;
mod recovery;
mod sender;
mod spool;
mod stream;
mod ticket;

pub use apply::{Vacancy, probe_folder};
pub use content::{Content, Origin};
pub use draft::{Draft, Frozen, Relief};
pub use entry::{Action, Entry, Tracked, Urgency, ancestors, is_delta_commit, is_within};
pub use gather::limit_gathering;
pub use journal::Label;
pub use log::{Log, Observer};
pub use plan::SMALLEST_COPY;
pub use recovery::{IdleJournal, Mode, Parked};
pub use sender::{Sender, UploadMemory};
pub use ticket::Ticket;
