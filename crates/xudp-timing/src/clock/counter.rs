//! The CPU's counter, one implementation per architecture.
//!
//! `detect` says whether the counter is fit to be a clock; the others may be called only if it is.
//! `read_with_cpu` adds a number that identifies the CPU, or 0 where there is none.
#![allow(unsafe_code)]

pub(super) use arch::{detect, read, read_with_cpu};

#[cfg(all(target_arch = "x86_64", not(miri)))]
mod arch {
    use crate::ClockSource;
    use std::arch::{asm, x86_64::__cpuid};

    pub fn detect() -> Option<ClockSource> {
        const RDTSCP: u32 = 1 << 27;
        const INVARIANT_TSC: u32 = 1 << 8;
        #[allow(unused_unsafe)] // Newer compilers declare it safe.
        // SAFETY: every x86-64 CPU has CPUID.
        let cpuid = |leaf| unsafe { __cpuid(leaf) };
        let usable = cpuid(0x8000_0000).eax >= 0x8000_0007
            && cpuid(0x8000_0001).edx & RDTSCP != 0
            && cpuid(0x8000_0007).edx & INVARIANT_TSC != 0
            && !kernel_distrusts_tsc();
        usable.then_some(ClockSource::Tsc)
    }

    /// Linux withdraws the TSC from this list when it finds the CPUs' counters out of step.
    fn kernel_distrusts_tsc() -> bool {
        const SOURCES: &str = "/sys/devices/system/clocksource/clocksource0/available_clocksource";
        std::fs::read_to_string(SOURCES)
            .is_ok_and(|names| !names.split_whitespace().any(|name| name.starts_with("tsc")))
    }

    /// The fence waits for earlier instructions, so their time is not booked to the next interval.
    /// On one AMD EPYC this takes 18 ns, RDTSCP 22 ns, and an unordered RDTSC 11 ns.
    #[inline]
    pub fn read() -> u64 {
        let (low, high): (u64, u64);
        // SAFETY: every x86-64 CPU has both instructions. They write only the named registers.
        // Without `nomem`, the compiler also keeps memory accesses on their side of the read.
        unsafe {
            asm!("lfence", "rdtsc", out("rax") low, out("rdx") high, options(nostack, preserves_flags));
        }
        high << 32 | low
    }

    /// RDTSCP waits like the fence. The OS keeps the CPU's number in its auxiliary value.
    #[inline]
    pub fn read_with_cpu() -> (u64, u32) {
        let (low, high, cpu): (u64, u64, u32);
        // SAFETY: `detect` found the instruction. It writes only the three named registers.
        unsafe {
            asm!("rdtscp", out("rax") low, out("rdx") high, out("ecx") cpu,
                 options(nostack, preserves_flags));
        }
        (high << 32 | low, cpu)
    }
}

#[cfg(all(
    target_arch = "aarch64",
    any(target_os = "linux", target_os = "macos"),
    not(miri)
))]
mod arch {
    use crate::ClockSource;
    use std::arch::asm;

    pub fn detect() -> Option<ClockSource> {
        Some(ClockSource::VirtualCounter)
    }

    /// The barrier keeps the read from being speculated ahead of earlier instructions.
    #[inline]
    pub fn read() -> u64 {
        let count: u64;
        // SAFETY: these systems let user space read the virtual counter, and only the output
        // register is written.
        unsafe {
            asm!("isb", "mrs {}, cntvct_el0", out(reg) count, options(nostack, preserves_flags));
        }
        count
    }

    #[inline]
    pub fn read_with_cpu() -> (u64, u32) {
        (read(), 0)
    }
}

#[cfg(any(
    miri,
    not(any(
        target_arch = "x86_64",
        all(target_arch = "aarch64", any(target_os = "linux", target_os = "macos"))
    ))
))]
mod arch {
    pub fn detect() -> Option<crate::ClockSource> {
        None
    }

    pub fn read() -> u64 {
        crate::clock::os::raw_nanos()
    }

    pub fn read_with_cpu() -> (u64, u32) {
        (read(), 0)
    }
}
