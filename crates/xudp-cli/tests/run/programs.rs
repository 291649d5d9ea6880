//! Other people's programs, with no flags for `xudp run`.

use std::fs;
use std::io::ErrorKind;
use std::net::UdpSocket;

use serde_json::Value;
use xudp_testbed::{Namespace, PATIENCE, Pair, require_privileges, require_tool, wait_until};

use crate::rig::{Ended, Process, command, scratch};

const FAST: Option<&str> = Some("");
const QUERIES: u64 = 200;

fn start(host: &Namespace, flags: Option<&str>, program: &str, arguments: &str) -> Process {
    Process::start(command(host, flags, program), arguments)
}

/// The summaries are the library's word. This is the kernel's.
#[track_caller]
fn assert_fast(host: &Namespace, ended: &Ended, least: u64) {
    ended.assert_fast(least);
    let (kernel, [fast_in, _, fast_out, ..]) = (host.udp_counters().unwrap(), ended.counts());
    assert!(
        9 * (kernel.in_datagrams + kernel.out_datagrams) < fast_in + fast_out,
        "{kernel:?}\n{}",
        ended.errors
    );
}

#[track_caller]
fn number_after(text: &str, label: &str) -> u64 {
    let rest = text.split_once(label).expect(text).1;
    let mut words = rest.split(|letter: char| !letter.is_ascii_digit());
    words
        .find(|word| !word.is_empty())
        .unwrap()
        .parse()
        .unwrap()
}

/// netserver forks a child for each test.
fn netperf(test: &str) -> (Pair, Ended, Ended) {
    let pair = Pair::new().unwrap();
    let server = start(&pair.a, FAST, "netserver", "-D -4").listening(&pair.a, 't', 12865);
    let client = start(&pair.b, FAST, "netperf", &format!("-H 192.0.2.1 {test}")).succeed();
    (pair, server.terminate(), client)
}

#[test]
fn netperf_measures_udp_rr() {
    require_privileges!();
    require_tool!("netserver");
    // A negative length counts transactions.
    let (pair, server, client) =
        netperf("-t UDP_RR -l -2000 -- -k LOCAL_SEND_CALLS,REMOTE_RECV_CALLS");
    assert_eq!(number_after(&client.output, "LOCAL_SEND_CALLS="), 2000);
    assert_eq!(number_after(&client.output, "REMOTE_RECV_CALLS="), 2000);
    assert_fast(&pair.a, &server, 3600);
    assert_fast(&pair.b, &client, 3600);
}

#[test]
fn netperf_measures_udp_stream() {
    require_privileges!();
    require_tool!("netserver");
    // Debian's build can only flood, so the loss is the machine's. Both ends stop at a SIGALRM.
    let (pair, server, client) =
        netperf("-t UDP_STREAM -l 2 -- -m 1000 -R 1 -S 32K -k LOCAL_SEND_CALLS,REMOTE_RECV_CALLS");
    let [sent, received] = ["LOCAL_SEND_CALLS=", "REMOTE_RECV_CALLS="]
        .map(|label| number_after(&client.output, label));
    assert!(received > 0 && received <= sent, "{}", client.output);
    assert_fast(&pair.a, &server, received * 9 / 10);
    assert_fast(&pair.b, &client, sent * 9 / 10);
}

#[test]
fn sockperf_plays_ping_pong() {
    require_privileges!();
    require_tool!("sockperf");
    let pair = Pair::new().unwrap();
    let server = start(&pair.a, FAST, "sockperf", "server -i 192.0.2.1 -p 9000")
        .listening(&pair.a, 'u', 9000);
    // The client's time runs from its bind, so the server's must have ended. This is a ping of sockperf's.
    let probe = pair.b.run(|| UdpSocket::bind("192.0.2.2:0")).unwrap();
    probe
        .set_read_timeout(Some(std::time::Duration::from_millis(200)))
        .unwrap();
    let ping = [0, 0, 0, 0, 0, 0, 0, 1, 0, 3, 0, 0, 0, 14];
    wait_until("the server to answer", || {
        probe.send_to(&ping, "192.0.2.1:9000").unwrap();
        probe.recv(&mut [0; 64]).is_ok()
    });
    let client = start(
        &pair.b,
        FAST,
        "sockperf",
        "ping-pong -i 192.0.2.1 -p 9000 --client_ip 192.0.2.2 --client_port 9001 -t 2 -m 64 --mps 2000 --data-integrity",
    )
    .succeed();
    let received = number_after(&client.output, "ReceivedMessages=");
    assert!(
        received > 0 && number_after(&client.output, "SentMessages=") <= received + 1,
        "{}",
        client.output
    );
    assert_fast(&pair.a, &server.terminate(), received);
    // The kernel's counters at this end have the pings too.
    client.assert_fast(received);
}

