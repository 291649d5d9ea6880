//! A program that knows only the kernel's sockets, and its run under `xudp run`.
//!
//! The program is this command's hidden `plain` subcommand. It prints a line once it is ready. At a
//! line of input a server stops, and a client runs and prints its check. Both stop at the input's end.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xudp::Transport;

use super::checks::Check;
use super::control::persist;
use crate::console;
use crate::rr::{self, Plan, Socket};

const READY: &str = "ready";
/// How long the program has to end by itself once it is not wanted.
const GRACE: Duration = Duration::from_secs(5);

/// The program's one argument, as JSON.
#[derive(Deserialize, Serialize)]
pub(super) struct Orders {
    local: SocketAddr,
    client: Option<Requests>,
}

#[derive(Deserialize, Serialize)]
struct Requests {
    server: SocketAddr,
    size: usize,
    count: u64,
    duration: Duration,
    timeout: Duration,
}

impl Orders {
    pub fn server(local: SocketAddr) -> Self {
        Self {
            local,
            client: None,
        }
    }

    pub fn client(local: SocketAddr, server: SocketAddr, plan: &Plan) -> Self {
        let client = Some(Requests {
            server,
            size: plan.request_size,
            count: plan.count,
            duration: plan.duration,
            timeout: plan.timeout,
        });
        Self { local, client }
    }
}

/// The program itself.
pub fn plain(orders: &str, stop: &AtomicBool) -> Result<()> {
    let Orders { local, client } =
        serde_json::from_str(orders).context("only `xudp accept` runs this")?;
    let mut socket = UdpSocket::bind(local).with_context(|| format!("cannot bind {local}"))?;
    if let Some(requests) = &client {
        socket.connect(requests.server)?;
    }
    // A socket becomes fast at its first use.
    socket.set_wait(Duration::ZERO)?;
    socket.receive(&mut [0], |_| ())?;
    console::print(READY)?;
    let gets_a_line = || Ok(io::stdin().read_line(&mut String::new())? > 0);
    let Some(requests) = client else {
        return rr::serve_during(socket, None, gets_a_line).map(drop);
    };
    if !gets_a_line()? {
        return Ok(());
    }
    let plan = Plan {
        count: requests.count,
        timeout: requests.timeout,
        ..Plan::echo(requests.size, requests.duration)
    };
    let outcome = rr::run(&mut socket, &plan, stop, &AtomicU64::new(0));
    console::print(json!(Check::trial(&outcome)))
}

/// `xudp run` with the program.
pub(super) struct Preloaded<'a> {
    child: Child,
    lines: Receiver<String>,
    patience: Duration,
    stop: &'a AtomicBool,
}

impl<'a> Preloaded<'a> {
    /// Returns once the program is ready.
    pub fn start(
        interface: &str,
        variables: &[(&str, String)],
        orders: &Orders,
        patience: Duration,
        stop: &'a AtomicBool,
    ) -> Result<Self> {
        let xudp = std::env::current_exe().context("cannot find this command's file")?;
        let mut child = Command::new(&xudp)
            .args(["run", "--quiet", "--summary", "/dev/stdout"])
            .args([format!("--interface={interface}"), "--".into()])
            .arg(&xudp)
            .args(["plain", &json!(orders).to_string()])
            .envs(variables.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start `xudp run`")?;
        let output = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        let this = Self {
            child,
            lines,
            patience,
            stop,
        };
        let is_ready = this.next_line()?.is_some_and(|line| line == READY);
        ensure!(is_ready, "`xudp run` failed; see what it printed");
        Ok(this)
    }

    /// `None` at the end of its output.
    fn next_line(&self) -> Result<Option<String>> {
        let line = persist(self.patience, self.stop, || match self.lines.try_recv() {
            Err(TryRecvError::Empty) => Err(io::ErrorKind::WouldBlock.into()),
            line => Ok(line.ok()),
        });
        line.context("waiting for the program under `xudp run`")
    }

    /// Stops a server, or lets a client run.
    pub fn finish(mut self, expected: Transport) -> Result<Check> {
        let input = self.child.stdin.as_mut().expect("it is piped");
        writeln!(input).context("the program under `xudp run` has ended early")?;
        let lines = std::iter::from_fn(|| self.next_line().transpose());
        let text = lines.collect::<Result<String>>()?;
        let status = self.child.wait()?;
        ensure!(status.success(), "`xudp run` failed ({status})");
        let printed = serde_json::Deserializer::from_str(&text).into_iter::<Value>();
        let mut printed = printed.collect::<Result<Vec<_>, _>>()?;
        let summary = printed.pop().context("`xudp run` gave no summary")?;
        let round_trips = printed.pop().map(|check| {
            let text = check["text"].as_str().unwrap_or_default();
            Check::new("udp_rr", check["passed"] == true, text.into())
        });
        let socket = Check::preloaded(&summary["sockets"][0], expected);
        Ok(Check::all("run", round_trips.into_iter().chain(socket)))
    }
}

impl Drop for Preloaded<'_> {
    /// Killed, `xudp run` leaves its folder behind, so that comes last.
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = persist(GRACE, &AtomicBool::new(false), || {
            self.child
                .try_wait()?
                .ok_or(io::ErrorKind::WouldBlock.into())
        });
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
