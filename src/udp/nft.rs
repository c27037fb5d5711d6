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
    feed(&["--json"], &format!(r#"{{"nftables":[{}]}}"#, commands.join(",")))
}

/// The same for commands in nft's own language.
pub fn run_script(script: &str) -> Result<()> {
    feed(&[], script)
}

fn feed(options: &[&str], text: &str) -> Result<()> {
    // Unlike a pipe, a file cannot fill up while nft is writing its complaints.
    let mut input = File::from(memfd_create("nft", MemfdFlags::CLOEXEC)?);
    input.write_all(text.as_bytes())?;
    input.rewind()?;
    let output = Command::new("nft").args(options).args(["--file", "-"]).stdin(input).output();
    let output = output.context("cannot run nft, which UDP listeners need; install the nftables package")?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    let first = complaints.lines().find(|line| !line.is_empty()).unwrap_or_default();
    ensure!(output.status.success(), "nft refused the UDP rules ({}): {first}", output.status);
    Ok(())
}
