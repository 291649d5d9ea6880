//! A network namespace without a name.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{io, panic};

use nix::sched::{CloneFlags, setns, unshare};

use crate::{UdpCounters, context, find_tool, lab, sys, with_child};

/// Per-interface settings as (family, name, value). A new namespace inherits some of them from the
/// host; the others would delay addresses or add traffic that no test asked for.
const INTERFACE_DEFAULTS: &[(&str, &str, u8)] = &[
    ("ipv4", "accept_local", 0),
    ("ipv4", "accept_redirects", 1),
    ("ipv4", "arp_announce", 0),
    ("ipv4", "arp_filter", 0),
    ("ipv4", "arp_ignore", 0),
    ("ipv4", "forwarding", 0),
    ("ipv4", "proxy_arp", 0),
    ("ipv4", "route_localnet", 0),
    ("ipv4", "rp_filter", 0),
    ("ipv6", "accept_dad", 0),
    ("ipv6", "dad_transmits", 0),
    ("ipv6", "disable_ipv6", 0),
    ("ipv6", "forwarding", 0),
    ("ipv6", "keep_addr_on_down", 1),
    ("ipv6", "router_solicitations", 0),
];

/// A network namespace of our own making: one host of a test.
///
/// Clones are handles to the same namespace. It ends with its last handle, thread, socket and
/// process. `/sys/class/net` goes on showing the machine's own interfaces, as sysfs belongs to the
/// namespace that mounted it.
#[derive(Clone, Debug)]
pub struct Namespace {
    fd: Arc<OwnedFd>,
}

