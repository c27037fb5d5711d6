//! Converges this host on what a source wants.
