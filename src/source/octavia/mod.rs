//! The host agent of the Octavia provider.
