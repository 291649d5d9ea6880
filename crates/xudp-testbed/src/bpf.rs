//! BPF programs of a few instructions, as stand-ins for an operator's.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null;

/// The kernel's names for hooks and program types.
pub use libbpf_rs::libbpf_sys as sys;

use crate::{Cgroup, context, in_lab};

/// Datagrams with this port at the far end, and at least this many bytes, are forbidden.
pub const FORBIDDEN: u16 = 666;

/// Classic BPF that drops forbidden datagrams by their length, for `tc filter add ... bpf
/// direct-action bytecode`. It needs no action module.
pub fn classic_forbidding() -> String {
    format!("4,128 0 0 0,53 0 1 {FORBIDDEN},6 0 0 2,6 0 0 0")
}

/// What a program does.
#[derive(Clone, Copy, Debug)]
pub enum Conduct {
    /// It always returns this.
    Returns(i32),
    /// It refuses forbidden datagrams. On `recvmsg`, which cannot refuse, it changes their port.
    Forbids,
}

/// Where a program goes.
#[derive(Clone, Copy, Debug)]
pub enum Place<'a> {
    /// On a hook of a cgroup.
    Cgroup(&'a Cgroup, sys::bpf_attach_type),
    /// On the way in to an interface of the calling thread's namespace, by tcx.
    TcxIngress(u32),
    /// On the way out.
    TcxEgress(u32),
    /// On an interface of the calling thread's namespace, as its XDP program.
    Xdp(u32),
    /// On the socket lookup of the calling thread's namespace.
    SkLookup,
    /// On a netfilter hook of the calling thread's namespace, for a family.
    Netfilter {
        /// `NFPROTO_IPV4` or `NFPROTO_IPV6`.
        family: i32,
        /// `NF_INET_LOCAL_IN` and so on.
        hook: i32,
    },
    /// On a security hook of the whole machine. Only the lab guest allows it.
    Lsm(&'a CStr),
}

/// An opcode, the source and destination registers in one byte, an offset and a value.
type Instruction = (u8, u8, i16, i32);

const EXIT: Instruction = (0x95, 0, 0, 0);

const fn result(value: i32) -> Instruction {
    (0xb7, 0, 0, value)
}

fn assemble(
    kind: sys::bpf_prog_type,
    hook: sys::bpf_attach_type,
    conduct: Conduct,
) -> Vec<Instruction> {
    const LOAD_WORD: u8 = 0x61;
    const LOAD_HALF: u8 = 0x69;
    const SKIP_IF_LESS: u8 = 0xa5;
    const SKIP_IF_OTHER: u8 = 0x55;
    if let Conduct::Returns(value) = conduct {
        return vec![result(value), EXIT];
    }
    let (len, port) = (i32::from(FORBIDDEN), i32::from(FORBIDDEN.to_be()));
    // The field of the context to load, how to judge it, and the results for passing and refusing.
    let (load, field, skip, value, pass, refuse) = match kind {
        sys::BPF_PROG_TYPE_SCHED_CLS => (LOAD_WORD, 0, SKIP_IF_LESS, len, 0, 2),
        sys::BPF_PROG_TYPE_CGROUP_SKB => (LOAD_WORD, 0, SKIP_IF_LESS, len, 1, 0),
        sys::BPF_PROG_TYPE_CGROUP_SOCK_ADDR => (LOAD_WORD, 24, SKIP_IF_OTHER, port, 1, 0),
        sys::BPF_PROG_TYPE_SK_LOOKUP => (LOAD_HALF, 36, SKIP_IF_OTHER, port, 1, 0),
        _ => panic!("a program of type {kind} cannot forbid"),
    };
    let action = match hook {
        // Stores register 0, which is 1, in the field.
        sys::BPF_CGROUP_UDP4_RECVMSG | sys::BPF_CGROUP_UDP6_RECVMSG => (0x63, 0x01, field, 0),
        _ => result(refuse),
    };
    vec![
        result(pass),
        (load, 0x12, field, 0),
        (skip, 2, 1, value),
        action,
        EXIT,
    ]
}

fn descriptor(doing: &str, result: i32) -> io::Result<OwnedFd> {
    match result {
        ..0 => Err(context(doing, io::Error::from_raw_os_error(-result))),
        // SAFETY: the callers pass what libbpf has just opened, which has no other owner.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
    }
}

/// Loads a program and attaches it nowhere.
pub fn load(
    kind: sys::bpf_prog_type,
    hook: sys::bpf_attach_type,
    attach_btf_id: u32,
    conduct: Conduct,
) -> io::Result<OwnedFd> {
    let encode = |(code, registers, off, imm): Instruction| {
        let mut instruction = sys::bpf_insn {
            code,
            off,
            imm,
            ..Default::default()
        };
        instruction.set_dst_reg(registers & 0xf);
        instruction.set_src_reg(registers >> 4);
        instruction
    };
    let code: Vec<_> = assemble(kind, hook, conduct)
        .into_iter()
        .map(encode)
        .collect();
    let mut options = sys::bpf_prog_load_opts {
        sz: size_of::<sys::bpf_prog_load_opts>() as _,
        expected_attach_type: hook,
        attach_btf_id,
        ..Default::default()
    };
    let (licence, len) = (c"GPL".as_ptr(), code.len() as _);
    // SAFETY: the pointers and the length describe live values, and libbpf keeps none of them.
    let fd = unsafe { sys::bpf_prog_load(kind, null(), licence, code.as_ptr(), len, &mut options) };
    descriptor("loading a BPF program", fd)
}

/// A program's place on its hook, which dropping ends.
#[derive(Debug)]
pub struct Attached(OwnedFd);

impl Drop for Attached {
    /// Closing is not enough while a child between fork and exec shares the descriptor.
    fn drop(&mut self) {
        // SAFETY: the call takes no pointer. A link of a kind that refuses goes with its descriptor.
        unsafe { sys::bpf_link_detach(self.0.as_raw_fd()) };
    }
}

/// Attaches a new program.
pub fn attach(place: Place<'_>, conduct: Conduct) -> io::Result<Attached> {
    let mut options = sys::bpf_link_create_opts {
        sz: size_of::<sys::bpf_link_create_opts>() as _,
        ..Default::default()
    };
    let (mut file, mut index, mut btf_id) = (None, 0, 0);
    let (kind, hook) = match place {
        Place::Cgroup(cgroup, hook) => {
            file = Some(cgroup.open()?);
            (cgroup_program_type(hook), hook)
        }
        Place::TcxIngress(interface) | Place::TcxEgress(interface) => {
            index = interface as i32;
            let is_egress = matches!(place, Place::TcxEgress(_));
            (
                sys::BPF_PROG_TYPE_SCHED_CLS,
                sys::BPF_TCX_INGRESS + u32::from(is_egress),
            )
        }
        Place::Xdp(interface) => {
            index = interface as i32;
            (sys::BPF_PROG_TYPE_XDP, sys::BPF_XDP)
        }
        Place::SkLookup => {
            file = Some(File::open("/proc/thread-self/ns/net")?);
            (sys::BPF_PROG_TYPE_SK_LOOKUP, sys::BPF_SK_LOOKUP)
        }
        Place::Netfilter { family, hook } => {
            options.__bindgen_anon_1.netfilter.pf = family as u32;
            options.__bindgen_anon_1.netfilter.hooknum = hook as u32;
            options.__bindgen_anon_1.netfilter.priority = 7;
            (sys::BPF_PROG_TYPE_NETFILTER, sys::BPF_NETFILTER)
        }
        Place::Lsm(name) => {
            assert!(in_lab(), "an LSM program would act on the whole machine");
            // SAFETY: libbpf only reads the C string.
            let id = unsafe { sys::libbpf_find_vmlinux_btf_id(name.as_ptr(), sys::BPF_LSM_MAC) };
            btf_id = u32::try_from(id).map_err(io::Error::other)?;
            (sys::BPF_PROG_TYPE_LSM, sys::BPF_LSM_MAC)
        }
    };
    let program = load(kind, hook, btf_id, conduct)?;
    let target = file.as_ref().map_or(index, AsRawFd::as_raw_fd);
    // SAFETY: `options` states its own size and holds no pointer.
    let link = unsafe { sys::bpf_link_create(program.as_raw_fd(), target, hook, &options) };
    descriptor("attaching a BPF program", link).map(Attached)
}

fn cgroup_program_type(hook: sys::bpf_attach_type) -> sys::bpf_prog_type {
    match hook {
        sys::BPF_CGROUP_INET_INGRESS | sys::BPF_CGROUP_INET_EGRESS => sys::BPF_PROG_TYPE_CGROUP_SKB,
        sys::BPF_CGROUP_INET_SOCK_CREATE => sys::BPF_PROG_TYPE_CGROUP_SOCK,
        sys::BPF_CGROUP_DEVICE => sys::BPF_PROG_TYPE_CGROUP_DEVICE,
        sys::BPF_CGROUP_SYSCTL => sys::BPF_PROG_TYPE_CGROUP_SYSCTL,
        _ => sys::BPF_PROG_TYPE_CGROUP_SOCK_ADDR,
    }
}
