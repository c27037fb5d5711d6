//! What must survive a restart: ownership, last good models and counters.

mod directory;
mod file;
mod ledger;
mod record;

pub use directory::StateDirectory;
#[cfg(test)]
pub use file::load;
pub use file::{Durability, Versioned, load_or_default, remove_if_present, save, write_atomically};
pub use ledger::{Ledger, Reading};
pub use record::{Change, Leftover, Record};
