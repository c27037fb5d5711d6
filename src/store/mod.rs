//! What must survive a restart: ownership, last good models and counters.

mod directory;
mod file;
mod ledger;
mod record;
mod socket;

pub use directory::StateDirectory;
#[cfg(test)]
pub use file::load;
pub use file::{
    Durability, Versioned, create_directory, load_or_default, remove_if_present, remove_tree, save, write_atomically,
};
pub use ledger::{Ledger, Reading};
pub use record::{Change, Leftover, Record};
pub use socket::socket_path;