#[test]
fn iperf3_loses_nothing_in_either_direction() {
    require_privileges!();
    require_tool!("iperf3");
    for direction in ["", "--reverse"] {
        let pair = Pair::new().unwrap();
        let server =
            start(&pair.a, FAST, "iperf3", "--server --one-off").listening(&pair.a, 't', 5201);
        let arguments = format!(
            "--client 192.0.2.1 --udp --bitrate 8M --length 1000 --blockcount 400 --window 200K --json {direction}"
        );
        let client = start(&pair.b, FAST, "iperf3", &arguments).succeed();
        let report: Value = serde_json::from_str(&client.output).unwrap();
        let stream = &report["end"]["streams"][0]["udp"];
        assert!(
            stream["lost_packets"] == 0 && stream["out_of_order"] == 0,
            "{stream}"
        );
        assert_fast(&pair.a, &server.succeed(), 100);
        assert_fast(&pair.b, &client, 100);
    }
}

/// Starts a name server alone and under `xudp run`, and compares its answers in both families.
fn serve_names(flags: &str, program: &str, arguments: &str) -> (Pair, Ended) {
    let scratch = scratch();
    let list = scratch.0.join("queries");
    let queries = [
        "@192.0.2.1 host.example A",
        "@2001:db8::1 host.example A",
        "@192.0.2.1 none.example A",
        "@192.0.2.1 host.example MX",
    ];
    fs::write(
        &list,
        (queries.join("\n") + "\n").repeat(QUERIES as usize / 4),
    )
    .unwrap();
    let [(_, _, expected), (pair, server, answers)] = [None, Some(flags)].map(|flags| {
        let pair = Pair::new().unwrap();
        let server = start(&pair.a, flags, program, arguments)
            .listening(&pair.a, 'u', 53)
            .listening(&pair.a, 't', 53);
        let dig = format!(
            "+tries=1 +time=60 +nocookie +noall +answer +comments +qid=1 -f {}",
            list.display()
        );
        let answers = pair.b.tool("dig", dig).unwrap();
        (pair, server.terminate(), answers)
    });
    assert_eq!(
        answers.matches("192.0.2.99").count() as u64,
        QUERIES / 2,
        "{answers}{}",
        server.errors
    );
    assert_eq!(answers, expected);
    (pair, server)
}

#[test]
fn dnsmasq_answers_after_shedding_its_privileges() {
    require_privileges!();
    require_tool!("dnsmasq");
    require_tool!("dig");
    let arguments = "--keep-in-foreground --conf-file=/dev/null --pid-file= --log-facility=- --no-resolv --no-hosts \
                     --user=nobody --local=/example/ --host-record=host.example,192.0.2.99";
    let (pair, server) = serve_names("", "dnsmasq", arguments);
    assert_fast(&pair.a, &server, QUERIES);
}

#[test]
fn unbound_answers_as_root_that_sheds_its_privileges_and_as_a_user() {
    require_privileges!();
    require_tool!("unbound");
    require_tool!("dig");
    let scratch = scratch();
    let file = scratch.0.join("unbound.conf");
    for (flags, user) in [("", "nobody"), ("--user nobody", "")] {
        let settings = format!(
            "server:\n interface: 0.0.0.0\n interface: 2001:db8::1\n access-control: 192.0.2.0/24 allow\n \
             access-control: 2001:db8::/64 allow\n username: \"{user}\"\n chroot: \"\"\n directory: \"\"\n pidfile: \"\"\n \
             use-syslog: no\n module-config: iterator\n local-zone: example. static\n local-data: \"host.example. A 192.0.2.99\"\n"
        );
        fs::write(&file, settings).unwrap();
        let (pair, server) = serve_names(flags, "unbound", &format!("-d -c {}", file.display()));
        assert_fast(&pair.a, &server, QUERIES);
    }
}

#[test]
fn nsd_answers_through_the_kernel_and_the_summary_says_why() {
    require_privileges!();
    require_tool!("nsd");
    require_tool!("dig");
    let scratch = scratch();
    let folder = scratch.0.display();
    let zone = "example. 60 SOA host.example. root.example. 1 60 60 60 60\nhost.example. 60 A 192.0.2.99\n";
    let settings = format!(
        "server:\n ip-address: 192.0.2.1\n ip-address: 2001:db8::1\n username: \"\"\n zonesdir: \"{folder}\"\n pidfile: \"\"\n \
         database: \"\"\n zonelistfile: list\n xfrdfile: \"\"\n xfrdir: \"{folder}\"\n rrl-ratelimit: 0\n\
         remote-control:\n control-enable: no\nzone:\n name: example\n zonefile: zone\n"
    );
    fs::write(scratch.0.join("zone"), zone).unwrap();
    fs::write(scratch.0.join("nsd.conf"), settings).unwrap();
    let (_, server) = serve_names("", "nsd", &format!("-d -c {folder}/nsd.conf"));
    assert_eq!(
        server.counts(),
        [0, QUERIES, 0, QUERIES, 0],
        "{}",
        server.errors
    );
    assert!(
        server.errors.contains("another process has the socket too"),
        "{}",
        server.errors
    );
}

