//! The acceptance run of two hosts: doctor, UDP_RR, floods and then the `trials`, with the path and the
//! losses checked.
//!
//! One host listens and the other drives. At the end they swap their parts, so each has the whole
//! report and the same verdict.

mod checks;
mod control;
mod preloaded;
mod trials;

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xudp::{Builder, Counter, Firewall, Interface, Transport, UdpSocket};
use xudp_host::{Host, Link};

pub use checks::Check;
use checks::TRIAL_SIZE;
use control::Control;
pub use preloaded::plain;
use trials::Trials;

use crate::flood::{Flow, Sink, Step, frame_overhead};
use crate::rr::{self, Plan};
use crate::system::System;
use crate::threads::{self, alongside};
use crate::tune::Goal;
use crate::{console, doctor, json, link};

/// Several, so that RSS can spread them.
const FLOWS: usize = 4;
const RR_SIZES: [usize; 2] = [1, 1400];

/// What the driving host sends.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// The length of each of the ten runs.
    pub duration: Duration,
    /// The most requests or datagrams of each.
    pub count: u64,
    /// The datagrams a second of the paced floods.
    pub rate: f64,
    /// The percentage of those that may be lost.
    pub max_loss: f64,
}

/// One host's side of a run.
pub struct Run<'a> {
    /// The listening host's address. It uses that port for TCP and UDP, and the next for UDP.
    pub address: SocketAddr,
    /// Makes the sockets.
    pub builder: Builder,
    /// The same settings as variables, for `xudp run`. `None` in a build without it.
    pub variables: Option<Vec<(&'static str, String)>>,
    /// Whether those ask for steering.
    pub steering: bool,
    /// Where the UDP_RR thread and the flood's sender run.
    pub cpu: Option<usize>,
    /// How long to wait for the other host, and for a reply.
    pub patience: Duration,
    /// Raised by Ctrl-C.
    pub stop: &'a AtomicBool,
}

/// This host's end of the link.
struct End {
    ip: IpAddr,
    link: Link,
    /// What the doctor expects.
    transport: Transport,
    /// Whether the host has any rule or other policy on packets.
    has_rules: bool,
}

/// What one host has found so far.
#[derive(Debug)]
struct Part {
    checks: Vec<Check>,
    facts: Value,
}

impl Part {
    fn add(&mut self, check: Check) {
        // A failure to print shows again with the verdict.
        let _ = console::print(line(check.passed, check.check, &check.text));
        self.checks.push(check);
    }

    fn to_json(&self) -> Value {
        let mut part = self.facts.clone();
        part["passed"] = self.checks.iter().all(|check| check.passed).into();
        part["checks"] = json!(self.checks);
        part
    }
}

fn line(passed: bool, check: &str, text: &str) -> String {
    let line = format!(
        "{}  {check:<11}  {text}",
        if passed { "pass" } else { "FAIL" }
    );
    console::printable(&line)
}

