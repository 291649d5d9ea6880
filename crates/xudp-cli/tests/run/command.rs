//! The command itself: its choices, refusals, signals and files.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use xudp_testbed::{Namespace, Pair, require_privileges, wait_until};

use crate::rig::{Ended, Process, command, compile, run_c, scratch};
use crate::support::{succeed, text, with_bpffs, xudp, xudp_in};

fn shell(host: &Namespace, flags: &str, script: &str) -> Process {
    let mut command = command(host, Some(flags), "sh");
    command.args(["-c", script]);
    Process::start(command, "")
}

#[track_caller]
fn assert_refused(ended: Ended, code: i32, words: &str) {
    assert!(
        ended.status.code() == Some(code) && ended.errors.contains(words),
        "{}: {}",
        ended.status,
        ended.errors
    );
    assert_eq!(ended.output, "");
}

#[test]
fn it_passes_signals_on_and_ends_as_the_program_does() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let script = "trap 'echo usr1' USR1; trap 'exit 7' TERM; echo $LD_PRELOAD; for i in $(seq 3000); do sleep 0.02; done";
    let running = shell(&pair.a, "--quiet", script);
    wait_until("the traps", || running.output().ends_with('\n'));
    let library = running.output().trim().to_owned();
    assert!(Path::new(&library).is_file());
    running.signal(Signal::SIGUSR1);
    wait_until("the signal", || running.output().ends_with("usr1\n"));
    let ended = running.terminate();
    assert_eq!((ended.status.code(), &*ended.errors), (Some(7), ""));
    assert!(!Path::new(&library).parent().unwrap().exists());
    assert_eq!(
        shell(&pair.a, "", "kill -KILL $$").wait().status.code(),
        Some(137)
    );
}

#[test]
fn the_library_stays_for_a_daemon() {
    require_privileges!();
    let (pair, scratch) = (Pair::new().unwrap(), scratch());
    let folder = scratch.0.display();
    let script = format!(
        "cd {folder}; echo $LD_PRELOAD; (for i in $(seq 3000); do [ -e go ] && break; sleep 0.02; done; env true 2>said; mv said done) &"
    );
    let ended = shell(&pair.a, "", &script).succeed();
    let kept = Path::new(ended.output.trim()).parent().unwrap();
    File::create(scratch.0.join("go")).unwrap();
    wait_until("the daemon to end", || scratch.0.join("done").exists());
    fs::remove_dir_all(kept).unwrap();
    assert!(
        ended.errors.contains(&format!("remove {}", kept.display())),
        "{}",
        ended.errors
    );
    assert_eq!(fs::read_to_string(scratch.0.join("done")).unwrap(), "");
}

#[test]
fn it_takes_the_named_the_prepared_or_the_only_interface() {
    require_privileges!();
    with_bpffs(|| {
        let pair = Pair::builder().veth().build().unwrap();
        let (host, first) = (&pair.a, &pair.a.interface);
        let named = |flags: &str| shell(host, flags, "echo $XUDP_INTERFACE").wait();
        assert_eq!(named("").output.trim(), first);
        let other = Pair::between(host, &pair.b, 1).unwrap();
        let second = &other.a.interface;
        assert_refused(
            named(""),
            125,
            &format!("({first}, {second}); choose with -i"),
        );
        assert_refused(
            named("-i nothing"),
            125,
            "there is no interface \"nothing\"",
        );
        assert_eq!(named(&format!("-i {second}")).output.trim(), second);
        succeed(xudp_in(host, &format!("attach {first}")));
        let ended = run_c(&pair, Some(""), "scenarios", "daemon");
        ended.assert_fast(180);
        assert!(
            ended.errors.contains(&format!("  {first}: AF_XDP")),
            "{}",
            ended.errors
        );
        assert_refused(
            shell(&Namespace::new().unwrap(), "", "echo").wait(),
            125,
            "no interface here",
        );
    });
}

#[test]
fn flags_reach_the_sockets_and_the_summary_has_the_cure() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let flags = "--queues 0 --memory 8M --wait sleep --firewall bypass --polling interrupts --steering off --mode required";
    run_c(&pair, Some(flags), "scenarios", "edges").assert_fast(360);
    let ended = run_c(&pair, Some("--mode kernel"), "scenarios", "edges");
    assert_eq!(ended.counts(), [0, 300, 0, 100, 0]);
    assert!(
        ended.errors.contains("0.0.0.0:9000") && ended.errors.contains("the mode is `kernel`"),
        "{}",
        ended.errors
    );
    assert_refused(
        shell(&pair.a, "--mode required -i lo", "echo").wait(),
        125,
        "not an Ethernet NIC",
    );
    let mut misspelt = command(&pair.a, Some(""), "true");
    misspelt.env("XUDP_WAIT", "busy");
    assert_refused(Process::start(misspelt, "").wait(), 125, "XUDP_WAIT");
}

