//! A rule guards what it appears to guard.
