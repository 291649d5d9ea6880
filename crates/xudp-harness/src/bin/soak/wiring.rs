//! The kinds of link between two hosts.

use anyhow::{Context, Result};
use xudp_testbed::{End, Namespace, Pair};

use crate::bans;

pub const QUEUES: u32 = 3;
const BOND: &str = "bond0";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A veth with [`QUEUES`]. The sender chooses the queue, so a flow that changes its path there
    /// may change its queue, and with that its order.
    Queues,
    /// A veth with one.
    Plain,
    /// Two of those, in an `active-backup` bond at each end.
    Bond,
}

pub struct Wiring {
    pub kind: Kind,
    /// The devices that have the addresses.
    pub ends: [End; 2],
    veths: Vec<Pair>,
}

impl Kind {
    /// Those that this kernel has.
    pub fn available() -> Result<Vec<Self>> {
        // The emulator cannot keep up with the control threads of more.
        if xudp_testbed::in_lab() {
            return Ok(vec![Self::Bond]);
        }
        match Namespace::new()?.ip(format!("link add {BOND} type bond")) {
            Err(error) if error.to_string().contains("Unknown device type") => {
                println!("NO FAILOVERS: this kernel has no bonds; the lab's has");
                Ok(vec![Self::Queues, Self::Plain])
            }
            made => Ok(made.map(|_| vec![Self::Queues, Self::Plain, Self::Bond])?),
        }
    }
}

impl Wiring {
    pub fn new(kind: Kind) -> Result<Self> {
        let queues = if kind == Kind::Queues { QUEUES } else { 1 };
        let builder = Pair::builder().queues(queues).static_neighbours(false);
        let mut veths = vec![builder.clone().build()?];
        let mut ends = [veths[0].a.clone(), veths[0].b.clone()];
        if kind == Kind::Bond {
            veths.push(builder.subnet(1).build_between(&ends[0], &ends[1])?);
            let [a, b] = &mut ends;
            bond(a, veths.iter().map(|pair| &pair.a))?;
            bond(b, veths.iter().map(|pair| &pair.b))?;
        }
        let wiring = Self { kind, ends, veths };
        for end in &wiring.ends {
            end.wait_until_ready()?;
            bans::prepare(end)?;
        }
        if kind == Kind::Bond {
            wiring.activate(&wiring.veths[0])?;
        }
        Ok(wiring)
    }

    /// Cuts the bonds' active member during `pause`. The other one stays active.
    pub fn fail_over(&self, pause: impl FnOnce()) -> Result<()> {
        let shown = self.ends[0].ip(format!("-details link show {BOND}"))?;
        let is_active = |pair: &Pair| shown.contains(&format!("active_slave {}", pair.a.interface));
        let active = self.veths.iter().position(is_active);
        let active = active.with_context(|| format!("no member is active: {shown}"))?;
        let cut = &self.veths[active].a;
        cut.ip(format!("link set {} down", cut.interface))?;
        pause();
        self.activate(&self.veths[1 - active])?;
        cut.ip(format!("link set {} up", cut.interface))?;
        Ok(())
    }

    /// The bonds choose by themselves, but a short cut may escape one of them.
    fn activate(&self, member: &Pair) -> Result<()> {
        crate::patiently("the bonds have that member up", || {
            let activate = |end: &End| {
                end.ip(format!(
                    "link set {BOND} type bond active_slave {}",
                    end.interface
                ))
            };
            Ok(activate(&member.a).and(activate(&member.b)).is_ok())
        })
    }
}

/// Moves `end`'s addresses to a bond of `members`.
fn bond<'a>(end: &mut End, members: impl Iterator<Item = &'a End>) -> Result<()> {
    let (mac, End { v4, v6, .. }) = (end.mac_text(), &*end);
    let mut commands = vec![format!(
        "link add {BOND} address {mac} type bond mode active-backup miimon 50"
    )];
    for End { interface, .. } in members {
        commands.push(format!("address flush dev {interface}"));
        commands.push(format!("link set {interface} down"));
        commands.push(format!("link set {interface} master {BOND}"));
    }
    commands.push(format!("address add {v4}/24 broadcast + dev {BOND}"));
    commands.push(format!("address add {v6}/64 dev {BOND} nodad"));
    commands.push(format!("link set {BOND} up"));
    end.ip_batch(&commands)?;
    end.interface = BOND.into();
    Ok(())
}
