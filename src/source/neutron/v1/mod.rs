//! LBaaS v1, translated to and from the terms of v2.
//!
//! A pool is both a load balancer and its only pool, under one id. Its VIP is the port and the only listener.

pub mod calls;
pub mod cast;
pub mod device;
pub mod statuses;
pub mod takeover;
pub mod vip;
