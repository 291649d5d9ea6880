use std::fs;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use nix::sched::{CloneFlags, unshare};
use xudp_host::{Direction, Host, Policy};
use xudp_testbed::bpf::{Attached, Conduct, Place, attach, sys};
use xudp_testbed::{Cgroup, Namespace, require_privileges};

use crate::support::{powerless, with_empty, with_three_capabilities};

/// Runs `work` in a new namespace and a new cgroup.
fn inside(work: impl FnOnce(&Cgroup) + Send) {
    let cgroup = Cgroup::new().unwrap();
    Namespace::new()
        .unwrap()
        .run(|| cgroup.run(|| work(&cgroup)));
}

fn program(cgroup: &Cgroup, hook: sys::bpf_attach_type) -> Attached {
    attach(Place::Cgroup(cgroup, hook), Conduct::Returns(1)).unwrap()
}

fn egress_program(cgroup: &Cgroup) -> Attached {
    program(cgroup, sys::BPF_CGROUP_INET_EGRESS)
}

/// After a recheck: the words for what sends would bypass, and whether the host is blind.
fn seen(host: &Host, cgroup: &xudp_host::Cgroup) -> (Option<String>, bool) {
    host.recheck_policy().unwrap();
    let snapshot = host.snapshot();
    let words = snapshot
        .policy(Direction::Send, 1, Some(cgroup))
        .map(|policy| match policy {
            Policy::Cgroup { hook, .. } => hook.into(),
            Policy::Unknown { .. } => "unknown".into(),
            other => other.to_string(),
        });
    (words, snapshot.is_blind())
}

fn egress() -> Option<String> {
    Some("cgroup_inet_egress".into())
}

#[test]
fn each_hook_counts_for_its_direction_and_only_in_its_cgroup() {
    require_privileges!();
    inside(|cgroup| {
        let host = Host::open().unwrap();
        let own = host.own_cgroup();
        for (hook, expected) in [
            (sys::BPF_CGROUP_INET_INGRESS, [true, false]),
            (sys::BPF_CGROUP_INET_EGRESS, [false, true]),
            (sys::BPF_CGROUP_UDP4_RECVMSG, [true, false]),
            (sys::BPF_CGROUP_UDP6_RECVMSG, [true, false]),
            (sys::BPF_CGROUP_UDP4_SENDMSG, [false, true]),
            (sys::BPF_CGROUP_UDP6_SENDMSG, [false, true]),
            (sys::BPF_CGROUP_INET4_GETPEERNAME, [true, true]),
            (sys::BPF_CGROUP_INET6_GETSOCKNAME, [true, true]),
            (sys::BPF_CGROUP_INET4_CONNECT, [false, false]),
        ] {
            let found = |cgroup| {
                host.recheck_policy().unwrap();
                Direction::ALL.map(|way| host.snapshot().policy(way, 1, cgroup).is_some())
            };
            let attached = program(cgroup, hook);
            assert_eq!(found(Some(&own)), expected, "hook {hook}");
            assert_eq!(found(None), [false; 2]);
            drop(attached);
            // Another test's child may hold the link until it executes.
            xudp_testbed::wait_until("the program to go", || found(Some(&own)) == [false; 2]);
        }
    });
}

#[test]
fn three_capabilities_suffice_and_without_them_the_last_answer_stays() {
    require_privileges!();
    inside(|cgroup| {
        let _program = egress_program(cgroup);
        let host = with_three_capabilities(Host::open).unwrap();
        let own = powerless(|| host.own_cgroup());
        assert_eq!(
            with_three_capabilities(|| seen(&host, &own)),
            (egress(), false)
        );
        powerless(|| host.recheck_policy()).unwrap();
        let snapshot = host.snapshot();
        let policy = snapshot.policy(Direction::Send, 1, Some(&own));
        assert!(matches!(policy, Some(Policy::Cgroup { .. })), "{policy:?}");
        assert!(snapshot.is_blind());
    });
}

