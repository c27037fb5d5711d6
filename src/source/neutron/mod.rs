//! The LBaaS v2 agent.
