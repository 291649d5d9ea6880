//! The files in `deploy/`, under the programs that they are for. Those act on a whole machine, so
//! `cargo xtask lab` unpacks them into a guest.

use std::fs;
use std::net::UdpSocket;
use std::path::{Path, PathBuf};
use std::process::Command;

use xudp_testbed::{Background, Cgroup, Namespace, PATIENCE, Pair, in_lab, wait_until};

use crate::support::*;

/// CAP_NET_ADMIN, CAP_NET_RAW and CAP_BPF.
const THREE_CAPABILITIES: u64 = 1 << 12 | 1 << 13 | 1 << 39;
const IPC_LOCK: u64 = 1 << 14;
const ECHOES: u64 = 50;

fn deployed(name: &str) -> PathBuf {
    assert!(in_lab(), "this test changes the machine");
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../deploy")
        .join(name)
}

fn echo_through(host: &Namespace, server: &str) {
    let client = host.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    client.connect(server).unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    for request in (0..ECHOES).map(u64::to_be_bytes) {
        let mut reply = [0; 8];
        client.send(&request).unwrap();
        assert_eq!((client.recv(&mut reply).unwrap(), reply), (8, request));
    }
}

/// The process is not root, and has just these capabilities. Returns its status.
#[track_caller]
fn assert_confined(process: &str, capabilities: u64) -> String {
    let status = fs::read_to_string(format!("/proc/{}/status", process.trim())).unwrap();
    let is_confined =
        !status.contains("Uid:\t0\t") && status.contains(&format!("CapEff:\t{capabilities:016x}"));
    assert!(is_confined, "{status}");
    status
}

/// systemd as the first process of its own namespaces, with udev and no unit but ours.
struct Systemd(Background);

impl Systemd {
    const BOOT: &str = r#"
        install "$XUDP" /usr/local/bin/xudp
        mount -t sysfs sysfs /sys; mount -t cgroup2 cgroup2 /sys/fs/cgroup
        mount -t bpf -o mode=700 bpf /sys/fs/bpf; mount -t tmpfs -o mode=755 run /run
        mkdir -p /etc/systemd/system; mount -t tmpfs units /etc/systemd/system; cd /etc/systemd/system
        for target in sysinit basic network-pre network-online multi-user; do echo '[Unit]' >$target.target; done
        mkdir service.d
        printf '%s\n' [Service] StandardOutput=append:/run/log PassEnvironment=XUDP_TEST_ENDLESS_LEASE >service.d/lab.conf
        /lib/systemd/systemd-udevd --daemon; udevadm trigger --settle --subsystem-match=net
        export container=lab SYSTEMD_UNIT_PATH=$PWD SYSTEMD_GENERATOR_PATH=/nonexistent
        exec /lib/systemd/systemd --unit=multi-user.target --log-target=console"#;

    fn boot(host: &Namespace) -> Self {
        let mut command = host.command("unshare");
        command.args([
            "--pid",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-ec",
            Self::BOOT,
        ]);
        command.env("XUDP", XUDP);
        let systemd = Self(Background::start(command).unwrap());
        wait_until("systemd to run", || {
            let mut ask = systemd.command("systemctl is-active multi-user.target");
            ask.output().unwrap().status.success()
        });
        systemd
    }

    fn command(&self, script: &str) -> Command {
        let spaces = format!("/proc/{}/ns", self.0.id());
        let mut command = Command::new("nsenter");
        command.arg(format!("--pid={spaces}/pid_for_children"));
        command.args([
            format!("--mount={spaces}/mnt"),
            format!("--net={spaces}/net"),
        ]);
        command.args(["sh", "-ec", script]);
        command
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        let logged = format!("{script} || {{ cat /run/log; false; }}");
        text(&succeed(self.command(&logged)).stdout)
    }

    /// Starts the echo service, uses it, and stops it.
    fn serves(&self, pair: &Pair) {
        self.run("truncate -s 0 /run/log; systemctl enable --now xudp-echo");
        wait_until("the service to report", || {
            !self.run("cat /run/log").is_empty()
        });
        let log = self.run("cat /run/log");
        assert!(
            log.contains("192.0.2.1:9000; xudp-a0: AF_XDP zero-copy"),
            "{log}"
        );
        pair.b.wait_until_ready().unwrap();
        echo_through(&pair.b, "192.0.2.1:9000");
        assert_bypassed_the_kernel(&pair.a);
        let members = "system.slice/xudp-echo.service/cgroup.procs";
        let service = fs::read_to_string(Cgroup::mount_point().unwrap().join(members));
        let status = assert_confined(&service.unwrap(), THREE_CAPABILITIES);
        assert!(status.contains("Seccomp:\t2"), "{status}");
        self.run("systemctl stop xudp-echo");
    }
}

