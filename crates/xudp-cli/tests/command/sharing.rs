//! `xudp attach` and `xudp detach`, with real processes.

use std::fs;
use std::net::UdpSocket;
use std::process::Command;

use xudp_progs::{Dispatcher, Hook, Redirect};
use xudp_testbed::{End, PATIENCE, Pair, require_privileges, require_tool, wait_until};

use crate::support::*;

fn program_id(end: &End) -> Option<u32> {
    let state = end.run(|| xudp_progs::XdpState::of(end.index)).unwrap();
    state.program.map(|(id, _)| id)
}

fn pins() -> usize {
    let names = fs::read_dir("/sys/fs/bpf")
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    names
        .filter(|name| name.to_string_lossy().starts_with("xudp-"))
        .count()
}

fn run(end: &End, command: &str) -> String {
    text(&succeed(xudp_in(end, &format!("{command} {}", end.interface))).stdout)
}

fn serve(end: &End, port: u16, flags: &str) -> Running {
    Running::listening(end, &format!("serve {}:{port} {flags}", end.v4))
}

/// Has `count` requests answered, each from a new socket so that it follows `send_on_queue`.
fn ask(pair: &Pair, port: u16, count: usize) {
    for _ in 0..count {
        let client = pair.b.run(|| UdpSocket::bind((pair.b.v4, 0))).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.send_to(b"ping", (pair.a.v4, port)).unwrap();
        assert_eq!(client.recv(&mut [0; 8]).unwrap(), 4);
    }
}

/// Ends a server, and returns what came through AF_XDP and what came on another queue.
fn received(server: Running) -> [u64; 2] {
    let totals = server.totals();
    ["received_fast", "received_other_queue"].map(|name| totals["stats"][name].as_u64().unwrap())
}

#[test]
fn a_bridges_name_stands_for_its_uplink() {
    require_privileges!();
    with_bpffs(|| {
        let pair = Pair::builder().veth().build().unwrap();
        let (a, port) = (&pair.a, &pair.a.interface);
        let xudp = |arguments| text(&succeed(xudp_in(a, arguments)).stdout);
        a.ip(format!(
            "link add bridge0 address {} up type bridge",
            a.mac_text()
        ))
        .unwrap();
        assert!(complaint(xudp_in(a, "attach bridge0")).contains("no NIC under it"));
        a.ip(format!("address flush dev {port}")).unwrap();
        a.ip(format!("link set {port} master bridge0")).unwrap();
        a.ip(format!("address add {}/24 dev bridge0", a.v4))
            .unwrap();
        assert!(xudp("attach bridge0").starts_with(&format!("{port} has the resident")));

        // A guest comes, and the port stays the chosen one.
        let guest = Pair::between(a, &xudp_testbed::Namespace::new().unwrap(), 1).unwrap();
        a.ip(format!("link set {} master bridge0", guest.a.interface))
            .unwrap();
        wait_until("the bridge", || {
            a.ip("link show bridge0").unwrap().contains("state UP")
        });
        let doctor = text(&xudp_in(a, "doctor").output().unwrap().stdout);
        let headings: Vec<_> = doctor
            .lines()
            .filter(|line| line.contains(": expect "))
            .collect();
        assert_eq!(
            headings,
            [format!("bridge0 via {port}: expect AF_XDP copy, native")],
            "{doctor}"
        );

        // The server must know the peer from its start: a busy machine may answer many requests
        // before it hears of a new neighbour.
        let peer = pair.b.run(|| UdpSocket::bind((pair.b.v4, 9000))).unwrap();
        peer.set_nonblocking(true).unwrap();
        let greeter = a.run(|| UdpSocket::bind((a.v4, 0))).unwrap();
        wait_until("the peer's MAC address", || {
            greeter.send_to(b"hello", (pair.b.v4, 9000)).unwrap();
            peer.recv(&mut [0; 8]).is_ok()
        });

        let server = Running::listening(a, "serve 0.0.0.0:9000");
        ask(&pair, 9000, 50);
        let stats = server.totals()["stats"].clone();
        for counter in ["received_fast", "sent_fast"] {
            assert!(stats[counter].as_u64().unwrap() > 45, "{stats}");
        }
        assert_eq!(program_id(&guest.a), None);
        assert_eq!(
            xudp("detach bridge0"),
            format!("{port} no longer has the resident program\n")
        );
        assert!(complaint(xudp_in(a, "attach bridge0")).contains("xudp attach PORT"));
    });
}

