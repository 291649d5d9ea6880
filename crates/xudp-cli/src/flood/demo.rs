//! Flood and sink on built-in links.

use std::sync::atomic::AtomicBool;
use std::thread;

use anyhow::{Context, Result};
use xudp::{Builder, Mode};

use super::{Flow, Series, Sink, Step, Sweep};
use crate::link::{Cpus, Link, Side};
use crate::threads::{RaiseOnDrop, join};

/// xudp and the kernel, each flooding a sink of its own kind on a link of its own.
#[derive(Clone, Debug)]
pub struct Demo {
    /// The settings of xudp's sockets.
    pub builder: Builder,
    /// How many flows each sends.
    pub flows: usize,
    /// Where the senders and the sinks run.
    pub cpus: Cpus,
    /// Whether to use IPv6.
    pub ipv6: bool,
}

impl Demo {
    /// Adds both series to `sweep` and runs `steps`. Returns how many datagrams the kernel's UDP
    /// counted on xudp's link, where it can tell.
    pub fn run(&self, sweep: &mut Sweep, steps: &[Step], stop: &AtomicBool) -> Result<Option<u64>> {
        let mut ends = Vec::new();
        let kernel = self.builder.clone().mode(Mode::Kernel);
        for (name, builder) in [("xudp", &self.builder), ("kernel", &kernel)] {
            let link = Link::new()?.ipv6(self.ipv6);
            let sink = Sink::new(link.bind(Side::Server, builder)?)?;
            sweep.series.push(Series::new(name, self.flows, || {
                let sink = sink.socket().local_addr()?;
                Ok(match name {
                    "kernel" => Flow::kernel(link.bind_kernel(Side::Client)?, sink)?,
                    _ => {
                        let socket = link.bind(Side::Client, builder)?;
                        socket.connect(sink)?;
                        Flow::xudp(socket)
                    }
                })
            })?);
            ends.push((sink, link));
        }

        let (done, sink_cpus) = (&AtomicBool::new(false), &[self.cpus.server]);
        thread::scope(|scope| {
            let ends_the_sinks = RaiseOnDrop(done);
            let sinks: Vec<_> = ends
                .iter()
                .map(|(sink, _)| scope.spawn(move || sink.run(sink_cpus, done, drop)))
                .collect();
            let outcome = sweep.run(steps, Some(self.cpus.client), stop);
            drop(ends_the_sinks);
            let sinks = sinks.into_iter().try_for_each(join);
            sinks.context("the sink failed").and(outcome)
        })?;
        Ok(ends[0].1.kernel_datagrams()?)
    }
}
