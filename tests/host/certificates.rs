//! Certificates as people really have them.