#[test]
fn two_processes_hold_different_queues_and_a_killed_one_blocks_nothing() {
    require_privileges!();
    with_bpffs(|| {
        let pair = Pair::builder().queues(2).build().unwrap();
        assert!(run(&pair.a, "attach").contains("has the resident XDP program"));
        assert!(run(&pair.a, "attach").contains("already"));
        let resident = program_id(&pair.a);
        let (first, second) = (
            serve(&pair.a, 9000, "--queues 0"),
            serve(&pair.a, 9001, "--queues 1"),
        );
        for (queue, count) in [(0, 3), (1, 5)] {
            pair.b.send_on_queue(queue).unwrap();
            ask(&pair, 9000, count);
            ask(&pair, 9001, count);
        }
        assert_eq!(received(first), [3, 5]);

        let taken = format!("serve {}:9002 --queues 1 --mode required -l 1", pair.a.v4);
        assert!(complaint(xudp_in(&pair.a, &taken)).contains("queue 1"));
        ask(&pair, 9001, 1);
        assert_eq!(received(second), [6, 3]);

        // SIGKILL leaves its program in the table, with the port still open in it.
        drop(serve(&pair.a, 9001, "--queues 1"));
        let heir = pair.a.run(|| UdpSocket::bind((pair.a.v4, 9001))).unwrap();
        let client = pair.b.run(|| UdpSocket::bind((pair.b.v4, 0))).unwrap();
        heir.set_read_timeout(Some(PATIENCE)).unwrap();
        // More than any budget that the dead socket had.
        for _ in 0..5000 {
            client.send_to(b"ping", (pair.a.v4, 9001)).unwrap();
            heir.recv(&mut [0; 8]).unwrap();
        }
        drop(heir);
        let restarted = serve(&pair.a, 9001, "");
        ask(&pair, 9001, 2);
        assert_eq!(received(restarted), [2, 0]);

        assert_eq!((program_id(&pair.a), pins()), (resident, 1));
        assert!(run(&pair.a, "detach").contains("no longer"));
        assert_eq!((program_id(&pair.a), pins()), (None, 0));
        assert!(run(&pair.a, "detach").contains("does not have"));
    });
}

