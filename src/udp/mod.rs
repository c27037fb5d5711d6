//! UDP forwarding in the kernel.
