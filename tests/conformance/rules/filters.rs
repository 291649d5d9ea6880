//! Firewalls that drop by default, ban lists, rules with effects, and IPsec.

use xudp_testbed::require_tool;

use super::*;

const CLOSED: u16 = 9004;
const UFW: [&str; 2] = ["ufw.v4", "ufw.v6"];

/// Each way of setting up a host that drops by default, with our port open.
pub(super) const FIREWALLS: [fn(&Run); 3] = [
    |run| load(run, &UFW),
    |run| load(run, &["firewalld.nft"]),
    |run| nft(run, STATEFUL),
];

#[test]
fn the_server_on_the_open_port_is_fast() {
    require_tool!("nft");
    require_tool!("iptables-nft-restore");
    for set_up in FIREWALLS {
        compare(|run| {
            run.add_default_routes();
            set_up(run);
            for family in [V4, V6] {
                let (socket, closed) = (run.socket(family), on_port(run, family, CLOSED));
                for peer in [run.theirs(family), family.far(1)] {
                    serves_fast(&socket, &from(run.frame(family), peer));
                }
                closed.is_on_kernel(ReasonKind::Firewall, "nftables rule");
                never_gets(run, &closed, &run.frame(family).to_port(CLOSED), &socket);
                // Its replies need the entry that its request makes.
                closed.sends(run.theirs(family), SentKernelOnly);
                closed.receives(&run.frame(family).to_port(CLOSED), ReceivedKernelOnly);
            }
            let both = run.bind(V6.wildcard());
            [V4, V6]
                .iter()
                .for_each(|&family| serves_fast(&both, &run.frame(family)));
        });
    }
}

#[test]
fn firewalld_drops_ipv6_sources_that_have_no_route() {
    require_tool!("nft");
    compare(|run| {
        load(run, &["firewalld.nft"]);
        let (socket, frame) = (run.socket(V6), from(run.frame(V6), V6.far(1)));
        socket.ignores(&frame);
        run.add_default_routes();
        socket.comes_to_receive(&frame, ReceivedFast);
    });
}

#[test]
fn all_but_those_that_fail2ban_has_banned_are_fast() {
    require_tool!("nft");
    require_tool!("iptables-nft-restore");
    for files in [
        &["fail2ban.v4", "fail2ban.v6"][..],
        &["ufw.v4", "ufw.v6", "fail2ban.nft"],
    ] {
        compare(|run| {
            load(run, files);
            for family in [V4, V6] {
                let socket = run.socket(family);
                socket.ignores(&run.frame(family).sent_by(family.on_link(66)));
                socket.receives(&run.frame(family).sent_by(family.on_link(67)), ReceivedFast);
                serves_fast(&socket, &run.frame(family));
            }
        });
    }
}

#[test]
fn bans_come_and_go() {
    require_tool!("nft");
    compare(|run| {
        run.add_default_routes();
        nft(run, STATEFUL);
        for family in [V4, V6] {
            let (socket, set) = (run.socket(family), family.pick("banned", "banned6"));
            let frame = |host| from(run.frame(family), family.far(host));
            let range = format!(
                "inet filter {set} {{ {}-{} }}",
                family.far(11).ip(),
                family.far(18).ip()
            );
            for _ in 0..2 {
                nft(run, &format!("add element {range}"));
                socket.comes_to_ignore(&frame(11));
                socket.comes_to_receive(&frame(10), ReceivedFast);
                socket.ignores(&frame(18));
                // A send to a like peer reuses the last one's headers.
                serves_fast(&socket, &frame(19));
                socket.sends(family.far(15), SentFirewall);
                nft(run, &format!("delete element {range}"));
                socket.comes_to_receive(&frame(11), ReceivedFast);
            }
        }
    });
}

