//! Round trips in the ways that real programs use: a wildcard address, behind the host's rules, and
//! under `xudp run`.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Result;
use xudp::operator::{self, Choice};
use xudp::{Builder, Firewall, Mode, Path, Stats, Transport};

use super::checks::Check;
use super::control::Control;
use super::preloaded::{Orders, Preloaded};
use crate::link::{self, wildcard_for};
use crate::rr::{self, Outcome, Plan, Wildcard};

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
    /// This host's address, and its interface.
    pub local: (IpAddr, &'a str),
    /// What to send, on the driving host.
    pub plan: Option<Plan>,
    pub expected: Transport,
}

struct Exchange {
    path: Path,
    stats: Stats,
    /// On the driving host.
    outcome: Option<Result<Outcome>>,
}

impl Trials<'_, '_> {
    /// With `steered`, its port must have a queue of its own.
    pub fn wildcard(&mut self, steered: bool) -> Result<Check> {
        let mut builder = self.builder.clone().mode(self.mode()?);
        // The host's other NICs are not under test.
        if !matches!(operator::choice(&builder)?, Choice::Named(_)) {
            builder = builder.interface(self.local.1);
        }
        let exchange = self.exchange(&builder, wildcard_for(self.server))?;
        let mut parts = Vec::from_iter(exchange.outcome.as_ref().map(Check::trial));
        parts.push(Check::path(&exchange.path, self.expected));
        parts.extend(steered.then(|| Check::steering(&exchange.path)));
        parts.push(Check::mostly_fast(&exchange.stats));
        Ok(Check::all("wildcard", parts))
    }

    /// Kernel sockets show what the rules do. xudp's respect them even if the other runs do not.
    pub fn firewall(&mut self, has_rules: bool) -> Result<Check> {
        let builder = self.builder.clone().firewall(Firewall::Respect);
        let kernels = self.exchange(&builder.clone().mode(Mode::Kernel), self.local.0)?;
        let ours = self.exchange(&builder.mode(self.mode()?), self.local.0)?;
        let verdict = Check::verdict(has_rules, &ours.path, &ours.stats);
        let outcomes = ours.outcome.zip(kernels.outcome);
        let alike = outcomes.map(|(ours, kernels)| Check::alike(&ours, &kernels));
        Ok(Check::all("firewall", [verdict].into_iter().chain(alike)))
    }

    /// This process must have closed the interface. `variables` are the settings of xudp's sockets.
    pub fn preloaded(&mut self, variables: &[(&str, String)]) -> Result<Check> {
        let orders = match self.plan {
            Some(plan) => Orders::client(self.scoped(self.local.0, 0), self.server, &plan),
            None => Orders::server(self.server),
        };
        let mut variables = variables.to_vec();
        variables.push(("XUDP_MODE", self.mode()?.to_string()));
        let program = Preloaded::start(self.local.1, &variables, &orders, self.patience, self.stop);
        // Either attach may drop the link. Only the second meeting is sure to cross it afterwards.
        for _ in 0..2 {
            self.control.meet(self.patience)?;
        }
        if self.plan.is_none() {
            self.control.expect("done", self.patience)?;
        }
        let check = program.and_then(|program| program.finish(self.expected));
        if self.plan.is_some() {
            self.control.send(&"done".into())?;
        }
        Ok(check.unwrap_or_else(|error| Check::new("run", false, format!("{error:#}"))))
    }

    /// None that insists: the checks say more than a failed bind would.
    fn mode(&self) -> Result<Mode> {
        Ok(match operator::mode(self.builder)? {
            Mode::Kernel => Mode::Kernel,
            _ => Mode::Auto,
        })
    }

    fn exchange(&mut self, builder: &Builder, ip: IpAddr) -> Result<Exchange> {
        let mut socket = match self.plan {
            Some(_) => link::connect(builder, self.scoped(ip, 0), self.server)?,
            None => builder.bind(self.scoped(ip, self.server.port()))?,
        };
        self.control.meet(self.patience)?;
        let mut outcome = None;
        if let Some(plan) = &self.plan {
            outcome = Some(rr::run_pinned(&mut socket, plan, self.cpu, self.stop));
            self.control.send(&"done".into())?;
        } else {
            let done = || self.control.expect("done", self.patience);
            rr::serve_during(Wildcard(socket.try_clone()?), self.cpu, done)?;
        }
        Ok(Exchange {
            path: socket.path(),
            stats: socket.stats(),
            outcome,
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
