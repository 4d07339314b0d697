//! The same random requests under the C provider and under ours. The results must be the same, and so must
//! every command, queue entry and doorbell that the emulator sees, apart from what this file takes out.

use std::{env, fs};

use ibvrs_tests::Driver::{self, C, Native};
use ibvrs_tests::compile_c_with;
use rstest::rstest;

use super::clean;

/// What the program has printed, and the emulator's trace.
fn transcript(driver: Driver, adapter: &str, arguments: &str) -> [Vec<String>; 2] {
    let program = compile_c_with("tests/c_api/emulated/requests.c", &["-libverbs", "-lefa"]);
    let trace = tempfile::NamedTempFile::new().unwrap();
    let run = driver.run(adapter, program).env("IBVRS_EMULATOR_TRACE", trace.path());
    let results = clean(run.options(arguments).start().wait());
    let trace = fs::read_to_string(trace).unwrap();
    // The C providers probe for older kernels and for DEVX when they open a device, and they keep what a
    // query of the port has said.
    let lines = trace.lines().skip_while(|line| !line.contains("ALLOC_PD"));
    // libmlx5 frees its pages of registers, which closing the device does too.
    let lines =
        lines.take_while(|line| !line.contains("UAR_DESTROY") && !line.contains(" closed "));
    let lines = lines.filter(|line| !line.contains("QUERY_PORT"));
    let plain = if adapter.starts_with("efa") { plain_efa } else { plain_mlx5 };
    [results.lines().map(str::to_owned).collect(), lines.map(plain).collect()]
}

/// Changes the bytes that a word of the trace shows.
fn edit(hex: &str, change: impl FnOnce(&mut Vec<u8>)) -> String {
    let digits = hex.replace('.', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    let mut bytes = (0..digits.len()).step_by(2).map(byte).collect();
    change(&mut bytes);
    format!("{bytes:02x?}")
}

fn plain_mlx5(line: &str) -> String {
    let is_send = line.contains(" send ") && !line.contains("fails");
    let word = |(at, word): (usize, &str)| match word.split_once('=') {
        Some((name, bytes)) if name.starts_with("register") => {
            name.to_owned() + &edit(bytes, blank)
        }
        None if is_send && at == 4 => edit(word, blank),
        _ => word.to_owned(),
    };
    Vec::from_iter(line.split(' ').enumerate().map(word)).join(" ")
}

/// libmlx5 leaves the bytes of an earlier WQE in the fields that the adapter does not read.
fn blank(wqe: &mut Vec<u8>) {
    const INLINE: u8 = 0x80;
    let (opcode, size) = (wqe.get(3).copied(), wqe.get(7).map_or(0, |&it| 16 * usize::from(it)));
    let is_whole = wqe.len() > 8;
    // A BlueFlame register gets whole blocks, and the trace leaves out the zeros at their end.
    wqe.resize(if is_whole { size } else { 8 }, 0);
    if !is_whole {
        return;
    }
    let is_datagram = wqe.get(24).is_some_and(|byte| byte & 0x80 != 0)
        && size >= 64
        && wqe[16..20] == [0, 0, 0, 7];
    let data = match opcode {
        _ if is_datagram => 64,
        Some(0x0a | 0x0b) => 16,
        Some(0x11 | 0x12) => 48,
        _ => 32,
    };
    // The immediate data of an opcode without any, what an addition would compare with, and the padding
    // after inline data.
    if !matches!(opcode, Some(0x09 | 0x0b)) {
        wqe[12..16].fill(0);
    }
    if opcode == Some(0x12) {
        wqe[40..48].fill(0);
    }
    if let Some(&[INLINE, 0, high, low]) = wqe.get(data..data + 4) {
        wqe.truncate(data + 4 + usize::from(u16::from_be_bytes([high, low])));
    }
}

/// Our request ids carry a generation, and are used in turn. libefa's are the latest to be freed, or on a
/// new adapter the `wr_id` itself, for which it sets a flag in two commands. It also gives the kernel a
/// pointer to each address handle, which nothing reads.
fn plain_efa(line: &str) -> String {
    let words = Vec::from_iter(line.split(' '));
    match words[..] {
        ["qp", qp, "send", index, entry] => {
            format!("{qp} send {index} {}", edit(entry, |bytes| bytes[..2].fill(0)))
        }
        ["qp", qp, "receive", index, entry] => {
            format!("{qp} receive {index} {}", edit(entry, |bytes| bytes[8..10].fill(0)))
        }
        _ => line
            .replace(".0100040000000000 1=", ".0100000000000000 1=")
            .replace(".0200000000000000 cap=", ".0000000000000000 cap=")
            .replace("CREATE_AH request=pointer", "CREATE_AH request=0000000000000000"),
    }
}

#[rstest]
#[case("mlx5", "rc")]
#[case("mlx5", "uc")]
#[case("mlx5", "ud")]
#[case("efa", "srd")]
#[case("efa-old", "ud")]
fn both_providers_do_the_same(#[case] adapter: &str, #[case] transport: &str) {
    let first: u32 =
        env::var("DIFFERENTIAL_SEED").map_or(1, |seed| seed.parse().expect("a number"));
    for seed in first..first + if ibvrs_tests::every_case() { 20 } else { 2 } {
        let [theirs, ours] = [C(65), Native]
            .map(|driver| transcript(driver, adapter, &format!("{transport} {seed}")));
        let refusals =
            ours[0].iter().filter(|line| line.starts_with("receives") && !line.contains(": 0"));
        assert!(refusals.count() > 0, "no queue was ever full");
        for (theirs, ours) in theirs.iter().zip(&ours) {
            for (at, (theirs, ours)) in theirs.iter().zip(ours).enumerate() {
                assert_eq!(theirs, ours, "line {at} with the seed {seed}");
            }
            assert!(theirs.len() == ours.len() && ours.len() > 1000);
        }
    }
}
