//! Nothing is removed, or served twice, by accident.