#[test]
fn sockets_with_different_peers_each_get_their_own() {
    require_tool!("nft");
    compare(|run| {
        nft(run, "table ip t { chain in { type filter hook input priority 0;
            udp dport 9000 ip saddr 192.0.2.66 drop; udp dport 9001 ip saddr != 192.0.2.0/25 drop; }; }");
        let (banning, allowing) = (run.socket(V4), run.bind(with_port(run.ours(V4), 9001)));
        let frame = |host, port| run.frame(V4).sent_by(V4.on_link(host)).to_port(port);
        banning.ignores(&frame(66, 9000));
        banning.receives(&frame(200, 9000), ReceivedFast);
        allowing.ignores(&frame(200, 9001));
        allowing.receives(&frame(66, 9001), ReceivedFast);
    });
}

#[test]
fn a_subscriber_gets_only_the_groups_that_are_open() {
    require_tool!("nft");
    compare(|run| {
        let (open, shut) = (V4.group(1), V4.group(2));
        nft(
            run,
            &format!(
                "table ip t {{ chain in {{ type filter hook input priority 0; ip daddr {shut} drop; }}; }}"
            ),
        );
        let socket = run.bind(V4.wildcard());
        for group in [open, shut] {
            socket.join(group, None, &run.a).unwrap();
        }
        socket.receives(&run.frame(V4).to(open), ReceivedFast);
        socket.ignores(&run.frame(V4).to(shut));
    });
}

#[test]
fn a_server_whose_port_is_not_tracked_is_fast() {
    require_tool!("nft");
    require_tool!("iptables-nft-restore");
    let native = |run: &Run| {
        nft(run, "table inet t {
            chain pre { type filter hook prerouting priority raw; udp dport 9000 notrack; }
            chain out { type filter hook output priority raw; udp sport 9000 notrack; }
            chain in { type filter hook input priority 0; policy drop; ct state { established, untracked } accept; }
        }")
    };
    let iptables = |run: &Run| {
        feed(
            run,
            "iptables-nft-restore",
            &[],
            "*raw\n-A PREROUTING -p udp --dport 9000 -j CT --notrack\n\
            -A OUTPUT -p udp --sport 9000 -j NOTRACK\nCOMMIT\n\
            *filter\n:INPUT DROP\n-A INPUT -m conntrack --ctstate ESTABLISHED,UNTRACKED -j ACCEPT\nCOMMIT\n",
        )
    };
    for set_up in [native as fn(&Run), iptables] {
        compare(|run| {
            set_up(run);
            serves_fast(&run.socket(V4), &run.frame(V4));
            on_port(run, V4, CLOSED).is_on_kernel(ReasonKind::Firewall, "`policy drop`");
        });
    }
}

#[test]
fn a_rule_with_an_effect_is_quoted_and_applies() {
    require_tool!("nft");
    compare(|run| {
        let socket = run.socket(V4);
        for (statement, quoted) in [
            ("limit rate 1000/second accept", "limit accept"),
            ("log level debug", "log"),
            ("meta mark set 7", "meta set"),
            ("ct mark set 7", "ct"),
            ("ip dscp set 1", "payload"),
            ("quota 1 mbytes accept", "quota accept"),
            ("update @seen { ip saddr }", "dynset"),
            ("socket transparent 1 accept", "socket"),
        ] {
            nft(run, &format!("flush ruleset; table ip t {{ set seen {{ type ipv4_addr; flags dynamic; size 9; }};
                chain c {{ udp dport {PORT} {statement}; }}; chain in {{ type filter hook input priority 0; jump c; }}; }}"));
            for word in [
                "rule `meta l4proto udp th dport 9000 ",
                quoted,
                "` (table ip t, chain c, handle ",
            ] {
                socket.receives_behind(word);
            }
            socket.receives(&run.frame(V4), ReceivedKernelOnly);
            serves_fast(
                &run.bind(with_port(run.ours(V4), CLOSED)),
                &run.frame(V4).to_port(CLOSED),
            );
        }
    });
}