impl Namespace {
    /// Makes a namespace with loopback up, and with duplicate address detection, router
    /// solicitations, forwarding and reverse path filtering off.
    pub fn new() -> io::Result<Self> {
        let fd = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).map_err(|error| {
                context("creating a network namespace (it needs root, or CAP_SYS_ADMIN and CAP_NET_ADMIN)", error)
            })?;
            let file = File::open("/proc/thread-self/ns/net")
                .map_err(|error| context("opening the new namespace (is /proc mounted?)", error))?;
            for (family, name, value) in INTERFACE_DEFAULTS {
                for scope in ["all", "default"] {
                    write_sysctl(
                        &format!("net/{family}/conf/{scope}/{name}"),
                        &value.to_string(),
                    )?;
                }
            }
            io::Result::Ok(file)
        })?;
        let namespace = Self::from_fd(fd.into());
        namespace.ip("link set lo up")?;
        Ok(namespace)
    }

    pub(crate) fn from_fd(fd: OwnedFd) -> Self {
        Self { fd: Arc::new(fd) }
    }

    /// Moves the calling thread into the namespace for good. Threads and processes that it starts
    /// afterwards begin there too.
    pub fn enter(&self) -> io::Result<()> {
        setns(self, CloneFlags::CLONE_NEWNET)
            .map_err(|error| context("entering a network namespace", error))
    }

    /// Runs `work` on a new thread inside the namespace and waits for it.
    ///
    /// # Panics
    ///
    /// If `work` does, or, without running it, if the thread cannot enter.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.try_run(|| Ok(work()))
            .unwrap_or_else(|error| panic!("{error}"))
    }

    pub(crate) fn try_run<T: Send>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<T> {
        on_own_thread(|| self.enter().and_then(|()| work()))
    }

    /// Starts `work` on a new thread inside the namespace. A thread that cannot enter panics
    /// without running it.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let namespace = self.clone();
        thread::spawn(move || {
            namespace.enter().unwrap_or_else(|error| panic!("{error}"));
            work()
        })
    }

    /// A command that runs inside the namespace or fails to start. Bare names are looked up as by
    /// [`find_tool`].
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let program = program.as_ref();
        let bare_name = program.to_str().filter(|name| !name.contains('/'));
        let mut command = match bare_name.map(find_tool) {
            Some(Ok(path)) => Command::new(path),
            _ => Command::new(program),
        };
        // The lab's NICs may be in use by this very process.
        command.env_remove(lab::NICS_VARIABLE);
        sys::start_in(&mut command, self.fd.clone());
        command
    }

    /// Runs iproute2's `ip` inside the namespace and returns what it printed. See [`Self::tool`].
    pub fn ip(&self, arguments: impl AsRef<str>) -> io::Result<String> {
        self.tool("ip", arguments)
    }

    /// Runs a tool such as `nft` or `ethtool` inside the namespace and returns what it printed.
    ///
    /// `arguments` is split at white space; no shell sees it. A failure carries the command line
    /// and the tool's own message.
    pub fn tool(&self, name: &str, arguments: impl AsRef<str>) -> io::Result<String> {
        self.tool_with_input(name, arguments.as_ref(), Stdio::null())
    }

    /// Moves one of this namespace's interfaces to `target`, where it arrives down and without
    /// addresses.
    pub fn move_interface(&self, interface: &str, target: &Namespace) -> io::Result<()> {
        self.ip_towards(target, &format!("link set dev {interface}"))
    }

    /// Runs a few commands in one `ip` process. In the lab guest, starting one is slow.
    pub fn ip_batch(&self, commands: &[String]) -> io::Result<()> {
        let (input, mut writer) = io::pipe()?;
        // They fit the pipe's buffer, so this does not wait for the reader.
        writeln!(writer, "{}", commands.join("\n"))?;
        drop(writer);
        self.tool_with_input("ip", "-batch -", input.into())
            .map(drop)
            .map_err(|error| context(format!("running {commands:?}"), error))
    }

    /// Runs `ip ARGUMENTS netns TARGET`. Having no name, the target travels as standard input.
    pub(crate) fn ip_towards(&self, target: &Namespace, arguments: &str) -> io::Result<()> {
        let arguments = format!("{arguments} netns /proc/self/fd/0");
        self.tool_with_input("ip", &arguments, target.fd.try_clone()?.into())
            .map(drop)
    }

    fn tool_with_input(&self, name: &str, arguments: &str, input: Stdio) -> io::Result<String> {
        let mut command = Command::new(find_tool(name)?);
        command.args(arguments.split_whitespace()).stdin(input);
        // Starting it from a thread inside spares the full fork that `Self::command` needs.
        let output = self
            .try_run(|| with_child(|| command.output()))
            .map_err(|error| context(format!("starting `{name} {arguments}`"), error))?;
        if !output.status.success() {
            let message = String::from_utf8_lossy(&output.stderr);
            return Err(io::Error::other(format!(
                "`{name} {arguments}` failed ({}): {}",
                output.status,
                message.trim()
            )));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Sets one of the namespace's settings, such as `net.ipv4.ip_forward`. Separate the parts with
    /// slashes where an interface's name has a dot.
    ///
    /// Keys outside `net` are refused, because they would change the whole machine.
    pub fn sysctl(&self, key: &str, value: impl Display) -> io::Result<()> {
        let path = if key.contains('/') {
            key.to_owned()
        } else {
            key.replace('.', "/")
        };
        if !path.starts_with("net/") || path.split('/').any(|part| part == "..") {
            let message = format!(
                "sysctl {key} is not a network namespace's own: the key must lie under `net`"
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let value = value.to_string();
        self.try_run(|| write_sysctl(&path, &value))
    }

    /// Reads the namespace's kernel UDP counters.
    pub fn udp_counters(&self) -> io::Result<UdpCounters> {
        self.try_run(UdpCounters::read)
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn write_sysctl(path: &str, value: &str) -> io::Result<()> {
    fs::write(format!("/proc/sys/{path}"), value)
        .map_err(|error| context(format!("setting sysctl {path} to {value}"), error))
}

/// Runs `work` on a thread that ends with it, so that its change of namespace touches nobody else.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|payload| panic::resume_unwind(payload))
}
