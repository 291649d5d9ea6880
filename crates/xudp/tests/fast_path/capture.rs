//! `XUDP_PCAP`

use std::path::{Path, PathBuf};
use std::process::Command;

use xudp_testbed::{Pair, require_privileges, require_tool};

use super::*;

/// Echoes `count` datagrams of `size` bytes, all on the fast path, whatever becomes of the capture.
fn echo(count: u64, size: usize) {
    let pair = Pair::builder().veth().build().unwrap();
    let socket = pair.a.run(|| fast().bind((pair.a.v4, 9000))).unwrap();
    let peer = kernel(&pair.b);
    println!("macs {} {}", pair.a.mac_text(), pair.b.mac_text());
    for _ in 0..count {
        peer.send_to(&vec![b'q'; size], address(&socket)).unwrap();
        let mut datagram = socket.recv_datagram().unwrap();
        datagram.payload_mut().fill(b'a');
        socket.send_datagram(datagram).unwrap();
        assert_eq!(peer.recv(&mut [0; 2000]).unwrap(), size);
    }
    assert_eq!(
        (socket.stats().fast_received(), socket.stats().fast_sent()),
        (count, count)
    );
}

fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}", std::process::id()))
}

/// The fields of each frame in the file, which is then removed.
fn tshark(file: &Path, fields: &[&str]) -> Vec<String> {
    let mut tshark = Command::new("tshark");
    tshark
        .args([
            "-n",
            "-o",
            "udp.check_checksum:TRUE",
            "-T",
            "fields",
            "-E",
            "separator=/s",
            "-r",
        ])
        .arg(file);
    let output = tshark
        .args(fields.iter().flat_map(|field| ["-e", field]))
        .output()
        .unwrap();
    std::fs::remove_file(file).unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .map(String::from)
        .collect()
}

#[test]
fn tshark_reads_both_directions_as_they_were_on_the_wire() {
    require_privileges!();
    require_tool!("tshark");
    let file = scratch("echo.pcap");
    let Some(said) = rerun(
        "capture::tshark_reads_both_directions_as_they_were_on_the_wire",
        |child| _ = child.env("XUDP_PCAP", &file),
    ) else {
        return echo(2, 2);
    };
    let macs: Vec<&str> = said
        .split("macs ")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .collect();
    let request = format!("{} {} 192.0.2.1 7171", macs[0], macs[1]);
    let reply = format!("{} {} 192.0.2.2 6161", macs[1], macs[0]);
    assert_eq!(
        tshark(&file, &["eth.dst", "eth.src", "ip.dst", "udp.payload"]),
        [&*request, &reply, &request, &reply]
    );
    assert!(!said.contains("XUDP_PCAP"), "{said}");
}

#[test]
fn trouble_with_the_file_is_said_once_and_loses_no_datagram() {
    require_privileges!();
    require_tool!("tshark");
    let (limited, disk) = (scratch("limited.pcap"), scratch("disk"));
    let cases = [
        (limited.clone(), "1", "size limit"),
        (limited.clone().join("file"), "", "Not a directory"),
        (disk.join("full.pcap"), "", "No space left"),
        (scratch("never.pcap"), "lots", "XUDP_PCAP_MIB is \"lots\""),
    ];
    for (file, limit, complaint) in cases {
        let prepare =
            |child: &mut Command| _ = child.env("XUDP_PCAP", &file).env("XUDP_PCAP_MIB", limit);
        let Some(said) = rerun(
            "capture::trouble_with_the_file_is_said_once_and_loses_no_datagram",
            prepare,
        ) else {
            let file = PathBuf::from(std::env::var_os("XUDP_PCAP").unwrap());
            if file.ends_with("full.pcap") {
                mount_small_disk(file.parent().unwrap());
            }
            return echo(400, 1400);
        };
        assert!(
            said.matches("XUDP_PCAP:").count() == 1 && said.contains(complaint),
            "{said}"
        );
    }
    std::fs::remove_dir(disk).unwrap();
    assert_eq!(
        tshark(&limited, &["frame.len"]),
        vec!["1442"; ((1 << 20) - 24) / (1442 + 16)]
    );
}

/// Only this thread and those that it starts see it.
fn mount_small_disk(folder: &Path) {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
    std::fs::create_dir_all(folder).unwrap();
    let mount = |arguments: &[&str], at: &Path| {
        assert!(
            Command::new("mount")
                .args(arguments)
                .arg(at)
                .status()
                .unwrap()
                .success()
        )
    };
    mount(&["--make-rprivate"], Path::new("/"));
    mount(&["-t", "tmpfs", "-o", "size=64k", "none"], folder);
}
