//! The sender's address and the control messages of a receive from the twin.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((name, control)) = input.split_at_checked(size_of::<[u32; 7]>()) else {
        return;
    };
    let meta = xudp::fuzzing::control_messages(name, control);
    let bare = xudp::fuzzing::control_messages(name, &[]);
    assert_eq!(
        meta.peer(),
        bare.peer(),
        "a control message changed the sender"
    );
    std::hint::black_box(format!("{meta:?}"));
});
