//! Running commands.

use std::process::{Command, Stdio};

/// A command that has ended.
#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The standard output of a command that succeeded.
    pub fn ok(self) -> Result<String, Self> {
        if self.code == Some(0) { Ok(self.stdout) } else { Err(self) }
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    let output =
        command.stdin(Stdio::null()).output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Finished { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

/// Runs a script, which stops at its first failing command.
pub fn try_sh(script: &str) -> Finished {
    run(Command::new("sh").args(["-ec", script]))
}

/// Runs a script that must succeed, and returns its output.
#[track_caller]
pub fn sh(script: &str) -> String {
    match try_sh(script).ok() {
        Ok(output) => output,
        Err(failed) => panic!("`{script}` ended with {:?}:\n{}{}", failed.code, failed.stdout, failed.stderr),
    }
}
