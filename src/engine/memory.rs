//! Gives the kernel back the memory that a cold start or a resync has used.

use std::sync::Arc;

use super::queue::Queue;

/// Thousands of waiting passes lie between what stays, and by itself glibc returns only the end of its heap.
pub async fn return_after_each_rush(queue: Arc<Queue>) {
    loop {
        queue.after_a_rush().await;
        // SAFETY: it takes a plain integer, touches only memory that is free, and may be called from any thread.
        #[cfg(target_env = "gnu")]
        tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) });
    }
}
