use std::io::{BufRead, BufReader, ErrorKind};
use std::path::PathBuf;
use std::process::Stdio;
use std::{env, fs, panic, thread};

use xudp_testbed::{
    Background, Namespace, PATIENCE, Pair, allowed_cpus, find_tool, pin_to_cpu, require_privileges,
    require_tool, wait_until,
};

use crate::rerun;

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

fn identity() -> PathBuf {
    fs::read_link(OWN_NAMESPACE).unwrap()
}

#[test]
fn every_way_in_leads_inside_and_leaves_the_caller_outside() {
    require_privileges!();
    let outside = identity();
    let namespace = Namespace::new().unwrap();
    let inside = namespace.run(identity);
    assert_ne!(inside, outside);

    assert_eq!(namespace.spawn(identity).join().unwrap(), inside);
    let entered = thread::scope(|scope| {
        scope
            .spawn(|| namespace.enter().map(|()| identity()))
            .join()
    });
    assert_eq!(entered.unwrap().unwrap(), inside);
    let printed = namespace
        .command("readlink")
        .arg(OWN_NAMESPACE)
        .output()
        .unwrap()
        .stdout;
    assert_eq!(
        String::from_utf8(printed).unwrap().trim(),
        inside.as_os_str()
    );
    assert_eq!(
        namespace.tool("readlink", OWN_NAMESPACE).unwrap().trim(),
        inside.as_os_str()
    );
    assert_eq!(identity(), outside);
}

#[test]
fn a_command_that_cannot_enter_does_not_run() {
    use std::os::unix::process::CommandExt;
    require_privileges!();
    let namespace = Namespace::new().unwrap();
    // The child gives up root before it tries to enter.
    let outcome = namespace.command("true").uid(65534).status();
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PermissionDenied);
}

#[test]
fn a_panic_inside_reaches_the_caller() {
    require_privileges!();
    let namespace = Namespace::new().unwrap();
    let payload = panic::catch_unwind(|| namespace.run(|| panic::panic_any(7_u8))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&7_u8));
}

#[test]
fn settings_stay_inside() {
    require_privileges!();
    let read = || fs::read_to_string("/proc/sys/net/ipv4/ip_default_ttl").unwrap();
    let (changed, other) = (Namespace::new().unwrap(), Namespace::new().unwrap());
    changed.sysctl("net.ipv4.ip_default_ttl", 33).unwrap();
    assert_eq!(
        (changed.run(read), other.run(read)),
        ("33\n".into(), "64\n".into())
    );

    for key in ["kernel.no_such_setting", "net/../kernel/no_such_setting"] {
        assert_eq!(
            changed.sysctl(key, 1).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
}

#[test]
fn failures_name_the_command_or_the_package() {
    let missing = find_tool("xudp-no-such-tool").unwrap_err().to_string();
    assert!(missing.contains("install the package"), "{missing}");

    require_privileges!();
    let failed = Namespace::new()
        .unwrap()
        .ip("link show dev absent")
        .unwrap_err()
        .to_string();
    assert!(
        failed.contains("`ip link show dev absent`") && failed.contains("does not exist"),
        "{failed}"
    );
}

#[test]
fn a_pinned_thread_has_one_cpu() {
    let last = *allowed_cpus().unwrap().last().unwrap();
    let pinned = thread::spawn(move || pin_to_cpu(last).and_then(|()| allowed_cpus()));
    assert_eq!(pinned.join().unwrap().unwrap(), [last]);
    assert!(pin_to_cpu(usize::MAX).is_err());
}

/// In the environment of a test that this program has started again, to play another part.
pub const AS_CHILD: &str = "XUDP_TESTBED_TEST_CHILD";

/// Tells the parent that we are set up, and waits to be killed.
pub fn await_death() -> ! {
    println!("\nready");
    thread::sleep(2 * PATIENCE);
    panic!("the parent did not kill us");
}

/// Starts `child` and returns once it has reached [`await_death`].
pub fn start_doomed(mut child: std::process::Command) -> Background {
    child.env(AS_CHILD, "1").stdout(Stdio::piped());
    let mut child = Background::start(child).unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(
        lines.any(|line| line.unwrap() == "ready"),
        "the child failed"
    );
    child
}

#[test]
fn a_killed_process_leaves_nothing_behind() {
    require_privileges!();
    if env::var_os(AS_CHILD).is_some() {
        let home = Namespace::new().unwrap();
        let pair = Pair::between(&home, &Namespace::new().unwrap(), 0).unwrap();
        let mut sleep = home.command("sleep");
        sleep.arg((2 * PATIENCE).as_secs().to_string());
        let _server = home.run(|| Background::start(sleep)).unwrap();
        // Into the namespace in which our parent started us, and watches.
        pair.b
            .ip(format!(
                "link set dev {} netns {}",
                pair.b.interface,
                std::process::id()
            ))
            .unwrap();
        await_death();
    }

    let observer = Namespace::new().unwrap();
    let child = rerun("namespace::a_killed_process_leaves_nothing_behind");
    let mut inside = observer.command(child.get_program());
    inside.args(child.get_args());
    let child = start_doomed(inside);

    let link_exists = || observer.ip("link show").unwrap().contains("xudp-b0");
    assert!(link_exists());
    drop(child);
    wait_until(
        "the dead process's namespace to take its veth along",
        || !link_exists(),
    );
}

#[test]
fn a_skip_is_loud_or_a_failure() {
    if env::var_os(AS_CHILD).is_some() {
        require_tool!("xudp-no-such-tool");
        panic!("the test went on without its tool");
    }
    for (required, passes, says) in [("0", true, "SKIPPED"), ("1", false, "forbids skipping")] {
        let mut child = rerun("namespace::a_skip_is_loud_or_a_failure");
        let output = child
            .env(AS_CHILD, "1")
            .env("XUDP_REQUIRE_PRIVILEGES", required)
            .output()
            .unwrap();
        assert_eq!(output.status.success(), passes);
        assert!(String::from_utf8_lossy(&output.stderr).contains(says));
    }
}
