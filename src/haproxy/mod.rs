//! Everything that knows haproxy's languages.
