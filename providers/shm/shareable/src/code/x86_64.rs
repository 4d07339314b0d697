//! Finding `syscall` instructions. Their two bytes are also common inside other instructions.

use std::ffi::c_long;

use iced_x86::{Code, Decoder, DecoderOptions, Mnemonic, OpKind, Register};

use super::CONTEXT;

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const OWN: [u8; 7] = [0x0f, 0x1f, 0x80, 0x72, 0x76, 0x62, 0x69];
const LONGEST_INSTRUCTION: usize = 15;

pub fn prepare() {
    let _ = Decoder::new(64, &[], DecoderOptions::NONE);
}

/// The system calls from `start` on that are not the library's own, each with its number if that is plain.
pub fn system_calls(code: &[u8], start: usize) -> impl Iterator<Item = Option<c_long>> {
    let found = memchr::memmem::find_iter(code, &SYSCALL);
    found.filter(move |&at| at >= start && !code[..at].ends_with(&OWN)).flat_map(move |at| {
        // One of any 15 bytes in a row begins an instruction. Wrong guesses soon fall into step with it.
        let guesses = at.checked_sub(CONTEXT).map_or(0..1, |it| it..it + LONGEST_INSTRUCTION);
        guesses.filter_map(move |first| number_after(&code[first..at + 2], at - first))
    })
}

/// If decoding from the start reaches an instruction at `end`: what is in rax there, if that is plain.
fn number_after(code: &[u8], end: usize) -> Option<Option<c_long>> {
    let (mut decoder, mut number) = (Decoder::new(64, code, DecoderOptions::NONE), None);
    while decoder.position() < end {
        let instruction = decoder.decode();
        let target =
            (instruction.op0_kind() == OpKind::Register).then(|| instruction.op0_register());
        let is_to_rax = matches!(
            target,
            Some(Register::RAX | Register::EAX | Register::AX | Register::AL | Register::AH)
        );
        number = match (instruction.code(), instruction.mnemonic()) {
            (Code::Mov_r32_imm32 | Code::Mov_rm64_imm32 | Code::Mov_r64_imm64, _) if is_to_rax => {
                Some(instruction.immediate(1) as c_long)
            }
            // These load the other arguments, and change only their first operand.
            (
                _,
                Mnemonic::Mov | Mnemonic::Movsxd | Mnemonic::Movzx | Mnemonic::Lea | Mnemonic::Xor,
            ) if !is_to_rax => number,
            _ => None,
        };
    }
    (decoder.position() == end).then_some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(code: &[u8]) -> Vec<Option<c_long>> {
        let padded = [&[0x90; CONTEXT][..], code].concat();
        let mut found = Vec::from_iter(system_calls(&padded, CONTEXT));
        found.dedup();
        assert_eq!(found, Vec::from_iter(system_calls(code, 0)));
        found
    }

    #[test]
    fn a_calls_number_is_known_only_if_nothing_can_have_changed_it() {
        // mov eax, 25; xor edi, edi; syscall
        assert_eq!(calls(&[0xb8, 25, 0, 0, 0, 0x31, 0xff, 0x0f, 0x05]), [Some(25)]);
        // mov rax, 202; syscall
        assert_eq!(calls(&[0x48, 0xc7, 0xc0, 202, 0, 0, 0, 0x0f, 0x05]), [Some(202)]);
        // mov eax, 202; mov rax, rdi; syscall
        assert_eq!(calls(&[0xb8, 202, 0, 0, 0, 0x48, 0x89, 0xf8, 0x0f, 0x05]), [None]);
        // mov eax, 202; ret; syscall
        assert_eq!(calls(&[0xb8, 202, 0, 0, 0, 0xc3, 0x0f, 0x05]), [None]);
    }

    #[test]
    fn bytes_inside_an_instruction_and_our_own_calls_are_passed_over() {
        // call 0x50f
        assert_eq!(calls(&[0xe8, 0x0f, 0x05, 0, 0]), []);
        assert_eq!(calls(&[&OWN[..], &SYSCALL].concat()), []);
    }
}
