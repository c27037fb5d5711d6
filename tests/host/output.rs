//! Logs and scrapes that nobody reads hold up nothing.
