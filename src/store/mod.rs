//! What must survive a restart: ownership, last good models and counters.

mod directory;
pub mod disk;
mod file;
mod ledger;
mod mode;
mod record;
mod socket;

pub use directory::{StateDirectory, drain_marker, mark_draining, run_directory};
#[cfg(test)]
pub use file::load;
pub use file::{
    Durability, Versioned, create_directory, load_or_default, remove_if_present, remove_tree, save, write_atomically,
};
pub use ledger::{Ledger, Reading};
pub use mode::check_mode;
pub use record::{Change, HealthChange, KnownMember, Leftover, RECORD, Record};
pub use socket::socket_path;
