//! Keeps the CPU from predicting returns into the kernel after a system call.
//!
//! Under Linux's "Safe RET", the default on AMD's Zen 1 to 4, a kernel function's return does not pop
//! the CPU's stack of return addresses. So a system call leaves that stack full of the kernel's, and
//! the caller's next `ret` is predicted to go there. On Zen 4 that makes the *next* system call about
//! 900 cycles slower, which is a fifth of a round trip on veth. A wrong guess that leads to a harmless
//! loop of our own has no such effect.
#![allow(unsafe_code)]

use std::sync::OnceLock;

const MITIGATION: &str = "/sys/devices/system/cpu/vulnerabilities/spec_rstack_overflow";

/// Knows whether system calls leave the kernel's addresses on the return stack.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct ReturnStack {
    is_left_full: bool,
}

impl ReturnStack {
    /// This machine's. Elsewhere the stack is right after a call, and covering it would cost.
    pub fn detect() -> Self {
        static IS_LEFT_FULL: OnceLock<bool> = OnceLock::new();
        let read = || std::fs::read_to_string(MITIGATION).is_ok_and(|text| names_safe_ret(&text));
        Self {
            is_left_full: *IS_LEFT_FULL.get_or_init(read),
        }
    }

    /// Call it right after an inlined system call, before any function returns.
    #[inline(always)]
    pub fn cover(self) {
        if self.is_left_full {
            push_traps();
        }
    }
}

fn names_safe_ret(mitigation: &str) -> bool {
    mitigation.to_ascii_lowercase().contains("safe ret")
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
#[inline(always)]
fn push_traps() {
    /// How many functions may return before the next system call.
    const TRAPS: u32 = 12;
    // SAFETY: each call's address is taken off the stack at once, and without `nostack` nothing lies
    // there. A shadow stack would keep it and fault later, so a thread that has one skips all this:
    // `rdsspq` leaves its register alone if there is none, also on CPUs that do not know it.
    unsafe {
        std::arch::asm!(
            "rdsspq {shadow_stack}",
            "test {shadow_stack}, {shadow_stack}",
            "jnz 5f",
            "2: call 4f",
            "3: pause",
            "lfence",
            "jmp 3b",
            "4: add rsp, 8",
            "dec {left:e}",
            "jnz 2b",
            "5:",
            shadow_stack = inout(reg) 0u64 => _,
            left = inout(reg) TRAPS => _,
        );
    }
}

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
fn push_traps() {}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn the_mitigation_is_known_by_each_of_its_names() {
        for (text, expected) in [
            ("Mitigation: Safe RET\n", true),
            ("Mitigation: safe RET, no microcode\n", true),
            ("Vulnerable: Safe RET, no microcode\n", true),
            ("Mitigation: IBPB\n", false),
            ("Not affected\n", false),
        ] {
            assert_eq!(names_safe_ret(text), expected, "{text}");
        }
    }

    #[test]
    fn covering_keeps_the_callers_stack_and_way_back() {
        #[inline(never)]
        fn sum_to(depth: u64) -> u64 {
            let kept = black_box([depth; 16]);
            ReturnStack { is_left_full: true }.cover();
            assert_eq!(black_box(&kept), &[depth; 16]);
            depth.checked_sub(1).map_or(0, sum_to) + depth
        }
        assert_eq!(sum_to(100), 5050);
    }
}