#[test]
fn a_cgroup_that_cannot_be_examined_counts() {
    require_privileges!();
    inside(|_| {
        let host = Host::open().unwrap();
        let own = host.own_cgroup();
        assert_eq!(powerless(|| seen(&host, &own)), (None, true));

        let other = Cgroup::new().unwrap();
        let moved = other.run(|| powerless(|| host.own_cgroup()));
        assert_eq!(
            powerless(|| seen(&host, &moved)),
            (Some("unknown".into()), true)
        );
        assert_eq!(seen(&host, &moved), (None, false));

        let socket = other.run(|| UdpSocket::bind("127.0.0.1:0")).unwrap();
        assert_eq!(host.cgroup_of(socket.as_fd(), true), moved);
        drop(other);
        xudp_testbed::wait_until("the cgroup to be gone", || {
            seen(&host, &moved) == (Some("unknown".into()), false)
        });
        let orphan = host.cgroup_of(socket.as_fd(), true);
        assert_eq!(seen(&host, &orphan), (Some("unknown".into()), false));
    });
}

#[test]
fn an_adopted_sockets_cgroup_is_found_with_three_capabilities() {
    require_privileges!();
    inside(|_| {
        let other = Cgroup::new().unwrap();
        let _program = egress_program(&other);
        let theirs = other.run(|| UdpSocket::bind("[::1]:0")).unwrap();
        let ours = UdpSocket::bind("127.0.0.1:0").unwrap();
        with_three_capabilities(|| {
            let host = Host::open().unwrap();
            assert_eq!(host.cgroup_of(ours.as_fd(), true), host.own_cgroup());
            let cgroup = host.cgroup_of(theirs.as_fd(), true);
            assert_eq!(seen(&host, &cgroup), (egress(), false));
        });
    });
}

/// As under `ip netns exec`.
#[test]
fn without_a_mount_root_still_sees_and_others_are_blind() {
    require_privileges!();
    inside(|cgroup| {
        let mount_point = Cgroup::mount_point().unwrap();
        let hidden = || {
            let namespace = || fs::read_link("/proc/thread-self/ns/cgroup").unwrap();
            let before = namespace();
            let host = Host::open().unwrap();
            assert_eq!(namespace(), before);
            seen(&host, &host.own_cgroup())
        };
        assert_eq!(with_empty(&mount_point, hidden), (None, false));
        let _program = egress_program(cgroup);
        assert_eq!(with_empty(&mount_point, hidden), (egress(), false));
        let limited = with_empty(&mount_point, || with_three_capabilities(hidden));
        assert_eq!(limited, (None, true));
    });
}

#[test]
fn a_move_to_a_cgroup_that_is_out_of_sight_counts() {
    require_privileges!();
    inside(|_| {
        let (host, other) = (Host::open().unwrap(), Cgroup::new().unwrap());
        let mount_point = Cgroup::mount_point().unwrap();
        let hidden = || {
            with_empty(&mount_point, || {
                with_three_capabilities(|| host.own_cgroup())
            })
        };
        assert_eq!(
            seen(&host, &other.run(hidden)),
            (Some("unknown".into()), true)
        );
    });
}

#[test]
fn no_descriptor_leads_out_of_a_chroot() {
    require_privileges!();
    inside(|cgroup| {
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        let ours = identity(cgroup.open().unwrap().metadata().unwrap());
        let hosts = [Host::open(), with_three_capabilities(Host::open)].map(Result::unwrap);
        let mut held = 0;
        for descriptor in fs::read_dir("/proc/self/fd").unwrap() {
            let path = descriptor.unwrap().path();
            if fs::metadata(&path).is_ok_and(|found| identity(found) == ours) {
                assert_eq!(identity(fs::metadata(path.join("..")).unwrap()), ours);
                held += 1;
            }
        }
        assert_eq!(held, 1);

        let own = hosts.each_ref().map(Host::own_cgroup);
        let _program = egress_program(cgroup);
        let jail = std::env::temp_dir();
        with_empty(&jail, || {
            unshare(CloneFlags::CLONE_FS).unwrap();
            nix::unistd::chroot(&jail).unwrap();
            assert_eq!(seen(&hosts[0], &own[0]), (egress(), false));
            assert_eq!(seen(&hosts[1], &own[1]), (None, true));
        });
    });
}