impl Run<'_> {
    /// Drives with `load`, or listens without. A run that breaks off gives a report too.
    pub fn report(&self, load: Option<Load>) -> Value {
        let system = System::real();
        let mut part = Part {
            checks: Vec::new(),
            facts: json!({
                "host": system.read("/proc/sys/kernel/hostname"),
                "kernel": system.read("/proc/sys/kernel/osrelease"),
                "xudp": env!("CARGO_PKG_VERSION"),
            }),
        };
        let outcome = match load {
            Some(load) => self.drive(load, &mut part),
            None => self.listen(&mut part),
        };
        let other = outcome.unwrap_or_else(|error| {
            part.add(Check::new("completed", false, format!("{error:#}")));
            Value::Null
        });
        if let Some(checks) = other["checks"].as_array() {
            let _ = console::print("\nThe other host:");
            for check in checks {
                let text = |key: &str| check[key].as_str().unwrap_or_default();
                let _ = console::print(line(check["passed"] == true, text("check"), text("text")));
            }
        }
        let ours = part.to_json();
        let passed = ours["passed"] == true && other["passed"] == true;
        let (driver, listener) = if load.is_some() {
            (ours, other)
        } else {
            (other, ours)
        };
        let body = json!({ "passed": passed, "address": self.address.to_string(), "client": driver, "listener": listener });
        json::document("accept", body)
    }

    fn sink_address(&self) -> SocketAddr {
        let mut address = self.address;
        address.set_port(address.port().saturating_add(1));
        address
    }

    fn bind(&self, address: SocketAddr) -> Result<UdpSocket> {
        self.builder
            .clone()
            .bind(address)
            .with_context(|| format!("cannot bind {address}"))
    }

    /// Examines the interface that has the address. It must come first, as our own bind is in its way.
    fn examine(&self, local: SocketAddr, part: &mut Part) -> Result<End> {
        let snapshot = Host::open()?.snapshot();
        let address = snapshot
            .addresses()
            .iter()
            .find(|address| address.ip == local.ip());
        let link = address.and_then(|address| snapshot.link(address.interface));
        let link = link.with_context(|| {
            format!(
                "{} is not an address of this host; use the NIC's",
                local.ip()
            )
        })?;
        let port = Some(local.port()).filter(|&port| port != 0);
        // The doctor judges the rules for a server. A client's are judged once it is connected.
        let builder = match port {
            Some(_) => self.builder.clone(),
            None => self.builder.clone().firewall(Firewall::Bypass),
        };
        let mut diagnoses = doctor::examine(&link.name, port, &builder, Goal::Latency)?;
        for diagnosis in diagnoses.iter_mut().filter(|_| port.is_none()) {
            diagnosis.findings.retain(|one| one.check != "firewall");
        }
        for diagnosis in &diagnoses {
            console::print(format_args!("{diagnosis}\n"))?;
            part.add(Check::doctor(diagnosis));
        }
        let first = diagnoses.first().context("the interface has no NIC")?;
        part.facts["doctor"] = first.to_json();
        let nic = xudp::operator::find_nic(first.member.as_ref().unwrap_or(&link.name));
        part.facts["nic_driver"] = json!(nic.ok().and_then(|nic| nic.driver));
        let respectful = self.builder.clone().firewall(Firewall::Respect);
        let surveys = xudp::operator::survey(&link.name, self.address.port(), &respectful)?;
        Ok(End {
            ip: local.ip(),
            link: link.clone(),
            transport: first.transport,
            has_rules: (surveys.iter())
                .any(|survey| survey.firewall.is_err() || survey.firewall_notes.is_some()),
        })
    }

    /// With a `plan` on the driving host. No socket may be left, as `xudp run` needs the interface.
    fn run_trials(
        &self,
        control: &mut Control<'_>,
        end: &End,
        plan: Option<Plan>,
        patience: Duration,
        part: &mut Part,
    ) -> Result<()> {
        let mut trials = Trials {
            control,
            builder: &self.builder,
            cpu: self.cpu,
            stop: self.stop,
            patience,
            server: self.address,
            local: (end.ip, &end.link.name),
            plan,
            expected: end.transport,
        };
        part.add(trials.wildcard(self.steering && self.address.is_ipv4())?);
        part.add(trials.firewall(end.has_rules)?);
        let other_lacks_it = trials.control.swap(self.variables.is_none(), patience)?;
        let Some(variables) = self.variables.as_ref().filter(|_| !other_lacks_it) else {
            console::note("`xudp run` is NOT checked, as a host's build lacks it");
            return Ok(());
        };
        if part.facts["path"]["fast"] == true {
            Interface::open(&end.link.name)?.release();
        }
        part.add(trials.preloaded(variables)?);
        Ok(())
    }

    fn listen(&self, part: &mut Part) -> Result<Value> {
        let end = self.examine(self.address, part)?;
        let (socket, sink) = (
            self.bind(self.address)?,
            Sink::new(self.bind(self.sink_address())?)?,
        );
        let listener = TcpListener::bind(self.address)
            .with_context(|| format!("cannot listen on {}", self.address))?;
        console::note(format_args!(
            "Waiting for `xudp accept {}` on the other host",
            self.address
        ));
        let mut control = Control::accept(&listener, self.patience, self.stop)?;
        let seconds = control
            .receive(self.patience)?
            .as_f64()
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let phase = seconds
            .context("the other end is not `xudp accept`")?
            .saturating_add(self.patience);
        let phase = phase.min(Duration::from_secs(1 << 30));

        // One after the other, so that the sink's threads do not read the requests' queue.
        rr::serve_during(socket.try_clone()?, self.cpu, || {
            control.expect("floods", phase)
        })?;
        let overflow = || sink.socket().stats().get(Counter::ReceivedQueueFull);
        let before_full_floods = || {
            control.expect("full floods", phase)?;
            let paced = overflow();
            control.send(&"go on".into())?;
            control.expect("trials", phase).map(|()| paced)
        };
        let paced = alongside(|over| sink.run(&[], over, drop), before_full_floods)?;

        let stats = [socket.stats(), sink.socket().stats()];
        part.add(Check::path(&sink.socket().path(), end.transport));
        part.add(Check::fast_share(&stats, overflow() - paced));
        part.facts["path"] = json::path(&socket.path());
        part.facts["stats"] =
            json!({ "udp_rr": json::stats(&stats[0]), "flood": json::stats(&stats[1]) });
        drop((socket, sink));
        self.run_trials(&mut control, &end, None, phase, part)?;
        let other = control.receive(phase)?;
        control.send(&part.to_json()).map(|()| other)
    }

    fn drive(&self, load: Load, part: &mut Part) -> Result<Value> {
        let local = link::source_for(self.address)
            .with_context(|| format!("cannot reach {}", self.address))?;
        let end = self.examine(local, part)?;
        let connect = |peer| link::connect(&self.builder, local, peer);
        // The first bind may drop the link for a while, so it comes before the connection.
        let flow = |_| connect(self.sink_address()).map(Flow::xudp);
        let flows: Vec<Flow> = (0..FLOWS).map(flow).collect::<Result<_>>()?;
        let mut control = Control::connect(self.address, self.patience, self.stop)?;
        control.send(&(4.0 * load.duration.as_secs_f64()).into())?;

        let (mut stats, mut results) = (Vec::new(), Vec::new());
        let plan = |size| Plan {
            count: load.count,
            timeout: self.patience.min(load.duration),
            ..Plan::echo(size, load.duration)
        };
        for size in RR_SIZES.map(|size| size.min(end.link.mtu.saturating_sub(48).max(1) as usize)) {
            let (mut socket, plan) = (connect(self.address)?, plan(size));
            let outcome = rr::run_pinned(&mut socket, &plan, self.cpu, self.stop)?;
            part.add(Check::round_trips(&outcome, size));
            results.push(outcome.to_json(&plan));
            stats.push(socket.stats());
            part.facts["udp_rr"] = json!(results);
        }
        control.send(&"floods".into())?;

        let sizes = [
            frame_overhead(local.ip()) + 18,
            end.link.mtu.min(1500) as u16 + 18,
        ];
        let mut results = Vec::new();
        for (rate, frame_size) in [Some(load.rate), None]
            .into_iter()
            .flat_map(|rate| sizes.map(|size| (rate, size)))
        {
            if results.len() == sizes.len() {
                control.send(&"full floods".into())?;
                control.expect("go on", self.patience)?;
            }
            let step = Step {
                frame_size,
                duration: load.duration,
                count: load.count,
                rate,
            };
            let send = || crate::flood::send(&flows, &step, self.stop, &AtomicU64::new(0));
            let measured = threads::pinned(self.cpu, send)?;
            part.add(Check::flood(&measured, rate.map(|_| load.max_loss)));
            let mut result = measured.to_json();
            result["rate"] = json!(rate);
            results.push(result);
            part.facts["floods"] = json!(results);
        }
        anyhow::ensure!(!self.stop.load(Relaxed), "a signal came");
        let path = flows[0].socket().path();
        stats.extend(flows.iter().map(|flow| flow.socket().stats()));
        part.add(Check::path(&path, end.transport));
        part.add(Check::fast_share(&stats, 0));
        part.facts["path"] = json::path(&path);
        drop(flows);
        control.send(&"trials".into())?;
        let plan = Some(plan(TRIAL_SIZE));
        let patience = self.patience.saturating_add(2 * load.duration);
        self.run_trials(&mut control, &end, plan, patience, part)?;
        control.send(&part.to_json())?;
        control.receive(self.patience)
    }
}
