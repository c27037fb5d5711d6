//! No disk, socket or client holds up the agent.
