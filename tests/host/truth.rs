//! What `status` and the log say is so.
