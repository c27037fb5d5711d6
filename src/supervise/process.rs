//! A handle on a process, child or not, that cannot be confused with a later holder of its pid.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::time::Duration;

use procfs::FromRead;
use procfs::process::{LimitValue, Stat, StatM};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, WaitId, WaitIdOptions, pidfd_getfd, pidfd_open, pidfd_send_signal, waitid,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

#[derive(Debug)]
pub struct Process {
    pid: u32,
    started: Duration,
    pidfd: AsyncFd<OwnedFd>,
}

impl Process {
    /// `None` if there is no such process.
    pub fn open(pid: u32) -> io::Result<Option<Self>> {
        let Some(raw) = i32::try_from(pid).ok().and_then(Pid::from_raw) else { return Ok(None) };
        let pidfd = match pidfd_open(raw, PidfdFlags::empty()) {
            // The last two: the number now belongs to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            opened => opened?,
        };
        // SAFETY: an `OwnedFd` stays open, under one number, for as long as the `AsyncFd` owns it.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
        // If it still runs after the reading, the reading was its own.
        let process = start_time(pid)?.map(|started| Self { pid, started, pidfd });
        Ok(process.filter(|process| !process.has_exited()))
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// When it started, counted from boot.
    pub fn started(&self) -> Duration {
        self.started
    }

    /// Up to a second too little.
    pub fn age(&self) -> Duration {
        let uptime = nix::sys::sysinfo::sysinfo().map_or(self.started, |system| system.uptime());
        // The kernel rounds it up to a whole second.
        uptime.saturating_sub(self.started + Duration::from_secs(1))
    }

    /// The same for every agent that finds this process, and different for every other process.
    pub fn name(&self) -> String {
        format!("{}@{}", self.pid, self.started.as_millis())
    }

    pub fn has_exited(&self) -> bool {
        let mut watched = [PollFd::new(&self.pidfd, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut watched, Some(&Timespec::default()))) == Ok(1)
    }

    pub async fn exited(&self) {
        // This fails only while the runtime shuts down, which says nothing of the process.
        if self.pidfd.readable().await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    /// The memory that is its alone, or 0 once it has gone.
    pub fn private_bytes(&self) -> u64 {
        let memory = StatM::from_file(format!("/proc/{}/statm", self.pid));
        memory.map_or(0, |pages| pages.resident.saturating_sub(pages.shared) * procfs::page_size())
    }

    /// The numbers of its open files. None once it has gone.
    pub fn descriptors(&self) -> io::Result<Vec<RawFd>> {
        match fs::read_dir(format!("/proc/{}/fd", self.pid)) {
            Err(_) if self.has_exited() => Ok(Vec::new()),
            listed => Ok(listed?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()),
        }
    }

    /// Whether a signal or a debugger has stopped it.
    pub fn is_stopped(&self) -> bool {
        Stat::from_file(format!("/proc/{}/stat", self.pid)).is_ok_and(|stat| matches!(stat.state, 'T' | 't'))
    }

    /// Whether it is still this parent's child, and neither is stopped.
    pub fn is_running_under(&self, parent: &Self) -> bool {
        let is_sound = |stat: Stat| stat.ppid.cast_unsigned() == parent.pid && !matches!(stat.state, 'T' | 't');
        Stat::from_file(format!("/proc/{}/stat", self.pid)).is_ok_and(is_sound) && !parent.is_stopped()
    }

    /// Whether every number that it may give a new file is taken.
    pub fn is_out_of_descriptors(&self) -> bool {
        let limits = procfs::process::Process::new(self.pid.cast_signed()).and_then(|process| process.limits());
        let Ok(LimitValue::Value(limit)) = limits.map(|limits| limits.max_open_files.soft_limit) else { return false };
        let usable = self.descriptors().unwrap_or_default().into_iter().filter(|number| (*number as u64) < limit);
        usable.count() as u64 >= limit
    }

    /// One of its open files, unless it has been closed.
    pub fn copy_of(&self, descriptor: RawFd) -> io::Result<Option<OwnedFd>> {
        match pidfd_getfd(&self.pidfd, descriptor, PidfdGetfdFlags::empty()) {
            Err(Errno::BADF | Errno::SRCH) => Ok(None),
            copied => Ok(Some(copied?)),
        }
    }

    /// Root may signal any process, so the only failure is that it has gone already.
    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.pidfd, signal);
    }

    /// Returns once its sockets are closed, or with an error if the kernel cannot end it.
    pub async fn kill(&self) -> anyhow::Result<()> {
        self.signal(Signal::KILL);
        let ended = tokio::time::timeout(Duration::from_secs(60), self.exited()).await;
        ended.map_err(|_| anyhow::anyhow!("process {} has outlived SIGKILL by a minute", self.pid))
    }
}

impl Drop for Process {
    /// Daemons are normally init's to reap, but in a container the agent may be init.
    fn drop(&mut self) {
        let _ = waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
    }
}

pub(super) fn start_time(pid: u32) -> io::Result<Option<Duration>> {
    let stat = match fs::read(format!("/proc/{pid}/stat")) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => return Ok(None),
        read => read?,
    };
    // The program's name, in parentheses, may hold anything. The start time is the 20th field after it.
    let stat = String::from_utf8_lossy(&stat);
    let ticks = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(19)?.parse().ok());
    // This interface counts hundredths of a second, whatever the kernel's own tick.
    Ok(ticks.map(|ticks: u64| Duration::from_millis(ticks * 10)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_process_is_known_by_one_name_until_it_is_killed() {
        let pid = std::process::Command::new("sleep").arg("600").spawn().unwrap().id();
        let process = Process::open(pid).unwrap().unwrap();
        assert_eq!(Process::open(pid).unwrap().unwrap().name(), process.name());
        assert!(!process.has_exited());
        process.kill().await.unwrap();
        assert!(process.has_exited());
        assert!(Process::open(pid).unwrap().is_none(), "a zombie is not a process to adopt");
    }
}
