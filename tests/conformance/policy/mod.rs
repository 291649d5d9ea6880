//! The host's packet policy holds, whether it came before the bind or after.
//!
//! Each mechanism is set up to harm *forbidden* datagrams, which are long and have the port
//! [`FORBIDDEN`] at the far end. The direction that it sees must take the twin, and the other must
//! stay fast. nftables and IPsec are in [`firewall`](crate::firewall).

mod cgroups;
mod inbound;
mod lab;
mod programs;
mod tc;

use xudp::{Counter, Firewall};
use xudp_testbed::bpf::FORBIDDEN;

use self::Direction::{Receive, Send};
use crate::harness::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Direction {
    Receive,
    Send,
}

const BOTH: &[Direction] = &[Receive, Send];

#[derive(Clone, Copy)]
struct Mechanism {
    /// What the reason must name.
    word: &'static str,
    /// The directions that must take the twin.
    holds: &'static [Direction],
    /// The directions and families in which forbidden datagrams come to harm.
    harms: (&'static [Direction], &'static [Family]),
}

impl Mechanism {
    const fn new(word: &'static str, holds: &'static [Direction]) -> Self {
        let harms = (holds, &[V4, V6] as &[_]);
        Self { word, holds, harms }
    }

    const fn harming(self, directions: &'static [Direction], families: &'static [Family]) -> Self {
        let harms = (directions, families);
        Self { harms, ..self }
    }

    fn counters(&self) -> (Counter, Counter) {
        let pick = |way, twin, fast| {
            if self.holds.contains(&way) {
                twin
            } else {
                fast
            }
        };
        (
            pick(Receive, ReceivedKernelOnly, ReceivedFast),
            pick(Send, SentKernelOnly, SentFast),
        )
    }
}

/// No mechanism.
const NONE: Mechanism = Mechanism::new("", &[]);

/// Takes a mechanism away again.
type Undo<'a> = Box<dyn FnOnce() + 'a>;

fn undo_by_dropping<'a>(value: impl Sized + 'a) -> Undo<'a> {
    Box::new(move || drop(value))
}

#[derive(Clone, Copy)]
enum Order {
    BeforeBind,
    AfterBind,
}

impl Order {
    fn play<'a>(self, run: &Run, mechanism: Mechanism, add: impl FnOnce() -> Undo<'a>) {
        match self {
            Self::BeforeBind => before_bind(run, mechanism, add),
            Self::AfterBind => after_bind(run, mechanism, add),
        }
    }
}

fn in_both_orders(scenario: impl Fn(&Run, Order) + Sync) {
    for order in [Order::BeforeBind, Order::AfterBind] {
        match xudp_testbed::in_lab() {
            true => compare_once_on_veth(|run| scenario(run, order)),
            false => compare_on_veth(|run| scenario(run, order)),
        }
    }
}

fn check(mechanism: Mechanism, add: impl Fn(&Run) -> Undo<'_> + Sync) {
    in_both_orders(|run, order| order.play(run, mechanism, || add(run)));
}

fn before_bind<'a>(run: &Run, mechanism: Mechanism, add: impl FnOnce() -> Undo<'a>) {
    let undo = add();
    for family in [V4, V6] {
        let socket = run.try_bind(run.ours(family), |_| {}).unwrap();
        obeys(run, &socket, family, mechanism);
    }
    bypasses(run);
    undo();
}

fn after_bind<'a>(run: &Run, mechanism: Mechanism, add: impl FnOnce() -> Undo<'a>) {
    let sockets = [V4, V6].map(|family| (family, run.socket(family)));
    let all_come_to_obey = |mechanism| {
        for (family, socket) in &sockets {
            comes_to_obey(run, socket, *family, mechanism);
        }
    };
    all_come_to_obey(NONE);
    let undo = add();
    all_come_to_obey(mechanism);
    bypasses(run);
    undo();
    all_come_to_obey(NONE);
}

/// It does not ask for the path first, as that would make xudp look.
#[track_caller]
fn comes_to_obey(run: &Run, socket: &Tested<'_>, family: Family, mechanism: Mechanism) {
    let (received, sent) = mechanism.counters();
    let frame = run.frame(family);
    wait_until("the datagrams to change their path", || {
        let (_, counts) = socket.counting(|| {
            run.inject(&frame);
            socket.transmit(&frame.payload, Some(socket.next().from))
        });
        counts.is_none_or(|counts| counts.contains(&(received, 1)) && counts.contains(&(sent, 1)))
    });
    obeys(run, socket, family, mechanism);
}

