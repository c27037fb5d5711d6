//! Reading, checking and ordering certificates.
