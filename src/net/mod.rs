//! Namespaces, ports, routes and announcements.
