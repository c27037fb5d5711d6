//! The host and the other machines on its networks come to no harm.