#[test]
fn detach_spares_a_live_process_unless_forced() {
    require_privileges!();
    with_bpffs(|| {
        // In the lab it is in zero-copy, which cannot send without a program.
        let pair = Pair::new().unwrap();
        run(&pair.a, "attach");
        let builder = xudp::UdpSocket::builder().mode(xudp::Mode::Required);
        let socket = pair.a.run(|| builder.bind((pair.a.v4, 9000))).unwrap();
        let said = complaint(xudp_in(&pair.a, &format!("detach {}", pair.a.interface)));
        assert!(
            said.contains(&format!("process {} ", std::process::id())),
            "{said}"
        );
        assert!(socket.path().is_fast());

        run(&pair.a, "detach --force");
        wait_until("the socket to notice", || !socket.path().is_fast());
        assert!(
            socket.path().to_string().contains("taken off"),
            "{}",
            socket.path()
        );
        pair.a.wait_until_ready().unwrap();
        pair.b.wait_until_ready().unwrap();
        let client = pair.b.run(|| UdpSocket::bind((pair.b.v4, 0))).unwrap();
        client.send_to(b"ping", (pair.a.v4, 9000)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(socket.recv(&mut [0; 8]).unwrap(), 4);
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
            .send_to(b"pong", client.local_addr().unwrap())
            .unwrap();
        assert_eq!(client.recv(&mut [0; 8]).unwrap(), 4);
        assert_eq!(program_id(&pair.a), None);

        run(&pair.a, "attach");
        wait_until("the socket to return", || socket.path().is_fast());
    });
}

#[test]
fn one_attach_makes_wildcard_sockets_fast_whether_it_comes_before_or_after_their_bind() {
    require_privileges!();
    for is_first in [true, false] {
        with_bpffs(|| {
            let pair = Pair::builder().veth().build().unwrap();
            pair.a.enter().unwrap();
            if is_first {
                run(&pair.a, "attach");
            }
            let socket = xudp::UdpSocket::bind("[::]:9000").unwrap();
            assert_eq!(socket.path().is_fast(), is_first);
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            run(&pair.a, "attach");
            let client = pair.b.run(|| UdpSocket::bind((pair.b.v4, 0))).unwrap();
            client.set_read_timeout(Some(PATIENCE)).unwrap();
            let echo = || {
                client.send_to(b"ping", (pair.a.v4, 9000)).unwrap();
                socket
                    .send_datagram(socket.recv_datagram().unwrap())
                    .unwrap();
                assert_eq!(client.recv(&mut [0; 8]).unwrap(), 4);
                socket.stats()
            };
            wait_until("the fast path", || echo().fast_received() > 0);
            let before = echo();
            (1..100).for_each(|_| _ = echo());
            let after = echo();
            assert_eq!(after.fast_received() - before.fast_received(), 100);
            assert!(after.fast_sent() - before.fast_sent() > 90);
        });
    }
}

#[test]
fn a_service_with_three_capabilities_gets_in_by_the_pin() {
    require_privileges!();
    require_tool!("setpriv");
    with_bpffs(|| {
        let pair = Pair::builder().veth().build().unwrap();
        let arguments = format!("serve {}:9000 --mode required -l 600 --json", pair.a.v4);
        let service = || xudp_as_nobody(&pair.a, "+net_raw,+net_admin,+bpf", &arguments);
        run(&pair.a, "attach");
        let said = complaint(service());
        assert!(
            said.contains("`xudp attach xudp-a0 --user 65534`"),
            "{said}"
        );
        run(&pair.a, "attach --user 65534");
        let mut server = Running::start(service());
        assert!(server.remark().contains("AF_XDP"));
        ask(&pair, 9000, 2);
        assert_eq!(received(server), [2, 0]);
    });
}

#[test]
fn another_program_is_never_replaced_or_removed() {
    require_privileges!();
    with_bpffs(|| {
        let pair = Pair::builder().veth().build().unwrap();
        let attach = || xudp_in(&pair.a, &format!("attach {}", pair.a.interface));
        let mut without_bpffs = attach();
        without_bpffs.env("LIBXDP_BPFFS", "/proc");
        assert!(complaint(without_bpffs).contains("`mount -t bpf bpf /proc`"));
        assert_eq!(program_id(&pair.a), None);

        let _other = pair
            .a
            .run(|| {
                Redirect::load(1)
                    .unwrap()
                    .attach(pair.a.index, Hook::Generic)
            })
            .unwrap();
        let other = program_id(&pair.a);
        assert!(complaint(attach()).contains(&format!("XDP program {} ", other.unwrap())));
        assert!(run(&pair.a, "detach").contains("does not have"));
        assert_eq!((program_id(&pair.a), pins()), (other, 0));
        assert!(complaint(xudp_in(&pair.a, "attach xudp-none")).contains("no interface"));
    });
}

/// Drops IPv4 UDP to port 7777.
const FILTER: &str = r#"
struct xdp_md { unsigned data, data_end, data_meta, ingress_ifindex, rx_queue_index, egress_ifindex; };
__attribute__((section("xdp"))) int filter(struct xdp_md *ctx) {
    unsigned char *frame = (void *)(long)ctx->data;
    return frame + 38 <= (unsigned char *)(long)ctx->data_end && frame[36] == 30 && frame[37] == 97 ? 1 : 2;
}
__attribute__((section("license"))) char LICENSE[] = "Dual MIT/GPL";
"#;

fn put_filter_in_dispatcher(end: &End) {
    let scratch = Scratch::new("dispatcher");
    fs::write(scratch.0.join("filter.c"), FILTER).unwrap();
    let mut clang = Command::new("clang");
    clang
        .args("-target bpf -O2 -g -c filter.c".split(' '))
        .current_dir(&scratch.0);
    succeed(clang);
    let join = || {
        let filter = libbpf_rs::ObjectBuilder::default().open_file(scratch.0.join("filter.o"));
        Dispatcher::new(end.index, Hook::Native)
            .join(filter.unwrap(), 50)
            .map(drop)
    };
    end.run(join).unwrap();
}

fn dispatcher_members(end: &End) -> usize {
    let folder = format!(
        "/sys/fs/bpf/xdp/dispatch-{}-{}",
        end.index,
        program_id(end).unwrap()
    );
    // Each has a program and a link.
    fs::read_dir(folder).unwrap().count() / 2
}

#[test]
#[ignore = "needs a kernel that allows libxdp's dispatcher, as the lab's do"]
fn lab_xudp_runs_behind_a_filter_in_the_dispatcher() {
    with_bpffs(|| {
        let pair = Pair::new().unwrap();
        let end = &pair.a;
        put_filter_in_dispatcher(end);
        end.wait_until_ready().unwrap();
        pair.b.wait_until_ready().unwrap();
        let client = pair.b.run(|| UdpSocket::bind((pair.b.v4, 0))).unwrap();

        let server = serve(end, 9000, "");
        assert_eq!(dispatcher_members(end), 2);
        ask(&pair, 9000, 3);
        run(end, "detach");
        let sample = json(xudp_in(
            end,
            &format!("stats {} -n 1 --interval 0.01 --json", end.interface),
        ));
        assert_eq!(sample["processes"][0]["pid"], server.id(), "{sample}");
        assert_eq!(received(server), [3, 0]);
        assert_eq!(dispatcher_members(end), 1);

        // A killed process leaves a member, which passes its port on.
        drop(serve(end, 9000, ""));
        assert_eq!(dispatcher_members(end), 2);
        let heir = end.run(|| UdpSocket::bind((end.v4, 9000))).unwrap();
        // Soon after the kill, igb restarts the dead process's queue and loses what is in it.
        heir.set_nonblocking(true).unwrap();
        wait_until("a datagram passes", || {
            client.send_to(b"pass", (end.v4, 9000)).unwrap();
            heir.recv(&mut [0; 8]).is_ok_and(|len| len == 4)
        });
        heir.set_nonblocking(false).unwrap();
        heir.set_read_timeout(Some(PATIENCE)).unwrap();

        // The next one takes its place, and the filter comes first.
        let server = serve(end, 7777, "");
        assert_eq!(dispatcher_members(end), 2);
        end.tool("ethtool", format!("-X {} equal 1", end.interface))
            .unwrap();
        client.send_to(b"drop", (end.v4, 7777)).unwrap();
        client.send_to(b"after", (end.v4, 9000)).unwrap();
        let mut lengths = std::iter::repeat_with(|| heir.recv(&mut [0; 8]).unwrap());
        assert_eq!(lengths.find(|&len| len != b"pass".len()), Some(5));
        assert_eq!(server.totals()["requests"], 0);

        drop(serve(end, 9001, ""));
        run(end, "detach");
        assert_eq!(dispatcher_members(end), 1);
        assert!(
            complaint(xudp_in(end, &format!("attach {}", end.interface))).contains("they join it")
        );
    });
}

#[test]
#[ignore = "needs the lab's igb and zero-copy"]
fn lab_a_restart_keeps_the_link_and_two_processes_get_zero_copy() {
    with_bpffs(|| {
        let pair = Pair::new().unwrap();
        let (end, name) = (&pair.a, &pair.a.interface);
        run(end, "attach");
        end.wait_until_ready().unwrap();
        pair.b.wait_until_ready().unwrap();
        let carrier_changes = || {
            let links: serde_json::Value =
                serde_json::from_str(&end.ip(format!("-s -s -j link show {name}")).unwrap())
                    .unwrap();
            links[0]["stats64"]["tx"]["carrier_changes"]
                .as_u64()
                .unwrap()
        };
        let before = carrier_changes();
        drop(serve(end, 9000, "--queues 0"));
        let (first, second) = (
            serve(end, 9000, "--queues 0"),
            serve(end, 9001, "--queues 1"),
        );
        for (weights, count) in [("1 0", 3), ("0 1", 5)] {
            end.tool("ethtool", format!("-X {name} weight {weights}"))
                .unwrap();
            ask(&pair, 9000, count);
            ask(&pair, 9001, count);
        }
        let sample = json(xudp_in(
            end,
            &format!("stats {name} -n 1 --interval 0.01 --json"),
        ));
        for queue in [0, 1] {
            assert_eq!(sample["processes"][queue]["zero_copy"], true, "{sample}");
            assert_eq!(sample["xsks"][queue]["zero_copy"], true, "{sample}");
            assert_eq!(sample["xsks"][queue]["queue"], queue, "{sample}");
        }
        assert_eq!([received(first), received(second)], [[3, 5], [5, 3]]);
        assert_eq!(carrier_changes(), before);
        run(end, "detach");
    });
}
