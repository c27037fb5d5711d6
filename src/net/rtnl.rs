//! Keeps the agent's threads from spinning on the kernel's one lock on all network devices.
//!
//! A netlink request sleeps until the lock is free. Some settings under `/proc/sys/net` instead start their system call
//! again and again, for as long as the lock's holder waits for a core. So those wait here for the agent's own requests.

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

static TURNS: RwLock<()> = RwLock::new(());

pub fn for_a_request() -> RwLockReadGuard<'static, ()> {
    TURNS.read()
}

pub fn for_a_setting() -> RwLockWriteGuard<'static, ()> {
    TURNS.write()
}
