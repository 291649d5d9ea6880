//! The settings that the builder and the `XUDP_*` variables share.

use std::ffi::OsString;
use std::fmt;
use std::io;
use std::str::FromStr;

/// The highest queue number, plus one.
pub(crate) const MAX_QUEUES: u32 = 1024;

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

/// Gives a setting its words, for `FromStr` and `Display`.
macro_rules! words {
    ($type:ident, $what:literal, $($word:literal => $variant:ident),+) => {
        impl FromStr for $type {
            type Err = io::Error;

            fn from_str(text: &str) -> io::Result<Self> {
                match text.trim().to_ascii_lowercase().replace('_', "-").as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(invalid(format!(
                        "{text:?} is not a {}; use one of: {}", $what, [$($word),+].join(", ")
                    ))),
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word),+ })
            }
        }
    };
}

/// How much of the fast path a socket insists on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// The best that works. If traffic takes the kernel, one warning is logged.
    #[default]
    Auto,
    /// AF_XDP on every interface of the socket, or an error from the bind. Of a wildcard's unnamed
    /// interfaces, one is enough. A shared port or a missing carrier is no error, and local and
    /// fragmented datagrams still take the kernel.
    Required,
    /// Like `Required`, and the driver must do zero-copy.
    ZeroCopy,
    /// The kernel alone.
    Kernel,
}
words!(Mode, "mode", "auto" => Auto, "required" => Required, "zero-copy" => ZeroCopy, "kernel" => Kernel);

impl Mode {
    pub(crate) fn insists(self) -> bool {
        matches!(self, Self::Required | Self::ZeroCopy)
    }
}

/// How a blocking receive waits on the fast path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Spin briefly, then sleep; stop spinning while it does not pay.
    #[default]
    Adaptive,
    /// Never sleep. This takes a whole core, and signals do not interrupt it.
    Spin,
    /// Sleep at once.
    Sleep,
}
words!(Wait, "way to wait", "adaptive" => Adaptive, "spin" => Spin, "sleep" => Sleep);

/// What to do about the host's policy, which AF_XDP skips: netfilter rules, IPsec, tc filters, cgroup
/// programs and the like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Firewall {
    /// Leave to the kernel what the policy may touch.
    #[default]
    Respect,
    /// Take the fast path regardless: its datagrams are not filtered, shaped, translated or encrypted.
    Bypass,
}
words!(Firewall, "firewall policy", "respect" => Respect, "bypass" => Bypass);

/// What runs the driver's receive loop.
///
/// A way that is not seen to work is not used: [`InterfacePath::polling`](crate::InterfacePath::polling)
/// tells which is, and a note on the path says why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Polling {
    /// The NIC's interrupts.
    #[default]
    Interrupts,
    /// Also a receive that spins, at one system call a turn. Recent kernels cannot do it on ixgbe
    /// and i40e.
    Busy,
    /// A kernel thread for each queue, each of which takes a whole core. It needs Linux 6.19.
    Threaded,
}
words!(Polling, "way to poll", "interrupts" => Interrupts, "busy" => Busy, "threaded" => Threaded);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Switch {
    Off,
    On,
}
words!(Switch, "switch", "off" => Off, "on" => On);

/// A set of receive queues, written like `0` or `0-3,6`.
///
/// ```
/// let queues: xudp::Queues = "6,0-3".parse()?;
/// assert_eq!(queues, [0, 1, 2, 3, 6].into_iter().collect());
/// assert_eq!(queues.to_string(), "0-3,6");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Queues(Vec<u32>);

impl Queues {
    /// The queue numbers, in rising order.
    pub fn as_slice(&self) -> &[u32] {
        &self.0
    }
}

impl FromIterator<u32> for Queues {
    fn from_iter<I: IntoIterator<Item = u32>>(queues: I) -> Self {
        // One more than can be valid, so that an endless range ends, and is then refused.
        let mut queues: Vec<u32> = queues.into_iter().take(MAX_QUEUES as usize + 1).collect();
        queues.sort_unstable();
        queues.dedup();
        Self(queues)
    }
}

impl IntoIterator for Queues {
    type Item = u32;
    type IntoIter = std::vec::IntoIter<u32>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl FromStr for Queues {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let number = |digits: &str| {
            digits
                .trim()
                .parse::<u32>()
                .ok()
                .filter(|&queue| queue < MAX_QUEUES)
        };
        let mut queues = std::collections::BTreeSet::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (number(first), number(last)) {
                (Some(first), Some(last)) if first <= last => queues.extend(first..=last),
                _ => {
                    return Err(invalid(format!(
                        "{text:?} is not a list of queues; use numbers below {MAX_QUEUES} and \
                         rising ranges, such as 0 or 0-3,6"
                    )));
                }
            }
        }
        Ok(queues.into_iter().collect())
    }
}

impl fmt::Display for Queues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, run) in self.0.chunk_by(|a, b| a + 1 == *b).enumerate() {
            let comma = if position == 0 { "" } else { "," };
            match run {
                [first, .., last] => write!(f, "{comma}{first}-{last}")?,
                _ => write!(f, "{comma}{}", run[0])?,
            }
        }
        Ok(())
    }
}

/// An amount of memory, written like `65536`, `512K`, `64M` or `1GiB`. All units are powers of 1024.
pub(crate) struct Bytes(pub usize);

