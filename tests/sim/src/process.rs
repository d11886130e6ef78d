//! Child processes that cannot outlive the simulator, and the ports that they listen on.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tokio::net::TcpSocket;

use crate::wait;

/// A running program, killed when this is dropped or this process dies, even by SIGKILL.
///
/// The program shares a process group with a shell that waits on a pipe from us and then kills the
/// group. Being apart from our group, it also misses a terminal's Ctrl-C, so we choose the order
/// in which things stop.
pub struct Process {
    child: Child,
    guard: Child,
    log: PathBuf,
}

impl Process {
    /// Starts the command, appending its output to `log`.
    pub fn spawn(command: &mut Command, log: impl Into<PathBuf>) -> Result<Self> {
        Self::spawn_with_stdout(command, log, None)
    }

    /// The same, but its standard output goes to `stdout` if that is given.
    pub fn spawn_with_stdout(
        command: &mut Command,
        log: impl Into<PathBuf>,
        stdout: Option<Stdio>,
    ) -> Result<Self> {
        let log = log.into();
        let output = File::options().create(true).append(true).open(&log);
        let output = output.with_context(|| format!("opening {}", log.display()))?;
        let mut guard = Command::new("/bin/sh")
            .args(["-c", "trap '' HUP; read -r _; kill -s KILL 0"])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .context("starting /bin/sh")?;
        let started = command
            .process_group(Pid::from_child(&guard).as_raw_pid())
            .stdin(Stdio::null())
            .stdout(stdout.unwrap_or(output.try_clone()?.into()))
            .stderr(output)
            .spawn();
        match started {
            Ok(child) => Ok(Self { child, guard, log }),
            Err(error) => {
                guard.wait()?;
                Err(error).with_context(|| format!("starting {:?}", command.get_program()))
            }
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// How the program ended, if it has.
    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Fails, quoting the end of the log, if the program has ended.
    pub fn ensure_running(&mut self) -> Result<()> {
        match self.exited() {
            None => Ok(()),
            Some(status) => bail!(
                "{} ends ({status}):\n{}",
                self.log.display(),
                tail(&self.log, 15)
            ),
        }
    }

    /// Does nothing once the program has ended, as its ID may then be another's.
    pub fn signal(&mut self, signal: Signal) {
        if self.exited().is_none() {
            let _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }

    /// SIGKILL; returns once the program is gone.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub async fn wait(&mut self, within: Duration) -> Result<ExitStatus> {
        wait::until_within(within, "the process to end", async || {
            self.exited().context("it still runs")
        })
        .await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        // Waiting closes the pipe, so the guard takes any grandchildren with it.
        let _ = self.guard.wait();
    }
}

/// The last lines of a log file.
pub fn tail(path: &Path, lines: usize) -> String {
    let text = String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
    let all: Vec<_> = text.lines().collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}

/// A loopback port, held for a child to listen on, across its restarts too.
///
/// The socket is bound with `SO_REUSEADDR` but never listens. Linux then gives the port to nobody
/// who asks for a free one, yet lets a server that names it listen there: Go's and Rust's
/// listeners set the same option.
pub struct Port {
    address: SocketAddr,
    _held: TcpSocket,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        Ok(Self {
            address: socket.local_addr()?,
            _held: socket,
        })
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }

    /// `127.0.0.1:port`.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}
