//! Bad flags are refused by name, before anything is sent.

use crate::support::{complaint, succeed, text, unprivileged, xudp};

#[test]
fn bad_flags_name_themselves_and_what_is_allowed() {
    for (arguments, expected) in [
        ("rr", "<SERVER>"),
        ("serve", "<ADDRESS>"),
        ("flood", "<SINK>"),
        ("sink", "<ADDRESS>"),
        ("rr 127.0.0.1", "HOST:PORT"),
        ("rr 127.0.0.1:0", "port 0"),
        ("rr --demo 127.0.0.1:9", "cannot be used with"),
        ("rr --demo -r 0", "1 to 65507"),
        ("rr --demo -r 1,65508", "1 to 65507"),
        ("rr --demo -r 1,2,3", "1 to 65507"),
        ("rr --demo -l 0", "more than 0"),
        ("rr --demo -l nan", "number of seconds"),
        ("rr --demo -l 1e30", "number of seconds"),
        ("rr --demo --rate 0", "20k"),
        ("rr --demo --rate inf", "20k"),
        ("rr --demo --rate 5 --burst 1", "cannot be used with"),
        ("rr --demo --burst 128", "at least 2 bytes"),
        ("rr --demo -r 8 --burst 18446744073709551615", "32768"),
        ("rr --demo --cpu 99999", "may use the CPUs"),
        ("rr --demo --mode fast", "auto, required, zero-copy, kernel"),
        ("rr --demo --interface lo", "its own interfaces"),
        ("serve 127.0.0.1:0 --response-size 70000", "1 to 65507"),
        ("flood --demo --frame-sizes 63", "at least 64"),
        ("flood --demo -6 --frame-sizes 64", "at least 82"),
        ("flood --demo --flows 257", "1..=256"),
        ("flood --demo --link-speed 0", "Gbit/s"),
        (
            "flood --demo --plot /nonexistent/plot.svg",
            "cannot write /nonexistent/plot.svg",
        ),
    ] {
        let said = complaint(xudp(arguments));
        assert!(said.contains(expected), "xudp {arguments}: {said}");
    }
}

#[test]
fn a_bad_variable_names_itself() {
    let mut command = xudp("serve 127.0.0.1:0 --duration 1");
    command.env("XUDP_WAIT", "busy");
    assert!(complaint(command).contains("XUDP_WAIT"));
}

#[test]
fn a_demo_that_must_be_fast_does_not_fall_back() {
    assert!(complaint(unprivileged("rr --demo --mode required")).contains("sudo"));
}

#[test]
fn every_help_has_examples() {
    for command in ["", "serve", "rr", "flood", "sink"] {
        let help = text(&succeed(xudp(&format!("{command} --help"))).stdout);
        assert!(help.contains(&format!("sudo xudp {command}")), "{help}");
    }
}

#[test]
fn bash_completes_a_subcommands_flags() {
    let script = text(&succeed(xudp("completions bash")).stdout);
    let ask =
        r#"COMP_WORDS=(xudp rr --dem); COMP_CWORD=2; _xudp xudp --dem rr; echo "${COMPREPLY[@]}""#;
    let mut bash = std::process::Command::new("bash");
    bash.args(["-c", &format!("{script}\n{ask}")]);
    assert_eq!(text(&succeed(bash).stdout), "--demo\n");
}
