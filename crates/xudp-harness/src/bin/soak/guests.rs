//! The other processes of the soak. They are this program again, with `--as ROLE`.

use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::path::Path;
use std::process::Stdio;
use std::{env, process, thread};

use anyhow::{Context, Result, bail};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use xudp::Mode;
use xudp_testbed::{Background, End};

pub const FLAG: &str = "--as";

/// Each prints its process id when it is ready, and ends with its input.
pub enum Role {
    /// Echoes on a kernel socket.
    Echo(SocketAddr),
    /// The same on a port that is in use, for one peer.
    Sharer(SocketAddr, SocketAddr),
    /// Holds the interface that has this address.
    Holder(SocketAddr),
}

pub struct Guest {
    process: Background,
    /// That of the program itself, also under `xudp run`.
    pub id: u32,
}

impl Guest {
    /// Starts it under `xudp run`, if that command is given.
    pub fn start(end: &End, role: Role, xudp: Option<&Path>) -> Result<Self> {
        let soak = env::current_exe()?;
        let mut command = end.command(xudp.unwrap_or(&soak));
        if xudp.is_some() {
            command.args(["run", "-i", &end.interface, "--"]).arg(soak);
        }
        let words = match role {
            Role::Echo(local) => format!("echo {local}"),
            Role::Sharer(local, peer) => format!("sharer {local} {peer}"),
            Role::Holder(local) => format!("holder {local}"),
        };
        command.arg(FLAG).args(words.split(' '));
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut process, mut line) = (Background::start(command)?, String::new());
        BufReader::new(process.stdout.take().expect("it is piped")).read_line(&mut line)?;
        let id = line.trim().parse();
        let id = id.with_context(|| format!("the {words} has not started"))?;
        Ok(Self { process, id })
    }

    pub fn kill(mut self) -> Result<()> {
        Ok(self.process.kill()?)
    }

    /// Lets it exit by itself.
    pub fn end(mut self) -> Result<()> {
        match self.process.wait()? {
            status if status.success() => Ok(()),
            status => bail!("a guest has failed ({status})"),
        }
    }
}

impl Drop for Guest {
    /// Killed, `xudp run` would leave its folder behind.
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}

/// The guest's own `main`, with the words after [`FLAG`].
pub fn play(words: &[String]) -> Result<()> {
    let addresses = words.iter().skip(1).map(|word| word.parse());
    let addresses = addresses.collect::<Result<Vec<SocketAddr>, _>>()?;
    let mut _held = None;
    match (words.first().map(String::as_str), &addresses[..]) {
        (Some("echo"), &[local]) => echo(UdpSocket::bind(local)?)?,
        (Some("sharer"), &[local, peer]) => {
            let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
            socket.set_reuse_address(true)?;
            // On the wildcard address, it gets none of the other socket's until it is connected.
            socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, local.port())).into())?;
            socket.connect(&peer.into())?;
            echo(socket.into())?;
        }
        (Some("holder"), &[local]) => {
            _held = Some(
                xudp::UdpSocket::builder()
                    .mode(Mode::Required)
                    .bind(local)?,
            );
        }
        _ => bail!("{words:?} is no role"),
    }
    println!("{}", process::id());
    Ok(io::copy(&mut io::stdin(), &mut io::sink()).map(drop)?)
}

fn echo(socket: UdpSocket) -> Result<()> {
    setsockopt(&socket, sockopt::RcvBufForce, &(1 << 20))?;
    thread::spawn(move || {
        let mut buffer = [0; 2048];
        loop {
            let (len, peer) = socket.recv_from(&mut buffer).expect("receiving");
            // A policy may refuse it. Any other failure shows as a missing reply.
            let _ = socket.send_to(&buffer[..len], peer);
        }
    });
    Ok(())
}