impl FromStr for Bytes {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let unit = lower.trim_start_matches(|letter: char| letter.is_ascii_digit());
        let factor: Option<usize> = match unit.trim_start() {
            "" | "b" => Some(1),
            "k" | "kb" | "kib" => Some(1 << 10),
            "m" | "mb" | "mib" => Some(1 << 20),
            "g" | "gb" | "gib" => Some(1 << 30),
            _ => None,
        };
        let count = lower[..lower.len() - unit.len()].parse::<usize>().ok();
        let bytes = count
            .zip(factor)
            .and_then(|(count, factor)| count.checked_mul(factor));
        bytes.map(Self).ok_or_else(|| {
            invalid(format!(
                "{text:?} is not an amount of memory; use a whole number with K, M or G, such as 64M"
            ))
        })
    }
}

/// The builder's bytes for an interface's frames, else the variable's.
pub(crate) fn memory_or_env(chosen: Option<usize>) -> io::Result<Option<usize>> {
    Ok(or_env(chosen.map(Bytes), "XUDP_MEMORY")?.map(|bytes| bytes.0))
}

/// Interface names, comma-separated.
pub(crate) struct Names(pub Vec<String>);

impl FromStr for Names {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let names: Vec<String> = text.split(',').map(|name| name.trim().to_owned()).collect();
        if names.iter().any(String::is_empty) {
            return Err(invalid(format!(
                "{text:?} has an empty name; use interface names and commas, such as eth1,eth2"
            )));
        }
        Ok(Self(names))
    }
}

/// The variables that can only narrow what a process does to the host.
#[cfg(xdp)]
const HARMLESS: [&str; 3] = ["XUDP_MODE", "XUDP_QUEUES", "XUDP_WAIT"];

/// Every `XUDP_*` variable is read here. The caller of a setuid or `setcap` program has fewer rights
/// than the program, so all but the harmless ones then count as unset.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    #[cfg(xdp)]
    if xudp_progs::is_secure_execution() && !HARMLESS.contains(&name) {
        static SAID: std::sync::Once = std::sync::Once::new();
        SAID.call_once(|| {
            log::warn!(
                "{name} is ignored, as this program has privileges that its caller lacks; only {} count, so \
                 use the builder, or start it with ambient capabilities",
                HARMLESS.join(", ")
            );
        });
        return None;
    }
    Some(value)
}

/// The builder's value, else the variable's. An empty variable counts as unset.
pub(crate) fn or_env<T>(chosen: Option<T>, variable: &str) -> io::Result<Option<T>>
where
    T: FromStr<Err = io::Error>,
{
    if chosen.is_some() {
        return Ok(chosen);
    }
    let value = self::variable(variable).unwrap_or_default();
    let text = value.to_string_lossy();
    if text.trim().is_empty() {
        return Ok(None);
    }
    text.parse()
        .map(Some)
        .map_err(|error| invalid(format!("{variable}: {error}")))
}

/// What a socket was asked to be, once the builder and the environment have both spoken.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub mode: Mode,
    pub interfaces: Vec<String>,
    pub queues: Option<Queues>,
    pub memory: Option<usize>,
    pub wait: Wait,
    pub firewall: Firewall,
    pub polling: Option<Polling>,
    pub steering: bool,
    pub timestamps: bool,
    pub exclusive_multicast: bool,
    pub shares_port: bool,
    /// It is an unmodified program's: it has no selection program, and its calls must not wait for
    /// another process to leave an interface.
    pub is_interposed: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_forgive_case_spaces_and_underscores() {
        assert_eq!(" Zero_Copy\n".parse::<Mode>().unwrap(), Mode::ZeroCopy);
        assert_eq!(Mode::ZeroCopy.to_string(), "zero-copy");
    }

    #[test]
    fn a_bad_word_lists_the_good_ones() {
        let error = "fast".parse::<Wait>().unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
        assert_eq!(
            error.to_string(),
            "\"fast\" is not a way to wait; use one of: adaptive, spin, sleep"
        );
    }

    #[test]
    fn amounts_of_memory_have_binary_units() {
        let bytes = |text: &str| text.parse::<Bytes>().ok().map(|bytes| bytes.0);
        let good = ["4096", "512K", " 64 MiB", "1gb"].map(bytes);
        assert_eq!(good, [4096, 512 << 10, 64 << 20, 1 << 30].map(Some));
        let bad = ["", "M", "1.5M", "-1", "1T", "1Mé", "99999999999999G"].map(bytes);
        assert_eq!(bad, [None; 7]);
    }

    #[test]
    fn queue_lists_are_sorted_and_merged() {
        let queues: Queues = "6, 2-3,0-2 ,9".parse().unwrap();
        assert_eq!(queues.as_slice(), [0, 1, 2, 3, 6, 9]);
        assert_eq!(queues.to_string(), "0-3,6,9");
    }

    #[test]
    fn bad_queue_lists_are_refused() {
        for text in [
            "",
            "a",
            "3-1",
            "1,,2",
            "-1",
            "0-4000000000",
            "1024",
            "1-2-3",
        ] {
            assert!(text.parse::<Queues>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn an_endless_range_ends_beyond_the_limit() {
        assert_eq!(
            (0..).collect::<Queues>().as_slice().last(),
            Some(&MAX_QUEUES)
        );
    }
}
