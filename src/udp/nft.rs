//! Runs `nft`, in the namespace of the calling thread.

use std::fs::File;
use std::io::{Seek, Write};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

/// Applies all of the commands, each a JSON object, or none.
pub fn run(commands: &[String]) -> Result<()> {
    if commands.is_empty() {
        return Ok(());
    }
    // Unlike a pipe, a file cannot fill up while nft is writing its complaints.
    let mut input = File::from(memfd_create("nft", MemfdFlags::CLOEXEC)?);
    write!(input, r#"{{"nftables":[{}]}}"#, commands.join(","))?;
    input.rewind()?;
    let output = Command::new("nft").args(["--json", "--file", "-"]).stdin(input).output();
    let output = output.context("cannot run nft, which UDP listeners need; install the nftables package")?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    let first = complaints.lines().find(|line| !line.is_empty()).unwrap_or_default();
    ensure!(output.status.success(), "nft refused the UDP rules ({}): {first}", output.status);
    Ok(())
}
