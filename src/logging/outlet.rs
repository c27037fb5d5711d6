//! The destinations. Any of their calls may block for ever.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use indicatif::{ProgressBar, WeakProgressBar};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";

pub trait Outlet: Send + 'static {
    /// Finds at the start what would keep every line from being written.
    fn check(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn write(&mut self, text: &str) -> io::Result<()>;
}

pub struct Journal(UnixDatagram);

impl Journal {
    pub fn new() -> io::Result<Self> {
        UnixDatagram::unbound().map(Self)
    }
}

impl Outlet for Journal {
    fn write(&mut self, text: &str) -> io::Result<()> {
        self.0.send_to(text.as_bytes(), JOURNAL_SOCKET).map(drop)
    }
}

pub struct LogFile {
    path: PathBuf,
    open: Option<(File, Metadata)>,
    /// A full disk took only the start of the last line.
    is_torn: bool,
}

impl LogFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, open: None, is_torn: false }
    }

    /// The file that has the name now, so that logrotate may move it without a signal.
    fn current(&mut self) -> io::Result<&File> {
        let is_named = |(_, ours): &(File, Metadata)| {
            fs::metadata(&self.path).is_ok_and(|named| (named.dev(), named.ino()) == (ours.dev(), ours.ino()))
        };
        let open = match self.open.take().filter(is_named) {
            Some(open) => open,
            None => {
                let file = File::options().create(true).append(true).mode(0o640).open(&self.path)?;
                self.is_torn = false;
                file.metadata().map(|metadata| (file, metadata))?
            }
        };
        Ok(&self.open.insert(open).0)
    }
}

impl Outlet for LogFile {
    fn check(&mut self) -> io::Result<()> {
        self.current().map(drop)
    }

    fn write(&mut self, text: &str) -> io::Result<()> {
        if self.is_torn {
            self.current()?.write_all(b"\n")?;
        }
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            self.is_torn = rest.len() < text.len();
            match self.current()?.write(rest) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => rest = &rest[written..],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.is_torn = false;
        Ok(())
    }
}

static PROGRESS: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Keeps lines on standard error from running into this progress bar, for as long as it exists.
pub fn write_above(bar: &ProgressBar) {
    *PROGRESS.lock() = Some(bar.downgrade());
}

pub struct Stderr;

impl Outlet for Stderr {
    fn write(&mut self, text: &str) -> io::Result<()> {
        let write = || Self.write_all(text.as_bytes());
        let bar = PROGRESS.lock().as_ref().and_then(WeakProgressBar::upgrade);
        bar.map_or_else(write, |bar| bar.suspend(write))
    }
}

/// It waits even if another process that shares the descriptor has made it non-blocking.
impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match rustix::io::write(io::stderr(), bytes) {
                Err(rustix::io::Errno::AGAIN) => poll(&mut [PollFd::new(&io::stderr(), PollFlags::OUT)], None)?,
                written => return Ok(written?),
            };
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
