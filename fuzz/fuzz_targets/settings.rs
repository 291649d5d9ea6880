//! The values of the `XUDP_*` variables: what is accepted prints to text that reads back the same.
#![no_main]

use std::fmt::{Debug, Display};
use std::io;
use std::str::FromStr;

use xudp::{Firewall, Mode, Queues, Wait};

fn read<T: FromStr<Err = io::Error> + Display + Debug + PartialEq>(text: &str) -> Option<T> {
    match text.parse::<T>() {
        Ok(value) => {
            assert_eq!(value.to_string().parse::<T>().unwrap(), value);
            Some(value)
        }
        Err(error) => {
            assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
            assert!(!error.to_string().contains(|c: char| c.is_ascii_control()));
            None
        }
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    read::<Mode>(text);
    read::<Wait>(text);
    read::<Firewall>(text);
    if let Some(queues) = read::<Queues>(text) {
        assert!(queues.as_slice().is_sorted_by(|a, b| a < b));
        assert!(queues.as_slice().last().is_some_and(|&last| last < 1024));
    }
    if let Ok(names) = xudp::fuzzing::interface_names(text) {
        assert_eq!(
            xudp::fuzzing::interface_names(&names.join(",")).unwrap(),
            names
        );
    }
});
