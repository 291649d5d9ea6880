//! Chooses the vector code for an x86-64 CPU.

#![allow(unsafe_code)]

#[path = "avx2.rs"]
mod avx2;
#[path = "avx512.rs"]
mod avx512;

use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::{Sum, portable};

/// The vector code adds 32-bit words in 64 bits and drops carries. None arises below 16 GiB.
const MAX_VECTOR_LEN: usize = 1 << 30;

const UNDETECTED: u8 = 0;
const PORTABLE: u8 = 1;
const AVX2: u8 = 2;
const AVX512: u8 = 3;

/// Holds `AVX2` or `AVX512` only if the CPU has it.
static CHOICE: AtomicU8 = AtomicU8::new(UNDETECTED);

#[cfg(any(feature = "std", test))]
macro_rules! cpu_has {
    ($($feature:tt),+) => { $(std::is_x86_feature_detected!($feature))&&+ };
}
#[cfg(not(any(feature = "std", test)))]
macro_rules! cpu_has {
    ($($feature:tt),+) => { cfg!(all($(target_feature = $feature),+)) };
}

fn detect() -> u8 {
    // VBMI2 is not used. It rules out Skylake and Cascade Lake, which slow their clock for
    // 512-bit instructions.
    let avx512 = cpu_has!("avx512f", "avx512bw", "bmi2", "avx512vbmi2");
    let choice = match (avx512, cpu_has!("avx2")) {
        (true, _) => AVX512,
        (false, true) => AVX2,
        (false, false) => PORTABLE,
    };
    CHOICE.store(choice, Relaxed);
    choice
}

pub(super) fn name() -> &'static str {
    match detect() {
        AVX512 => "avx512",
        AVX2 => "avx2",
        _ => portable::name(),
    }
}

#[inline(never)]
pub(super) fn sum(bytes: &[u8]) -> Sum {
    match (CHOICE.load(Relaxed), bytes.len()) {
        // SAFETY: `detect` found the features that this function enables.
        (AVX512, ..=MAX_VECTOR_LEN) => unsafe { avx512::sum(bytes) },
        // SAFETY: `detect` found AVX2.
        (AVX2, ..=MAX_VECTOR_LEN) => unsafe { avx2::sum(bytes) },
        (UNDETECTED, _) => first_sum(bytes),
        _ => portable::sum(bytes),
    }
}

#[inline(never)]
pub(super) fn copy_and_sum(dst: &mut [u8], src: &[u8]) -> Sum {
    match (CHOICE.load(Relaxed), src.len()) {
        // SAFETY: `detect` found the features that this function enables.
        (AVX512, ..=MAX_VECTOR_LEN) => unsafe { avx512::copy_and_sum(dst, src) },
        // SAFETY: `detect` found AVX2.
        (AVX2, ..=MAX_VECTOR_LEN) => unsafe { avx2::copy_and_sum(dst, src) },
        (UNDETECTED, _) => first_copy_and_sum(dst, src),
        _ => portable::copy_and_sum(dst, src),
    }
}

// These two stand apart so that the functions above only jump, and save no registers.

#[cold]
#[inline(never)]
fn first_sum(bytes: &[u8]) -> Sum {
    detect();
    sum(bytes)
}

#[cold]
#[inline(never)]
fn first_copy_and_sum(dst: &mut [u8], src: &[u8]) -> Sum {
    detect();
    copy_and_sum(dst, src)
}

/// Each implementation that this CPU can run, chosen or not.
#[cfg(test)]
pub(super) fn supported() -> impl Iterator<Item = super::tests::Implementation> {
    macro_rules! implementation {
        ($module:ident, $($feature:tt),+) => {
            cpu_has!($($feature),+).then_some(super::tests::Implementation {
                name: stringify!($module),
                // SAFETY: handed out only if the CPU has the features.
                sum: |bytes| unsafe { $module::sum(bytes) },
                // SAFETY: handed out only if the CPU has the features.
                copy_and_sum: |dst, src| unsafe { $module::copy_and_sum(dst, src) },
            })
        };
    }
    [
        implementation!(avx2, "avx2"),
        implementation!(avx512, "avx512f", "avx512bw", "bmi2"),
    ]
    .into_iter()
    .flatten()
}