#[test]
#[ignore = "needs the lab guest"]
fn the_units_run_under_systemd_alone_and_together() {
    let [echo, attach] = ["xudp-echo.service", "xudp-attach@.service"].map(deployed);
    let pair = Pair::new().unwrap();
    let systemd = Systemd::boot(&pair.a);
    let has_program = || pair.a.ip("link show xudp-a0").unwrap().contains("prog/xdp");
    systemd.run(&format!("cp {echo:?} /etc/systemd/system"));
    systemd.serves(&pair);
    assert!(!has_program());

    // As their comments say for a service that is not root.
    let unit = "/etc/systemd/system/xudp-attach@.service";
    systemd.run(&format!("sed 's/^#Exec/Exec/' {attach:?} >{unit}"));
    systemd.run("echo xudp-echo:x:4711:65534::/:/bin/false >>/etc/passwd");
    systemd.run(r#"systemctl enable --now "xudp-attach@$(systemd-escape xudp-a0)""#);
    systemd.serves(&pair);
    assert!(has_program());
}

/// Podman reads the file as Kubernetes does, but there is no kubelet or CNI plug-in here.
#[test]
#[ignore = "needs the lab guest"]
fn the_pod_runs_under_podman() {
    let (pod, host) = (deployed("pod.yaml"), Namespace::new().unwrap());
    let recipe = fs::read_to_string(&pod).unwrap();
    let setcap = recipe
        .lines()
        .find_map(|line| line.strip_prefix("#   RUN "));
    Cgroup::mount_point().unwrap();
    let settings = r#"containers = { log_driver = "k8s-file" }
        engine = { cgroup_manager = "cgroupfs", events_logger = "none" }
        network = { network_backend = "netavark" }"#;
    fs::write("/etc/containers/containers.conf", settings).unwrap();
    let storage =
        r#"storage = { driver = "vfs", graphroot = "/run/pods", runroot = "/run/pods/run" }"#;
    fs::write("/etc/containers/storage.conf", storage).unwrap();
    let run = |script: &str| {
        let mut shell = host.command("sh");
        shell.args(["-ec", script]).env("XUDP", XUDP);
        text(&succeed(shell).stdout)
    };
    run(&format!(
        r#"strip -o /usr/local/bin/xudp "$XUDP"; {}
        tar -c --xattrs --dereference -f /run/image.tar /usr/local/bin/xudp $(ldd "$XUDP" | grep -o '/[^ ]*')
        podman import /run/image.tar xudp-echo
        podman network create --subnet 203.0.113.0/24 --disable-dns pods
        # Kubernetes's default.
        sed '/^metadata:/a\  annotations: {{ seccomp.security.alpha.kubernetes.io/pod: unconfined }}' {pod:?} >/run/pod.yaml
        podman kube play --network pods --ip 203.0.113.2 --start=false /run/pod.yaml
        # Without systemd, Podman 4.3 gives the pod a cgroup that forbids even /dev/null.
        own=$(echo /sys/fs/cgroup/libpod_parent/*/); rmdir $own; mkdir $own
        podman pod start xudp-echo"#,
        setcap.unwrap()
    ));
    let log = || run("podman logs xudp-echo-echo 2>&1");
    wait_until("the pod to report", || !log().is_empty());
    assert!(
        log().contains("0.0.0.0:9000; eth0: AF_XDP copy"),
        "{}",
        log()
    );
    echo_through(&host, "203.0.113.2:9000");
    let process = run("podman inspect --format {{.State.Pid}} xudp-echo-echo");
    assert_confined(&process, THREE_CAPABILITIES | IPC_LOCK);
    let totals = run("podman stop --time 60 xudp-echo-echo >/dev/null; podman logs xudp-echo-echo");
    // With file capabilities it heeds no endless lease, so an emulator's delay costs it some.
    for counter in ["received_fast ", "sent_fast "] {
        let count = totals.split(counter).nth(1).and_then(|rest| {
            let digits = rest.split(|letter: char| !letter.is_ascii_digit()).next();
            digits?.parse::<u64>().ok()
        });
        assert!(count > Some(ECHOES / 2), "{totals}");
    }
}