#[test]
fn the_effects_of_iptables_count_too() {
    require_tool!("iptables-nft-restore");
    compare(|run| {
        load(run, &UFW);
        on_port(run, V4, 9002).is_on_kernel(
            ReasonKind::Firewall,
            "recent` (table ip filter, chain ufw-user-input",
        );
        feed(
            run,
            "iptables-nft-restore",
            &[],
            "*filter\n-A INPUT -p udp --dport 9000 -j NFQUEUE --queue-bypass\nCOMMIT\n",
        );
        let socket = on_port(run, V4, PORT);
        socket.is_on_kernel(ReasonKind::Firewall, "NFQUEUE");
        socket.receives(&run.frame(V4), ReceivedKernelOnly);
    });
}

/// No event tells of an element that a packet has added.
#[test]
fn a_set_that_packets_fill_is_unknown() {
    require_tool!("nft");
    compare(|run| {
        nft(run, "table ip t { set trapped { type ipv4_addr; flags dynamic; size 9; }
            chain in { type filter hook input priority 0; udp dport 1 add @trapped { ip saddr }; ip saddr @trapped drop; }; }");
        let (socket, frame) = (
            on_port(run, V4, PORT),
            run.frame(V4).sent_by(V4.on_link(66)),
        );
        socket.receives_behind("ip saddr @trapped drop");
        socket.receives(&frame, ReceivedKernelOnly);
        assert_eq!(socket.sift(&[frame.to_port(1).bytes(), frame.bytes()]), []);
    });
}

/// Kernels differ in whether any key passes such a test, or none.
#[test]
fn an_inverted_lookup_in_a_set_with_a_catch_all_is_unknown() {
    require_tool!("nft");
    compare(|run| {
        nft(run, "table ip t { set anyone { type ipv4_addr; elements = { 192.0.2.66, * }; }
            chain in { type filter hook input priority 0; udp dport 9000 ip saddr != @anyone drop; }; }");
        let (socket, witness) = (on_port(run, V4, PORT), on_port(run, V4, PORT + 1));
        socket.receives_behind("@anyone drop");
        assert_eq!(witness.sift(&[run.frame(V4).bytes()]), []);
        run.note(socket.read(99, Flags::DONTWAIT).ok());
    });
}

#[test]
fn rules_follow_the_name_of_the_interface() {
    require_tool!("nft");
    compare_on_veth(|run| {
        run.ip("link add other type veth peer name another");
        nft(run, "table netdev t { chain in { type filter hook ingress device other priority 0; policy drop; }; }
            table ip t { chain in { type filter hook input priority 0; iifname \"wan*\" ip saddr 192.0.2.66 drop; }; }");
        let (socket, frame) = (run.socket(V4), run.frame(V4).sent_by(V4.on_link(66)));
        socket.receives(&frame, ReceivedFast);
        for command in ["IF down", "IF name wan7", "wan7 up"] {
            run.ip(format!("link set {command}"));
        }
        // The far end drops what it sends until a kernel worker has seen its carrier return.
        run.b.wait_until_ready().unwrap();
        socket.becomes_fast(true);
        socket.comes_to_ignore(&frame);
    });
}

#[test]
fn an_ipsec_policy_keeps_only_what_it_selects() {
    compare(|run| {
        run.add_default_routes();
        for family in [V4, V6] {
            let (ours, theirs) = (run.ours(family).ip(), family.far_network());
            run.ip(format!(
                "xfrm policy add src {theirs} dst {ours} dir in tmpl proto esp mode transport"
            ));
            run.ip(format!(
                "xfrm policy add src {ours} dst {theirs} dir out action block"
            ));
            run.ip(format!(
                "xfrm policy add dst {ours} proto udp dport {CLOSED} dir in action block"
            ));
            run.ip(format!(
                "xfrm policy add dst {ours} proto tcp dir in action block"
            ));
            let socket = run.socket(family);
            serves_fast(&socket, &run.frame(family));
            assert_eq!(
                socket.sift(&[from(run.frame(family), family.far(1)).bytes()]),
                []
            );
            socket.cannot_send(1, family.far(1), Errno::EPERM);
            let closed = on_port(run, family, CLOSED);
            never_gets(run, &closed, &run.frame(family).to_port(CLOSED), &socket);
            closed.sends(run.theirs(family), SentFast);
        }
    });
}
