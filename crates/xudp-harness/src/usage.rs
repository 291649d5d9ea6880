//! What a process holds.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fmt, fs, io};

static HEAP: AtomicUsize = AtomicUsize::new(0);

/// The global allocator of a program that wants [`Usage::heap_kib`]. The C library's own figure
/// includes its caches, which grow for minutes.
pub struct CountingAllocator;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: our caller has promised what this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Makes the C library give back its free pages, which would pass for growth in resident memory.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The process's resources at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Open descriptors.
    pub descriptors: usize,
    /// Threads.
    pub threads: usize,
    /// All mappings, the allocator's and cached stacks included.
    pub mappings: usize,
    /// Mappings of rings and BPF maps.
    pub kernel_mappings: usize,
    /// Resident memory.
    pub resident_kib: usize,
    /// Allocated through [`CountingAllocator`] and not freed.
    pub heap_kib: usize,
}

impl Usage {
    /// This process's, from `/proc` and the allocator.
    pub fn now() -> io::Result<Self> {
        let usage = Self::of(std::process::id())?;
        Ok(Self {
            // One was for listing them.
            descriptors: usage.descriptors - 1,
            heap_kib: HEAP.load(Relaxed) >> 10,
            ..usage
        })
    }

    /// Any process's, without its heap.
    pub fn of(process: u32) -> io::Result<Self> {
        let status = fs::read_to_string(format!("/proc/{process}/status"))?;
        let field = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            line.and_then(|line| line.split_whitespace().next()?.parse().ok())
                .ok_or_else(|| io::Error::other(format!("/proc/{process}/status has no {name}")))
        };
        let maps = fs::read_to_string(format!("/proc/{process}/maps"))?;
        let is_kernels = |line: &&str| {
            ["socket:", "bpf-map", "[aio]"]
                .iter()
                .any(|name| line.contains(name))
        };
        Ok(Self {
            descriptors: fs::read_dir(format!("/proc/{process}/fd"))?.count(),
            threads: field("Threads:")?,
            mappings: maps.lines().count(),
            kernel_mappings: maps.lines().filter(is_kernels).count(),
            resident_kib: field("VmRSS:")?,
            heap_kib: 0,
        })
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} KiB resident, ", self.resident_kib)?;
        if self.heap_kib > 0 {
            write!(f, "{} KiB heap, ", self.heap_kib)?;
        }
        write!(
            f,
            "{} descriptors, {} threads, {} mappings",
            self.descriptors, self.threads, self.mappings
        )
    }
}
