//! Sending, in every way that the API has.

use std::io;

use anyhow::{Context, Result};
use xudp::{Datagram, Message};

use crate::dice::Dice;
use crate::host::Host;
use crate::station::{LONGEST, Station, payload};

pub struct Traffic {
    pub dice: Dice,
    serial: u64,
    /// Sends that returned `Ok`.
    pub sent: u64,
    /// Sends that the kernel refused while the link was disturbed.
    pub refused: u64,
    pub may_fail: bool,
    /// The longest payload.
    pub longest: usize,
}

impl Traffic {
    pub fn new(seed: u64) -> Self {
        Self {
            dice: Dice::new(seed),
            serial: 0,
            sent: 0,
            refused: 0,
            may_fail: false,
            longest: LONGEST,
        }
    }

    pub fn next_serial(&self) -> u64 {
        self.serial
    }

    /// Sends `count` datagrams to `to`, from any station of its family on `host`.
    pub fn burst(&mut self, host: &Host, to: &Station, count: usize) -> Result<()> {
        let is_kin = |from: &&Station| from.address.is_ipv4() == to.address.is_ipv4();
        let kin: Vec<_> = host.stations.iter().filter(is_kin).collect();
        let from = *self.dice.pick(&kin);
        self.send(host, from, to, count)
    }

    pub fn send(&mut self, host: &Host, from: &Station, to: &Station, count: usize) -> Result<()> {
        let serials = self.serial..self.serial + count as u64;
        self.serial = serials.end;
        let mut length = || match self.dice.below(32) {
            0 => 1400 + self.dice.below(LONGEST - 1400),
            1..8 => 8 + self.dice.below(1400),
            _ => 8 + self.dice.below(100),
        };
        let payloads: Vec<_> = serials
            .clone()
            .map(|serial| payload(serial, length().min(self.longest)))
            .collect();
        let senders = serials.clone().map(|serial| (serial, from.address.port()));
        to.account().on_the_way.extend(senders);
        let failures = match self.dice.below(3) {
            0 => {
                let send = |(at, bytes): (_, &Vec<u8>)| {
                    Some((at, from.socket.send_to(bytes, to.address).err()?))
                };
                payloads.iter().enumerate().filter_map(send).collect()
            }
            1 => {
                let messages: Vec<_> = payloads
                    .iter()
                    .map(|bytes| Message::new(bytes).to(to.address))
                    .collect();
                failures(from.socket.send_batch(&messages))
            }
            _ => {
                let fill = |bytes: &Vec<u8>| {
                    let mut datagram = any_datagram(host, from, to)?;
                    datagram.append(bytes);
                    Some(datagram)
                };
                let mut batch: Vec<_> = payloads.iter().map_while(fill).collect();
                let unmade = serials.start + batch.len() as u64..serials.end;
                unmade.for_each(|serial| _ = to.account().on_the_way.remove(&serial));
                let count = batch.len();
                let failures = failures(from.socket.send_datagrams(&mut batch));
                return self.book(to, serials.start, count, failures);
            }
        };
        self.book(to, serials.start, count, failures)
    }

    fn book(
        &mut self,
        to: &Station,
        first: u64,
        count: usize,
        failures: Vec<(usize, io::Error)>,
    ) -> Result<()> {
        self.sent += (count - failures.len()) as u64;
        self.refused += failures.len() as u64;
        for (at, error) in failures {
            if !self.may_fail {
                return Err(error).with_context(|| format!("sending to {}", to.address));
            }
            to.account().on_the_way.remove(&(first + at as u64));
        }
        Ok(())
    }
}

/// An empty datagram: one that any station of the host has received, or else a new one.
fn any_datagram(host: &Host, from: &Station, to: &Station) -> Option<Datagram> {
    match host
        .stations
        .iter()
        .find_map(|station| station.account().held.pop())
    {
        Some(mut used) => {
            used.truncate(0);
            used.set_peer(to.address);
            Some(used)
        }
        None => from.socket.new_datagram(to.address).ok(),
    }
}

fn failures(outcome: Result<(), xudp::BatchError>) -> Vec<(usize, io::Error)> {
    let copy =
        |(at, error): &(usize, io::Error)| (*at, io::Error::new(error.kind(), error.to_string()));
    outcome.map_or_else(
        |error| error.failures().iter().map(copy).collect(),
        |()| Vec::new(),
    )
}
