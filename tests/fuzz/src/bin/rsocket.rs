//! rsockets' connection data, messages and headers.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ibvrs_rsockets::fuzzing::rsocket(bytes);
});
