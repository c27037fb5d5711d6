//! Starting, watching, finding and confining processes. Knows nothing of haproxy or load balancers.

mod census;
mod launch;
mod process;
mod scope;

pub use census::{Sighting, census};
pub use launch::{Launcher, await_launchers, close_inherited_descriptors_on_exec, find_program};
pub use process::{Process, Task};
pub use scope::{Limits, Systemd, is_in_scope, scope_name};
