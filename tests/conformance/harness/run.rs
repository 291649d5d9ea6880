//! One run of a scenario, and the comparison of two.

use std::fmt::Debug;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::ops::Deref;
use std::panic::Location;
use std::sync::Mutex;

use xudp_testbed::{Namespace, PairBuilder, require_privileges};

use super::socket::Kind;
use super::{Errno, Family, Link, PATIENCE, Pair, Setup, Tested, kernel, wait_until, with_port};

/// A scenario's world. It dereferences to the first [`Link`].
pub struct Run {
    kind: Kind,
    link: Link,
    transcript: Mutex<Vec<String>>,
}

/// Compares on a veth pair, or in the lab guest on its NICs.
pub fn compare(scenario: impl Fn(&Run) + Sync) {
    compare_on(Pair::builder(), scenario);
}

/// For scenarios that need frames to arrive unchanged, or our sends to keep their order across flows.
pub fn compare_on_veth(scenario: impl Fn(&Run) + Sync) {
    compare_on(Pair::builder().veth(), scenario);
}

pub fn compare_on(pair: PairBuilder, scenario: impl Fn(&Run) + Sync) {
    compare_rivals(Kind::RIVALS, pair, scenario);
}

/// For scenarios about a blocked thread, which an asynchronous socket does not have.
pub fn compare_blocking(scenario: impl Fn(&Run) + Sync) {
    compare_rivals(&[(Kind::Std, Kind::Xudp)], Pair::builder(), scenario);
}

/// Without the asynchronous sockets, for what is slow in the lab and no different for them.
pub fn compare_once_on_veth(scenario: impl Fn(&Run) + Sync) {
    compare_rivals(&[(Kind::Std, Kind::Xudp)], Pair::builder().veth(), scenario);
}

fn compare_rivals(rivals: &[(Kind, Kind)], pair: PairBuilder, scenario: impl Fn(&Run) + Sync) {
    require_privileges!();
    for &(reference, candidate) in rivals {
        let expected = Run::perform(reference, pair.clone(), &scenario);
        let actual = Run::perform(candidate, pair.clone(), &scenario);
        assert!(!expected.is_empty(), "the scenario noted nothing");
        let same = expected.iter().zip(&actual).take_while(|(a, b)| a == b);
        let at = same.count();
        assert!(
            expected == actual,
            "the transcripts differ at note {at}, after\n{}\n{reference:?}:\n{}\n{candidate:?}:\n{}",
            expected[at.saturating_sub(12)..at].join("\n"),
            expected.get(at).map_or("the end", String::as_str),
            actual.get(at).map_or("the end", String::as_str),
        );
    }
}

/// For what a kernel socket has no counterpart of.
pub fn on_xudp_alone(scenario: impl Fn(&Run) + Sync) {
    require_privileges!();
    for &(_, candidate) in Kind::RIVALS {
        Run::perform(candidate, Pair::builder(), &scenario);
    }
}

/// A port outlives a plain socket while another test's child is between fork and exec.
#[track_caller]
fn once_free<T>(bind: impl Fn() -> io::Result<T>) -> T {
    let mut outcome = bind();
    wait_until("the port to be free", || {
        let taken = matches!(&outcome, Err(e) if e.kind() == io::ErrorKind::AddrInUse);
        if taken {
            outcome = bind();
        }
        !taken
    });
    outcome.unwrap()
}

impl Run {
    fn perform(kind: Kind, pair: PairBuilder, scenario: &(impl Fn(&Run) + Sync)) -> Vec<String> {
        println!("running on {kind:?}");
        let run = Self {
            kind,
            link: Link::new(pair.build().unwrap()),
            transcript: Mutex::default(),
        };
        run.a.run(|| {
            if kind.is_xudp() && !run.is_veth() {
                run.sit_out_the_attach();
            }
            scenario(&run);
        });
        run.transcript.into_inner().unwrap()
    }

    /// Attaching bounces a NIC's link, which must not happen in the middle of a scenario.
    fn sit_out_the_attach(&self) {
        let interface = xudp::Interface::open(&self.a.interface).unwrap();
        self.a.wait_until_ready().unwrap();
        self.b.wait_until_ready().unwrap();
        wait_until("xudp to see the link", || {
            interface.path().reason().is_none()
        });
    }

    pub fn is_xudp(&self) -> bool {
        self.kind.is_xudp()
    }

    /// Adds `value` to the transcript, and hands it back.
    #[track_caller]
    pub fn note<T: Debug>(&self, value: T) -> T {
        // A NIC of the lab has another index in every run.
        let index = self.a.index;
        let line = format!("{}: {value:?}", Location::caller())
            .replace(&format!("%{index}]"), "%IF]")
            .replace(&format!("interface: Some({index})"), "interface: IF");
        self.transcript.lock().unwrap().push(line);
        value
    }

    /// Notes a result, which must be this error.
    #[track_caller]
    pub fn fails<T: Debug>(&self, result: io::Result<T>, expected: Errno) {
        let result = self.note(result);
        let code = result.as_ref().err().and_then(io::Error::raw_os_error);
        assert_eq!(code, Some(expected as i32), "{result:?} is not {expected}");
    }

    /// A link from our host to another new one.
    pub fn add_link(&self) -> Link {
        Link::new(Pair::between(&self.a, &Namespace::new().unwrap(), 1).unwrap())
    }

    /// A socket on our usual address.
    #[track_caller]
    pub fn socket(&self, family: Family) -> Tested<'_> {
        self.bind(self.ours(family))
    }

    /// Binds a socket that must get the fast path on the first link.
    #[track_caller]
    pub fn bind(&self, address: SocketAddr) -> Tested<'_> {
        self.bind_with(address, |_| {})
    }

    #[track_caller]
    pub fn bind_with(&self, address: SocketAddr, change: impl Fn(&mut Setup)) -> Tested<'_> {
        let socket = once_free(|| self.try_bind(address, &change));
        socket.is_fast();
        socket
    }

    /// Binds a socket, whatever path it gets.
    pub fn try_bind(
        &self,
        address: SocketAddr,
        change: impl Fn(&mut Setup),
    ) -> io::Result<Tested<'_>> {
        let mut setup = self.setup_for(address);
        change(&mut setup);
        let socket = self.kind.bind(address, &setup)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Tested::new(self, socket))
    }

    /// Hands a kernel socket over, as `from_std` does.
    pub fn adopt(&self, socket: UdpSocket) -> Tested<'_> {
        if socket.read_timeout().unwrap().is_none() {
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
        }
        let setup = self.setup_for(socket.local_addr().unwrap());
        Tested::new(self, self.kind.adopt(socket, &setup).unwrap())
    }

    /// Another program's kernel socket on our host.
    pub fn bystander(&self, address: SocketAddr, change: impl Fn(&mut Setup)) -> Tested<'_> {
        let mut setup = Setup::default();
        change(&mut setup);
        let socket = once_free(|| kernel::bind(address, &setup));
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Tested::new(self, std::sync::Arc::new(socket))
    }

    fn setup_for(&self, address: SocketAddr) -> Setup {
        let ip = address.ip().to_canonical();
        let mut setup = Setup::default();
        if ip.is_unspecified() || ip.is_multicast() {
            setup.interfaces.push(self.a.interface.clone());
        }
        setup
    }

    /// Returns when our host has dealt with the frames injected so far between the usual addresses.
    pub fn settle(&self, family: Family) {
        self.bind(with_port(self.ours(family), 0)).sift(&[]);
    }
}

impl Deref for Run {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}