#[test]
fn the_summary_is_saved_as_json_or_refused_at_once() {
    require_privileges!();
    let (pair, scratch) = (Pair::new().unwrap(), scratch());
    let file = scratch.0.join("summary.json");
    let flags = format!("--quiet --mode kernel --summary {}", file.display());
    assert_eq!(run_c(&pair, Some(&flags), "scenarios", "edges").errors, "");
    let saved: serde_json::Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let busiest = &saved["sockets"][0];
    assert_eq!(busiest["address"], "0.0.0.0:9000", "{saved}");
    let counts = [
        "received_fast",
        "received_kernel",
        "sent_fast",
        "sent_kernel",
    ];
    assert_eq!(
        counts.map(|key| busiest[key].as_u64()),
        [0, 300, 0, 100].map(Some)
    );
    assert_eq!(saved["others"]["sockets"], 0);
    let unwritable = shell(&pair.a, "--summary /nonexistent/summary", "echo");
    assert_refused(unwritable.wait(), 125, "cannot write /nonexistent/summary");
}

#[test]
fn a_user_gets_five_capabilities_and_no_more() {
    require_privileges!();
    let pair = Pair::new().unwrap();
    let ended = shell(
        &pair.a,
        "--user nobody",
        "id -u; id -G; echo $USER; grep CapPrm /proc/self/status",
    )
    .succeed();
    assert_eq!(
        ended.output,
        "65534\n65534\nnobody\nCapPrm:\t0000008000007400\n"
    );
}

#[test]
fn it_says_at_once_why_it_cannot_help_a_program() {
    require_privileges!();
    let (pair, scratch) = (Pair::new().unwrap(), scratch());
    // The section is one that Go's linker writes.
    let script = r##"cd "$0"; echo 'int main(void) { return 0; }' > a.c; gcc -static a.c -o static; gcc a.c -o setuid
        objcopy --add-section .go.buildinfo=a.c setuid go; chown 65534 setuid; chmod u+s setuid
        echo "#! $PWD/static -x" > script; chmod +x script"##;
    let mut build = Command::new("sh");
    build.args(["-ec", script]).arg(&scratch.0);
    succeed(build);
    for (name, code, words) in [
        ("static", 126, "linked statically"),
        ("script", 126, "linked statically"),
        ("go", 126, "a Go program"),
        ("setuid", 126, "setuid"),
        ("a.c", 126, "Permission denied"),
        ("nothing", 127, "there is no program"),
    ] {
        let started = command(&pair.a, Some(""), scratch.0.join(name));
        assert_refused(Process::start(started, "").wait(), code, words);
    }
}

#[test]
fn the_saved_library_works_alone_and_says_nothing() {
    require_privileges!();
    let (pair, scratch) = (Pair::new().unwrap(), scratch());
    let library = scratch.0.join("libxudp_preload.so");
    succeed(xudp(&format!("run --save-library {}", library.display())));
    fs::set_permissions(&library, Permissions::from_mode(0o644)).unwrap();
    let mut program = command(&pair.a, None, compile("scenarios"));
    program
        .env("LD_PRELOAD", library)
        .env("XUDP_INTERFACE", &pair.a.interface);
    program.stdin(
        pair.b
            .run(|| File::open("/proc/thread-self/ns/net"))
            .unwrap(),
    );
    let ended = Process::start(program, "closes_all").succeed();
    assert_eq!(ended.output + &ended.errors, "");
    let kernel = pair.a.udp_counters().unwrap();
    assert!(
        kernel.in_datagrams + kernel.out_datagrams < 60,
        "{kernel:?}"
    );
}

#[test]
fn a_profile_opens_in_xudp_report() {
    require_privileges!();
    let (pair, scratch) = (Pair::new().unwrap(), scratch());
    let folder = scratch.0.display();
    let ended = run_c(
        &pair,
        Some(&format!("--profile {folder}/run.json")),
        "scenarios",
        "edges",
    );
    let report = xudp(&format!(
        "report {folder}/run.json --html {folder}/page.html --hlog {folder}/log --trace {folder}/trace"
    ));
    let table = text(&succeed(report).stdout);
    let [fast_in, _, fast_out, ..] = ended.counts();
    for (stage, count) in [("verify and copy", fast_in), ("kick", fast_out)] {
        let row = table
            .lines()
            .find_map(|line| line.trim_start().strip_prefix(stage));
        assert_eq!(
            row.expect(&table).split_whitespace().next(),
            Some(&*count.to_string()),
            "{table}"
        );
    }
    let page = fs::read_to_string(scratch.0.join("page.html")).unwrap();
    assert!(!table.contains("round trip") && page.contains("The program's sends and receives"));
    assert_refused(
        shell(&pair.a, "--profile /nonexistent/run.json", "echo").wait(),
        125,
        "cannot write",
    );
}
