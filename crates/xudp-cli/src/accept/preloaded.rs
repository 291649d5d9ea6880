//! A program that knows only the kernel's sockets, and its run under `xudp run`.
//!
//! The program is this command's hidden `plain` subcommand. It prints a line once it is bound. At the
//! end of its input a server stops, and a client starts, and then prints its check.

use std::io::{self, BufRead, BufReader, Read};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xudp::Transport;

use super::checks::Check;
use crate::console;
use crate::rr::{self, Plan, Served};
use crate::threads::alongside;

pub(super) enum Role {
    Server,
    Client(IpAddr, Plan),
}

/// The program's one argument, as JSON.
#[derive(Deserialize, Serialize)]
struct Orders {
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

/// The program itself.
pub fn plain(orders: &str, stop: &AtomicBool) -> Result<()> {
    let Orders { local, client } =
        serde_json::from_str(orders).context("only `xudp accept` runs this")?;
    let mut socket = UdpSocket::bind(local).with_context(|| format!("cannot bind {local}"))?;
    console::print("bound")?;
    let end_of_input = || Ok(io::copy(&mut io::stdin(), &mut io::sink()).map(drop)?);
    let Some(requests) = client else {
        let (wait, served) = (Duration::from_millis(50), Served::default());
        let serve = |over: &AtomicBool| Ok(rr::serve(&mut socket, None, wait, over, &served)?);
        return alongside(serve, end_of_input);
    };
    end_of_input()?;
    socket.connect(requests.server)?;
    let plan = Plan {
        count: requests.count,
        timeout: requests.timeout,
        ..Plan::echo(requests.size, requests.duration)
    };
    let outcome = rr::run(&mut socket, &plan, stop, &AtomicU64::new(0));
    console::print(json!(Check::round_trips_or_failure(outcome, requests.size)))
}

/// `xudp run` with the program.
pub(super) struct Preloaded {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Preloaded {
    /// Returns once the program is bound.
    pub fn start(
        interface: &str,
        variables: &[(&str, String)],
        server: SocketAddr,
        role: Role,
    ) -> Result<Self> {
        let mut orders = Orders {
            local: server,
            client: None,
        };
        if let Role::Client(ip, plan) = role {
            orders.local.set_ip(ip);
            orders.local.set_port(0);
            orders.client = Some(Requests {
                server,
                size: plan.request_size,
                count: plan.count,
                duration: plan.duration,
                timeout: plan.timeout,
            });
        }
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
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (mut this, mut line) = (Self { child, output }, String::new());
        this.output.read_line(&mut line)?;
        ensure!(line == "bound\n", "`xudp run` failed; see what it printed");
        Ok(this)
    }

    /// Stops a server, or lets a client run.
    pub fn finish(&mut self, expected: Transport) -> Result<Check> {
        drop(self.child.stdin.take());
        let mut text = String::new();
        self.output.read_to_string(&mut text)?;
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

impl Drop for Preloaded {
    /// It ends by itself: a server at once, and a client after its run at the latest.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
