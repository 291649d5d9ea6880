//! Starting the command and reading what it prints.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, Command, Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use serde_json::Value;
use xudp_testbed::{Namespace, wait_until};

pub const XUDP: &str = env!("CARGO_BIN_EXE_xudp");

/// A run that ends by its count, and that no load on the machine makes late.
pub const PATIENT: &str = "--duration 600 --timeout 60 --warmup 0";

pub fn xudp(arguments: &str) -> Command {
    with_arguments(Command::new(XUDP), arguments)
}

pub fn xudp_in(host: &Namespace, arguments: &str) -> Command {
    with_arguments(host.command(XUDP), arguments)
}

pub fn unprivileged(arguments: &str) -> Command {
    if !geteuid().is_root() {
        return xudp(arguments);
    }
    // `nobody` may be unable to reach the program by its path.
    let mut command = Command::new("/proc/self/fd/0");
    command
        .stdin(File::open(XUDP).unwrap())
        .uid(65534)
        .gid(65534);
    with_arguments(command, arguments)
}

fn with_arguments(mut command: Command, arguments: &str) -> Command {
    command.args(arguments.split_whitespace());
    command.env_remove("RUST_LOG").env_remove("XUDP_MODE");
    command
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[track_caller]
pub fn succeed(mut command: Command) -> Output {
    let output = command.output().unwrap();
    let (out, err) = (text(&output.stdout), text(&output.stderr));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{out}{err}",
        output.status
    );
    output
}

#[track_caller]
pub fn json(command: Command) -> Value {
    serde_json::from_slice(&succeed(command).stdout).unwrap()
}

/// What a command says when it fails with an exit code, and not by a panic.
#[track_caller]
pub fn complaint(mut command: Command) -> String {
    let output = command.output().unwrap();
    let said = text(&output.stderr);
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{command:?}: {}\n{said}",
        output.status
    );
    said
}

/// A command in the background, which is killed if the test fails.
pub struct Running {
    child: Child,
    stderr: BufReader<ChildStderr>,
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        let piped = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        Self { child, stderr }
    }

    /// Starts `serve` or `sink` on the fast path, and waits until it listens.
    pub fn listening(host: &Namespace, arguments: &str) -> Self {
        let arguments = format!("{arguments} --mode required --duration 600 --json");
        let mut running = Self::start(xudp_in(host, &arguments));
        let line = running.remark();
        assert!(line.contains(" on ") && line.contains(": AF_XDP"), "{line}");
        running
    }

    pub fn remark(&mut self) -> String {
        let mut line = String::new();
        self.stderr.read_line(&mut line).unwrap();
        line
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends SIGINT, and returns the exit code and the output.
    pub fn interrupt(mut self) -> (Option<i32>, String) {
        kill(Pid::from_raw(self.id() as i32), Signal::SIGINT).unwrap();
        wait_until("the command to end", || {
            self.child.try_wait().unwrap().is_some()
        });
        let mut output = String::new();
        let mut stdout = self.child.stdout.take().unwrap();
        stdout.read_to_string(&mut output).unwrap();
        (self.child.wait().unwrap().code(), output)
    }

    /// Ends a server, and returns its totals.
    pub fn totals(self) -> Value {
        let (code, output) = self.interrupt();
        assert_eq!(code, Some(0), "{output}");
        serde_json::from_str(&output).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
pub fn assert_bypassed_the_kernel(host: &Namespace) {
    let counters = host.udp_counters().unwrap();
    assert_eq!((counters.in_datagrams, counters.out_datagrams), (0, 0));
}

/// An object's keys, in alphabetical order.
pub fn keys(object: &Value) -> String {
    let mut keys: Vec<_> = object.as_object().unwrap().keys().cloned().collect();
    keys.sort();
    keys.join(" ")
}

/// A folder that goes with the test.
pub struct Scratch(pub std::path::PathBuf);

impl Scratch {
    pub fn new(test: &str) -> Self {
        let folder = std::env::temp_dir().join(format!("xudp-{test}-{}", std::process::id()));
        std::fs::create_dir_all(&folder).unwrap();
        Self(folder)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// The command inside `host`, as `nobody` with those capabilities, such as `+net_raw,+bpf`.
pub fn xudp_as_nobody(host: &Namespace, capabilities: &str, arguments: &str) -> Command {
    let mut command = host.command("setpriv");
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
    command.args(["--inh-caps", capabilities, "--ambient-caps", capabilities]);
    command
        .arg("/proc/self/fd/0")
        .stdin(File::open(XUDP).unwrap());
    with_arguments(command, arguments)
}

/// Runs a test on a thread with a mount namespace of its own, where it alone sees a new bpffs.
pub fn with_bpffs(test: impl FnOnce() + Send) {
    use nix::mount::{MsFlags, mount};
    const NONE: Option<&str> = None;
    let work = || {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
        mount(
            Some("bpf"),
            "/sys/fs/bpf",
            Some("bpf"),
            MsFlags::empty(),
            NONE,
        )
        .unwrap();
        test();
    };
    std::thread::scope(|scope| xudp_cli::threads::join(scope.spawn(work)));
}
