//! Retry delays.