#[track_caller]
fn obeys(run: &Run, socket: &Tested<'_>, family: Family, mechanism: Mechanism) {
    if mechanism.holds.is_empty() {
        socket.is_fast();
    } else if let Some(path) = socket.path() {
        assert_eq!(path.is_fast(), mechanism.holds != BOTH, "{path}");
        let reason = path.reason().unwrap_or_else(|| panic!("no reason: {path}"));
        assert_eq!(reason.kind(), ReasonKind::Firewall, "{reason}");
        for word in [mechanism.word, "XUDP_FIREWALL=bypass"] {
            assert!(
                reason.to_string().contains(word),
                "no {word:?} in: {reason}"
            );
        }
    }
    let (received, sent) = mechanism.counters();
    socket.exchanges(family, received, sent);

    let (directions, families) = mechanism.harms;
    let harms = |direction| directions.contains(&direction) && families.contains(&family);
    let forbidden = forbidden(run, family).to_port(socket.local_addr().unwrap().port());
    let arrived = run.note(socket.sift(&[forbidden.bytes()]));
    let is_whole = matches!(&arrived[..], [one] if one.from == forbidden.from);
    assert_eq!(is_whole, !harms(Receive), "{arrived:?}");

    // A second datagram shows when the first can no longer come.
    let outcome = socket.send_to(&forbidden.payload, forbidden.from);
    run.note(outcome.map_err(|error| error.raw_os_error())).ok();
    socket.send_to(b"the end", run.theirs(family)).unwrap();
    let left = std::iter::repeat_with(|| run.capture())
        .take_while(|packet| packet.payload.0 != b"the end")
        .count();
    assert_eq!(run.note(left), usize::from(!harms(Send)));
}

fn forbidden(run: &Run, family: Family) -> Frame {
    let payload = vec![7; FORBIDDEN.into()];
    run.frame_with(family, payload).sent_by_port(FORBIDDEN)
}

/// A socket that may bypass the policy has forbidden datagrams on the fast path.
fn bypasses(run: &Run) {
    if !run.is_xudp() {
        return;
    }
    let address = with_port(run.ours(V4), PORT + 1);
    let socket = run.bind_with(address, |setup| setup.firewall = Firewall::Bypass);
    let frame = forbidden(run, V4).to_port(address.port());
    socket.carries(&[(ReceivedFast, 1), (SentFast, 1)], || {
        run.inject(&frame);
        assert_eq!(socket.next().from, frame.from);
        socket.transmit(&frame.payload, Some(frame.from)).unwrap();
    });
}

/// Runs `tc` on our host. `IF` stands for the interface, and `DROP` for a classifier that drops
/// long packets.
#[track_caller]
fn tc(run: &Run, arguments: &str) {
    let program = xudp_testbed::bpf::classic_forbidding();
    let words = arguments.split(' ').flat_map(|word| match word {
        "IF" => vec![run.a.interface.as_str()],
        "DROP" => vec!["bpf", "direct-action", "bytecode", &program],
        word => vec![word],
    });
    let output = xudp_testbed::with_child(|| run.a.command("tc").args(words).output()).unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "tc {arguments}: {said}");
}

/// Runs the commands, and later the cure that xudp names in its reason.
fn check_tc(mechanism: Mechanism, commands: &[&str], cure: &'static str) {
    check(mechanism, |run| {
        commands.iter().for_each(|command| tc(run, command));
        Box::new(move || {
            let socket = run.try_bind(with_port(run.ours(V4), 0), |_| {}).unwrap();
            if let Some(path) = socket.path() {
                let command = format!("`tc {}`", cure.replace("IF", &run.a.interface));
                let reason = path.reason().unwrap().to_string();
                assert!(reason.contains(&command), "no {command} in: {reason}");
            }
            tc(run, cure);
        })
    });
}

/// A socket is fast after each of the steps, whether it was bound before or after.
fn stays_fast(run: &Run, steps: &[&dyn Fn()]) {
    let early = run.socket(V4);
    for step in steps {
        step();
        obeys(run, &early, V4, NONE);
        obeys(run, &run.bind(run.ours(V6)), V6, NONE);
    }
}
