//! Load balancers in network namespaces. `docs/architecture.md` has the tour.

mod admin;
mod backoff;
mod certs;
mod cli;
mod digest;
mod engine;
mod haproxy;
mod health;
mod logging;
mod model;
mod net;
mod oslo;
mod settings;
mod small_map;
mod source;
mod store;
mod supervise;
mod task;
mod udp;
mod vrrp;

fn main() -> std::process::ExitCode {
    return_large_blocks_to_the_kernel();
    cli::main()
}

/// glibc otherwise raises its threshold after the first large block is freed, and keeps later ones for itself.
fn return_large_blocks_to_the_kernel() {
    // SAFETY: mallopt takes plain integers, and no other thread exists yet.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 * 1024);
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}
