//! The examples, run as a user runs them. The command's own tests are in `crates/xudp-cli`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::net::UdpSocket;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use xudp_testbed::{PATIENCE, Pair, require_privileges};

/// `cargo test` builds the examples beside the tests, unless it is told to build one test only.
fn example(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let program = test.ancestors().nth(2).unwrap().join("examples").join(name);
    let changed = |file: &Path| file.metadata().and_then(|about| about.modified()).ok();
    let sources = fs::read_to_string(program.with_extension("d")).unwrap_or_default();
    let newest = sources
        .split_whitespace()
        .filter(|word| word.ends_with(".rs"))
        .map(|file| changed(file.as_ref()))
        .max();
    assert!(
        program.exists() && changed(&program) >= newest.flatten(),
        "the example {name} is missing or out of date: run `cargo build --examples`"
    );
    program
}

fn unprivileged(name: &str) -> Command {
    if !nix::unistd::geteuid().is_root() {
        return Command::new(example(name));
    }
    // `nobody` may be unable to reach the program by its path.
    let mut command = Command::new("/proc/self/fd/0");
    command
        .stdin(File::open(example(name)).unwrap())
        .uid(65534)
        .gid(65534);
    command
}

/// What a successful run prints, with each run of white space as one space.
#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.env_remove("XUDP_MODE").output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{}\n{text}", output.status);
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_says(output: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(output.contains(phrase), "no {phrase:?} in: {output}");
    }
}

#[track_caller]
fn number_after(output: &str, label: &str) -> u64 {
    let rest = output.split_once(label).expect(output).1;
    let word = rest.split_whitespace().next().unwrap();
    word.replace(',', "").parse().expect(output)
}

/// Ends with the test.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn first_line(pipe: &mut impl Read) -> String {
    BufReader::new(pipe).lines().next().unwrap().unwrap()
}

#[test]
fn minimal_echoes_on_the_fast_path() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let mut command = pair.a.command(example("minimal"));
    let mut server = Server(
        command
            .arg("192.0.2.1:9000")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    assert_says(
        &first_line(server.0.stdout.as_mut().unwrap()),
        &[": AF_XDP"],
    );

    let client = pair.b.run(|| UdpSocket::bind("192.0.2.2:0")).unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client.send_to(b"hello", "192.0.2.1:9000").unwrap();
    let mut reply = [0; 16];
    let len = client.recv(&mut reply).unwrap();
    assert_eq!(&reply[..len], b"hello");
    assert_eq!(pair.a.udp_counters().unwrap(), Default::default());
}

#[test]
fn echo_compares_the_fast_path_with_the_kernel() {
    require_privileges!();
    assert_says(
        &output(Command::new(example("echo")).arg("UDP_RR")),
        &[
            ": AF_XDP",
            "counted 0 of its",
            "1 B xudp",
            "1400 B kernel, blocking",
        ],
    );
}

#[test]
fn echo_is_either_end_of_a_run_between_two_hosts() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let mut command = pair.a.command(example("echo"));
    command
        .args(["serve", "192.0.2.1:9000"])
        .stderr(Stdio::piped());
    let mut server = Server(command.spawn().unwrap());
    assert_says(
        &first_line(server.0.stderr.as_mut().unwrap()),
        &[": AF_XDP"],
    );

    let client = output(
        pair.b
            .command(example("echo"))
            .args(["UDP_RR", "192.0.2.1:9000"]),
    );
    assert_says(
        &client,
        &[": AF_XDP", "1 B Transactions", "1400 B Transactions"],
    );
    for end in [&pair.a, &pair.b] {
        assert_eq!(end.udp_counters().unwrap(), Default::default());
    }
}

#[test]
fn forward_relays_on_both_queues_without_a_copy() {
    require_privileges!();
    let output = output(&mut Command::new(example("forward")));
    assert_says(
        &output,
        &["In: received_fast 4096 Out: sent_fast 4096 4096 datagrams reached the target intact"],
    );
    assert_eq!(
        output.matches("2048 forwarded, 0 refused").count(),
        2,
        "{output}"
    );
}

#[test]
fn daq_accounts_for_every_packet() {
    require_privileges!();
    let output = output(&mut Command::new(example("daq")));
    assert_says(
        &output,
        &[
            ": AF_XDP",
            "sent 262,144",
            "lost in between 0 duplicates 0 invalid 0",
        ],
    );
    let [processed, dropped, discarded] = ["processed", "recorder's socket", "detector's device"]
        .map(|label| number_after(&output, label));
    assert!(processed > 0 && number_after(&output, "received_fast") > 0);
    assert_eq!(processed + dropped + discarded, 262_144, "{output}");
}

#[test]
fn without_privileges_each_demo_runs_on_the_kernel_and_prints_the_real_command() {
    for (name, result) in [
        ("echo", "1400 B xudp on the kernel"),
        ("forward", "4096 datagrams reached the target intact"),
        ("daq", "sent 262,144"),
    ] {
        let output = output(&mut unprivileged(name));
        assert_says(
            &output,
            &[result, "the kernel's UDP on loopback", "run: sudo /"],
        );
    }
}
