//! UDP under load, and members that only the agent checks.
