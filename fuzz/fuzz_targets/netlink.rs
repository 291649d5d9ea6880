//! Whatever netlink answers: links, addresses, routes, rules, neighbours, nftables and IPsec.
#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| drop(xudp_host::fuzzing::netlink(script)));
