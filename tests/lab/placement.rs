//! The frames lie on the NIC's NUMA node, wherever the caller runs.

use std::fs;

use xudp_testbed::pin_to_cpu;

use super::*;

fn huge_pages(node: u32, file: &str) -> String {
    format!("/sys/devices/system/node/node{node}/hugepages/hugepages-2048kB/{file}")
}

fn count(path: String) -> u32 {
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// Takes a node's huge pages away while it lives.
struct NoHugePages(u32, u32);

impl NoHugePages {
    fn on(node: u32) -> Self {
        let before = count(huge_pages(node, "nr_hugepages"));
        fs::write(huge_pages(node, "nr_hugepages"), "0").unwrap();
        Self(node, before)
    }
}

impl Drop for NoHugePages {
    fn drop(&mut self) {
        fs::write(huge_pages(self.0, "nr_hugepages"), self.1.to_string()).unwrap();
    }
}

/// Binds from a CPU, and returns the socket with the node of a frame that it received into, as
/// `numa_maps` has it.
fn bind_from(cpu: usize, end: &End, other: &End) -> (UdpSocket, Vec<String>) {
    let socket = end
        .run(|| pin_to_cpu(cpu).and_then(|()| fast().bind((end.v4, 0))))
        .unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    kernel(other, other.v4)
        .send_to(b"where", socket.local_addr().unwrap())
        .unwrap();
    let frame = socket.recv_datagram().unwrap().payload().as_ptr().addr();
    assert_eq!(socket.stats().fast_received(), 1);
    let maps = fs::read_to_string("/proc/self/numa_maps").unwrap();
    let start = |line: &str| usize::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap();
    let mapping = maps.lines().rfind(|line| start(line) <= frame).unwrap();
    let nodes = mapping.split(' ').filter(|word| word.starts_with('N'));
    (socket, nodes.map(|word| word[..2].to_owned()).collect())
}

#[test]
#[ignore = "needs the lab guest"]
fn frames_lie_on_the_nics_node_with_and_without_huge_pages() {
    let pair = nics();
    let free = count(huge_pages(0, "free_hugepages"));
    let (huge, nodes) = bind_from(2, &pair.b, &pair.a);
    assert_eq!(nodes, ["N0"]);
    assert!(count(huge_pages(0, "free_hugepages")) < free);

    // The other node still has some, which must not tempt it.
    let _none = NoHugePages::on(1);
    let (small, nodes) = bind_from(0, &pair.a, &pair.b);
    assert_eq!(nodes, ["N1"]);

    let facts = [&huge, &small]
        .map(path)
        .map(|path| (path.transport(), path.numa_node(), path.huge_pages()));
    let transport = best_transport(&pair);
    assert_eq!(
        facts,
        [(transport, Some(0), true), (transport, Some(1), false)]
    );
}
