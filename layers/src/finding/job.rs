//! What the processes of one `ibvrs run --check` share with it: a page of counts, and a socket for reports.
//!
//! The counts decide the exit status. They are mapped early and only stored to, so they outlast a crash, `_exit`,
//! `setuid`, and a lack of descriptors.

use std::{
    ffi::OsStr,
    io::{self, Read, Write},
    net::Shutdown,
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, net::UnixStream},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use nix::sys::socket::{MsgFlags, send};

use super::{Frame, Id};
use crate::shared::{self, Mapped, U32, U64, records};

/// How long a process waits for its report to be printed. The first may need a large file's debug information.
const PATIENCE: Duration = Duration::from_secs(2);

records! {
    struct Counts {
        counts: [U64; Id::ALL.len()],
        is_suppressed: [U32; Id::ALL.len()],
    }
}

/// One run of the checker.
pub struct Job {
    counts: Mapped<Counts>,
    socket: PathBuf,
}

impl Job {
    /// Starts one in an empty folder.
    pub fn create(folder: &Path, suppressed: &[Id]) -> io::Result<Self> {
        let job = Self::with(Mapped::create(&shared::create(&folder.join("counts"))?)?, folder);
        suppressed.iter().for_each(|&id| job.counts.is_suppressed[id as usize].set(true));
        Ok(job)
    }

    pub(super) fn join(folder: &Path) -> io::Result<Self> {
        Ok(Self::with(Mapped::open(&shared::open(&folder.join("counts"))?)?, folder))
    }

    fn with(counts: Mapped<Counts>, folder: &Path) -> Self {
        Self { counts, socket: folder.join("findings") }
    }

    /// Where its maker listens. Each connection brings one [`Report`], and is closed when that is printed.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// How often this has been found.
    pub fn count(&self, id: Id) -> u64 {
        self.counts.counts[id as usize].get()
    }

    /// Counts a finding, and returns whether it is wanted.
    pub(super) fn note(&self, id: Id) -> bool {
        self.counts.is_suppressed[id as usize].get() == 0
            && self.counts.counts[id as usize].add(1) != 0
    }

    pub(super) fn send(&self, report: &Report) -> io::Result<()> {
        let (mut stream, message) = (UnixStream::connect(&self.socket)?, report.encode());
        // It fits the socket's buffer. A plain write could raise `SIGPIPE`.
        send(stream.as_raw_fd(), &message, MsgFlags::MSG_NOSIGNAL)?;
        stream.shutdown(Shutdown::Write)?;
        let _ = stream.set_read_timeout(Some(PATIENCE)).and_then(|()| stream.read(&mut [0]));
        Ok(())
    }
}

/// A finding, as it leaves its process.
#[derive(Debug, PartialEq)]
pub struct Report {
    /// Its kind.
    pub id: Id,
    /// The process.
    pub pid: u32,
    /// The objects and the values.
    pub message: String,
    /// Call sites, each after the words that introduce it.
    pub sites: Vec<(String, Vec<Frame>)>,
}

impl Report {
    /// Fields that each end with a zero.
    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let _ = write!(bytes, "{}\0{}\0{}\0", self.id.name(), self.pid, self.message);
        for (role, frames) in &self.sites {
            let _ = write!(bytes, "{role}\0{}\0", frames.len());
            for Frame { file, address } in frames {
                bytes.extend(file.as_os_str().as_bytes());
                let _ = write!(bytes, "\0{address}\0");
            }
        }
        bytes
    }

    /// What a process has sent.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        fn parse<T: std::str::FromStr>(field: Option<&[u8]>) -> Option<T> {
            str::from_utf8(field?).ok()?.parse().ok()
        }

        let mut fields = bytes.strip_suffix(&[0])?.split(|&byte| byte == 0);
        let id = Id::named(&parse::<String>(fields.next())?)?;
        let mut report = Self {
            id,
            pid: parse(fields.next())?,
            message: parse(fields.next())?,
            sites: Vec::new(),
        };
        while let Some(role) = parse(fields.next()) {
            let frames = (0..parse::<usize>(fields.next())?).map(|_| {
                let file = OsStr::from_bytes(fields.next()?).into();
                Some(Frame { file, address: parse(fields.next())? })
            });
            report.sites.push((role, frames.collect::<Option<_>>()?));
        }
        Some(report)
    }

    /// The line that follows `ibvrs: `. `name` gives the calls that some frames stand for, innermost first.
    pub fn line(&self, mut name: impl FnMut(&[Frame]) -> Vec<String>) -> String {
        let Self { id, pid, message, sites } = self;
        let sites = sites.iter().filter(|(_, frames)| !frames.is_empty());
        let sites = String::from_iter(
            sites.map(|(role, frames)| format!("; {role} {}", name(frames).join(" < "))),
        );
        let line = format!(
            "{}: {}: {message}. Fix: {}. [pid {pid}{sites}]",
            id.severity(),
            id.name(),
            id.fix()
        );
        line.replace(char::is_control, "?")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_arrives_whole_and_prints_as_one_line() {
        let frame =
            Frame { file: OsStr::from_bytes(b"/opt/a\n\x1b\xff.so").into(), address: 0x1234 };
        let sites = vec![("at".into(), vec![frame.clone(), frame]), ("made at".into(), Vec::new())];
        let report = Report { id: Id::Leak, pid: 7, message: "1 PD".into(), sites };
        let bytes = report.encode();
        assert_eq!(Report::decode(&bytes).as_ref(), Some(&report));
        assert!(
            (0..bytes.len()).all(|end| Report::decode(&bytes[..end]).as_ref() != Some(&report))
        );

        let line = report.line(|frames| frames.iter().map(Frame::to_string).collect());
        assert!(
            line.starts_with("warning: leak: 1 PD. Fix: ") && !line.contains(char::is_control),
            "{line}"
        );
    }
}
