//! Starting, watching, adopting and stopping processes.
