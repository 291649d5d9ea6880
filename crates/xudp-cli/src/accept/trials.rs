//! Round trips in the ways that real programs use: a wildcard address, behind the host's rules, and
//! under `xudp run`.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use anyhow::Result;
use xudp::{Builder, Firewall, Mode, Path, ReasonKind, Stats, Transport};

use super::checks::Check;
use super::control::Control;
use super::preloaded::{Preloaded, Role};
use crate::link::wildcard_for;
use crate::rr::{self, Plan, Served, Wildcard};
use crate::threads::{self, alongside};

/// How soon an idle server notices that its turn is over.
pub(super) const WAIT: Duration = Duration::from_millis(50);

/// Both hosts go through the same calls.
pub(super) struct Trials<'a, 'b> {
    pub control: &'a mut Control<'b>,
    pub builder: &'a Builder,
    pub cpu: Option<usize>,
    pub stop: &'a AtomicBool,
    /// How long the other host may take for one trial.
    pub patience: Duration,
    /// The listening host's address.
    pub server: SocketAddr,
    /// This host's.
    pub local: IpAddr,
    /// What to send, on the driving host.
    pub plan: Option<Plan>,
    pub expected: Transport,
}

struct Exchange {
    path: Path,
    stats: Stats,
    /// On the driving host.
    round_trips: Option<Check>,
    /// Whether a rule on either host may do anything to the datagrams.
    is_filtered: bool,
}

impl Trials<'_, '_> {
    pub fn wildcard(&mut self) -> Result<Check> {
        let exchange = self.exchange(self.builder.clone(), wildcard_for(self.server))?;
        let parts = [
            Check::path(&exchange.path, self.expected),
            Check::mostly_fast(&exchange.stats),
        ];
        let parts = exchange.round_trips.into_iter().chain(parts);
        Ok(Check::all("wildcard", parts))
    }

    /// It respects the rules even if the other runs bypass them.
    pub fn firewall(&mut self, has_rules: bool) -> Result<Check> {
        let builder = self.builder.clone().firewall(Firewall::Respect);
        let mut exchange = self.exchange(builder, self.local)?;
        if let Some(round_trips) = &mut exchange.round_trips {
            round_trips.passed |= exchange.is_filtered;
        }
        let verdict = Check::verdict(has_rules, &exchange.path, &exchange.stats);
        let parts = [verdict].into_iter().chain(exchange.round_trips);
        Ok(Check::all("firewall", parts))
    }

    /// This process must have closed `interface`. `variables` are the settings of xudp's sockets.
    pub fn preloaded(&mut self, interface: &str, variables: &[(&str, String)]) -> Result<Check> {
        let role = match self.plan {
            Some(plan) => Role::Client(self.local, plan),
            None => Role::Server,
        };
        let mut program = Preloaded::start(interface, variables, self.server, role)?;
        // Its attach may have dropped the link, which is back once this has crossed it.
        self.control.meet(true, self.patience)?;
        if self.plan.is_none() {
            self.control.expect("done", self.patience)?;
        }
        let check = program.finish(self.expected);
        if self.plan.is_some() {
            self.control.send(&"done".into())?;
        }
        check
    }

    fn exchange(&mut self, mut builder: Builder, ip: IpAddr) -> Result<Exchange> {
        // The checks say more than a failed bind would.
        if xudp::operator::mode(&builder)? != Mode::Kernel {
            builder = builder.mode(Mode::Auto);
        }
        let mut socket = match self.plan {
            Some(_) => crate::link::connect(&builder, self.scoped(ip, 0), self.server)?,
            None => builder.bind(self.scoped(ip, self.server.port()))?,
        };
        let kind = socket.path().reason().map(xudp::Reason::kind);
        let is_filtered = kind == Some(ReasonKind::Firewall);
        let is_filtered = self.control.meet(is_filtered, self.patience)? || is_filtered;
        let round_trips = match &self.plan {
            Some(plan) => {
                let run = || rr::run(&mut socket, plan, self.stop, &AtomicU64::new(0));
                let outcome = threads::pinned(self.cpu, run);
                self.control.send(&"done".into())?;
                Some(Check::round_trips_or_failure(outcome, plan.request_size))
            }
            None => {
                let (mut server, cpu) = (Wildcard(socket.try_clone()?), self.cpu);
                let answer = |over: &AtomicBool| {
                    let serve = || {
                        Ok(rr::serve(
                            &mut server,
                            None,
                            WAIT,
                            over,
                            &Served::default(),
                        )?)
                    };
                    threads::pinned(cpu, serve)
                };
                alongside(answer, || self.control.expect("done", self.patience))?;
                None
            }
        };
        Ok(Exchange {
            path: socket.path(),
            stats: socket.stats(),
            round_trips,
            is_filtered,
        })
    }

    /// With the scope of a link-local server.
    fn scoped(&self, ip: IpAddr, port: u16) -> SocketAddr {
        let mut address = self.server;
        address.set_ip(ip);
        address.set_port(port);
        address
    }
}
