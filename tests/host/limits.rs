//! Large and truncated input: served within bounds, or refused.
