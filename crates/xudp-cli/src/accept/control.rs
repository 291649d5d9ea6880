//! The TCP connection over which the two hosts keep in step, with one JSON value to a line.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

const PAUSE: Duration = Duration::from_millis(100);
const LONGEST_LINE: u64 = 4 << 20;
const GREETING: &str = "xudp accept 2";

pub(super) struct Control<'a> {
    stream: BufReader<TcpStream>,
    stop: &'a AtomicBool,
}

/// Tries until it gets something, `patience` is over, or `stop` is raised.
pub(super) fn persist<T>(
    patience: Duration,
    stop: &AtomicBool,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + patience;
    loop {
        let began = Instant::now();
        match attempt() {
            Ok(outcome) => return Ok(outcome),
            Err(_) if stop.load(Relaxed) => bail!("a signal came"),
            Err(error) if Instant::now() < deadline => drop(error),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                bail!("nothing came in {patience:?}")
            }
            Err(error) => return Err(error.into()),
        }
        thread::sleep(PAUSE.saturating_sub(began.elapsed()));
    }
}

impl<'a> Control<'a> {
    pub fn accept(
        listener: &TcpListener,
        patience: Duration,
        stop: &'a AtomicBool,
    ) -> Result<Self> {
        listener.set_nonblocking(true)?;
        let (stream, _) =
            persist(patience, stop, || listener.accept()).context("waiting for the other host")?;
        Self::greet(stream, patience, stop)
    }

    pub fn connect(peer: SocketAddr, patience: Duration, stop: &'a AtomicBool) -> Result<Self> {
        let stream = persist(patience, stop, || {
            TcpStream::connect_timeout(&peer, 20 * PAUSE)
        });
        let cure =
            || format!("cannot connect to {peer}, where `xudp accept --listen {peer}` must run");
        Self::greet(stream.with_context(cure)?, patience, stop)
    }

    fn greet(stream: TcpStream, patience: Duration, stop: &'a AtomicBool) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PAUSE))?;
        stream.set_write_timeout(Some(patience))?;
        let mut this = Self {
            stream: BufReader::new(stream),
            stop,
        };
        this.send(&GREETING.into())?;
        this.expect(GREETING, patience).map(|()| this)
    }

    pub fn send(&mut self, value: &Value) -> Result<()> {
        let sent = self
            .stream
            .get_mut()
            .write_all(format!("{value}\n").as_bytes());
        sent.context("the other host has left")
    }

    pub fn receive(&mut self, patience: Duration) -> Result<Value> {
        let (mut line, mut stream) = (Vec::new(), self.stream.by_ref().take(LONGEST_LINE));
        let read = persist(patience, self.stop, || {
            match stream.read_until(b'\n', &mut line) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(error),
                _ => Ok(()),
            }
        });
        read.context("waiting for the other host")?;
        ensure!(
            line.ends_with(b"\n"),
            "the other host has left; see what it printed"
        );
        serde_json::from_slice(&line).context("the other end is not `xudp accept`")
    }

    /// Waits until the other host has come here too.
    pub fn meet(&mut self, patience: Duration) -> Result<()> {
        self.swap(true, patience).map(drop)
    }

    /// Gives the other host our flag, and waits for its own.
    pub fn swap(&mut self, flag: bool, patience: Duration) -> Result<bool> {
        ensure!(!self.stop.load(Relaxed), "a signal came");
        self.send(&flag.into())?;
        let theirs = self.receive(patience)?.as_bool();
        theirs.context("the other end is not this version's `xudp accept`")
    }

    pub fn expect(&mut self, word: &str, patience: Duration) -> Result<()> {
        ensure!(
            self.receive(patience)? == word,
            "the other end is not this version's `xudp accept`"
        );
        Ok(())
    }
}
