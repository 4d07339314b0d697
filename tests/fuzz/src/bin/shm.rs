//! The messages of shm0's connection manager.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ibvrs_cm::fuzzing::shm(bytes);
});