/// An asyncio server that answers in capitals, and a kernel socket to ask it with.
fn python(pair: &Pair) -> (Process, UdpSocket) {
    const SERVER: &str = r#"
import asyncio, signal
class Upper(asyncio.DatagramProtocol):
    def connection_made(self, transport): self.transport = transport
    def datagram_received(self, data, peer): self.transport.sendto(data.upper(), peer)
async def main():
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, ended.set)
    child = await asyncio.create_subprocess_exec("true")
    await loop.create_datagram_endpoint(Upper, local_addr=("0.0.0.0", 9000))
    await child.wait()
    await ended.wait()
    print("ended")
asyncio.run(main())
"#;
    let mut python = command(&pair.a, FAST, "/usr/bin/python3");
    python.args(["-c", SERVER]);
    let server = Process::start(python, "").listening(&pair.a, 'u', 9000);
    let client = pair.b.run(|| UdpSocket::bind("192.0.2.2:0")).unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    (server, client)
}

fn ask_python(client: &UdpSocket, queries: u64) {
    for number in 0..queries {
        let mut reply = [0; 64];
        client
            .send_to(format!("line {number}").as_bytes(), "192.0.2.1:9000")
            .unwrap();
        // With a timeout, a receive ends at the SIGCHLD of another test's child.
        let len = std::iter::repeat_with(|| client.recv(&mut reply))
            .find(|outcome| {
                !outcome
                    .as_ref()
                    .is_err_and(|error| error.kind() == ErrorKind::Interrupted)
            })
            .unwrap()
            .unwrap();
        assert_eq!(reply[..len], *format!("LINE {number}").as_bytes());
    }
}

#[test]
fn python_serves_with_asyncio() {
    require_privileges!();
    require_tool!("/usr/bin/python3");
    let pair = Pair::new().unwrap();
    let (server, client) = python(&pair);
    ask_python(&client, QUERIES);
    let server = server.terminate();
    assert_eq!(
        (server.status.code(), &*server.output),
        (Some(0), "ended\n")
    );
    assert_fast(&pair.a, &server, QUERIES);
}

/// Far fewer datagrams follow the rule than came before it.
#[test]
fn the_summary_names_a_rule_only_while_it_stands() {
    require_privileges!();
    require_tool!("/usr/bin/python3");
    require_tool!("nft");
    const RULE: &str = "table inet host { chain input { type filter hook input priority 0 ; udp dport 9000 meta mark set 7 ; } ; }";
    for stands in [true, false] {
        let pair = Pair::new().unwrap();
        let (server, client) = python(&pair);
        let through_kernel = || {
            let received = || pair.a.udp_counters().unwrap().in_datagrams;
            let before = received();
            ask_python(&client, QUERIES);
            received() - before
        };
        ask_python(&client, 11 * QUERIES);
        pair.a.tool("nft", RULE).unwrap();
        wait_until("the rule to act", || through_kernel() == QUERIES);
        if !stands {
            pair.a.tool("nft", "delete table inet host").unwrap();
            wait_until("the fast path", || through_kernel() == 0);
        }
        let summary = server.terminate().errors;
        assert!(summary.contains(": AF_XDP"), "{summary}");
        assert_eq!(summary.contains("chain input"), stands, "{summary}");
    }
}

#[test]
fn a_shell_a_compiler_and_a_tcp_transfer_behave_the_same() {
    require_privileges!();
    require_tool!("socat");
    const SCRIPT: &str = r#"
cd "$0"; trap 'echo trapped' USR1; kill -USR1 $$
echo 'int main(void) { return 42; }' > a.c; gcc -O1 a.c; ./a.out; echo "code $?"; cksum a.out
yes | head -n 1; ls /proc/self/fd; grep -E '^(Sig(Blk|Ign|Cgt)|Threads)' /proc/self/status | grep -v Cgt
socat -u TCP-LISTEN:9000,reuseaddr - | cksum &
seq 200000 | socat -u - TCP:127.0.0.1:9000,retry=600,interval=0.1; wait; exit 3
"#;
    let (pair, scratch) = (Pair::new().unwrap(), scratch());
    let [alone, ours] = [None, FAST].map(|flags| {
        let mut shell = command(&pair.a, flags, "bash");
        shell.args(["-c", SCRIPT]).arg(&scratch.0);
        Process::start(shell, "").wait()
    });
    assert!(
        alone.output.contains("code 42") && alone.output.contains(" 1288895"),
        "{}",
        alone.output
    );
    assert_eq!((ours.status, &ours.output), (alone.status, &alone.output));
    assert_eq!(
        ours.errors,
        alone.errors + "xudp: the program used no UDP socket of its own\n"
    );
}
