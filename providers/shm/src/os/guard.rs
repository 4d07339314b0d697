//! Stores that do not happen once their thread has lost the right to them, however long it was
//! stopped between the check and the store.
//!
//! Each operation is a restartable sequence (`rseq(2)`): a test of a word, and then the stores. The
//! kernel sends a thread that lost its processor in between back to before the test. So whoever sets
//! [`EVICTED`] in the word, and then finds the thread stopped or asleep, knows that it stores no more.
//!
//! That takes x86-64 and glibc 2.35. Otherwise the operations are the same but can be split, and the
//! word says [`UNGUARDED`], so that nobody evicts its holder.

use std::sync::atomic::{AtomicU64, Ordering::*};

use ibvrs_core::Errno;

use super::{Direction, Liveness, Poster, Span};

/// The flag of a guard's word that ends its stores.
pub const EVICTED: u64 = 1;
/// The flag that says that [`EVICTED`] may come too late.
pub const UNGUARDED: u64 = 2;

/// A sequence that is restarted so often is being single-stepped, and would never end. It then fails as
/// if it were evicted, and the request is left to the progress thread.
const RESTARTS: u32 = 4;

/// The operation was not carried out or, if it is a copy, not to its end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Evicted;

pub struct Guard<'a> {
    word: &'a AtomicU64,
    /// Where the kernel looks for this thread's sequence, or a word that it ignores.
    sequence: *mut u64,
}

impl<'a> Guard<'a> {
    /// For the calling thread, which `poster` stands for.
    #[inline(always)]
    pub fn new(word: &'a AtomicU64, poster: &Poster) -> Self {
        Self { word, sequence: poster.sequence() }
    }

    #[inline(always)]
    fn run<T>(&self, mut attempt: impl FnMut(*mut u64) -> Option<T>) -> Result<T, Evicted> {
        let mut restarts = 0;
        loop {
            if let Some(done) = attempt(self.sequence) {
                return Ok(done);
            }
            std::hint::cold_path();
            restarts += 1;
            if restarts == RESTARTS {
                return Err(Evicted);
            }
            self.check()?;
        }
    }

    #[inline(always)]
    pub fn check(&self) -> Result<(), Evicted> {
        if self.word.load(SeqCst) & EVICTED == 0 { Ok(()) } else { Err(Evicted) }
    }

    /// Gives up being evictable, for work that no sequence can hold. Others then wait for it.
    pub fn forgo(&self) -> Result<(), Evicted> {
        self.word.fetch_or(UNGUARDED, SeqCst);
        self.check()
    }

    /// A store with release ordering.
    #[inline(always)]
    pub fn store(&self, to: &AtomicU64, value: u64) -> Result<(), Evicted> {
        // SAFETY: an atomic may be stored to.
        self.run(|sequence| unsafe { sequences::store(sequence, self.word, to.as_ptr(), value) })
    }

    /// A sequentially consistent compare-and-swap. Returns the value that it found.
    #[inline(always)]
    pub fn compare_and_swap(&self, at: &AtomicU64, old: u64, new: u64) -> Result<u64, Evicted> {
        // SAFETY: the sequence word is this thread's.
        self.run(|sequence| unsafe { sequences::exchange(sequence, self.word, at, old, new) })
    }

    /// Copies bytes. The last eight land last, at once, and only if this succeeds, since programs
    /// poll them to see that a write has come.
    ///
    /// # Safety
    ///
    /// Until this thread is evicted, `from` is readable and `to` writable for `length` bytes.
    #[inline(always)]
    pub unsafe fn copy(&self, from: *const u8, to: *mut u8, length: usize) -> Result<(), Evicted> {
        let Some(body) = length.checked_sub(if length < 8 { 1 } else { 8 }) else { return Ok(()) };
        // SAFETY: the body and the end are the two parts of the caller's ranges.
        unsafe {
            if body != 0 {
                self.copy_body(from, to, body)?;
            }
            let (word, from, to) = (self.word, from.add(body), to.add(body));
            match length < 8 {
                true => self.run(|sequence| sequences::copy_byte(sequence, word, from, to)),
                false => self.run(|sequence| sequences::copy_word(sequence, word, from, to)),
            }
        }
    }

    #[inline(never)]
    unsafe fn copy_body(&self, from: *const u8, to: *mut u8, length: usize) -> Result<(), Evicted> {
        let mut done = 0;
        while done < length {
            done = self.run(|sequence| {
                // SAFETY: the ranges are those of `copy`, and `done` is inside them.
                let now = unsafe { sequences::copy(sequence, self.word, from, to, done, length) };
                (now != done).then_some(now)
            })?;
        }
        Ok(())
    }

    /// [`process_vm`](super::process_vm) on the thread that `liveness` names. It is not made once that
    /// has ended, and its id may be another's.
    ///
    /// # Safety
    ///
    /// As for that.
    pub unsafe fn process_vm(
        &self,
        liveness: &Liveness,
        direction: Direction,
        local: *const [Span],
        remote: *const Span,
    ) -> Result<Result<usize, Errno>, Evicted> {
        // SAFETY: the same contract.
        self.run(|sequence| unsafe {
            sequences::process_vm(sequence, self.word, liveness, direction, local, remote)
        })
    }
}

/// One try of each operation. `None` means that it was evicted or restarted before its last store.
#[cfg(target_arch = "x86_64")]
mod sequences {
    use super::*;

    /// Runs the instructions, of which the last commits, and says whether that one was reached.
    macro_rules! sequence {
        ($sequence:expr, $word:expr, [$($line:expr),+ $(,)?], $($operands:tt)*) => {{
            let unfinished: usize;
            std::arch::asm!(
                // A `struct rseq_cs`: the start, the length, and where to go instead of resuming.
                ".pushsection .data.rel.ro.rseq, \"aw\"",
                ".balign 32",
                "3: .quad 0, 4f, 5f - 4f, 6f",
                ".popsection",
                "lea {unfinished}, [rip + 3b]",
                "mov [{sequence}], {unfinished}",
                "4: test byte ptr [{word}], {evicted}",
                "jnz 6f",
                $($line,)+
                "5: xor {unfinished:e}, {unfinished:e}",
                // A `nop` that ends with glibc's signature, which the kernel wants before the label.
                ".byte 0x0f, 0x1f, 0x05, 0x53, 0x30, 0x05, 0x53",
                "6:",
                unfinished = out(reg) unfinished,
                sequence = in(reg) $sequence,
                word = in(reg) $word.as_ptr(),
                evicted = const EVICTED,
                $($operands)*
                options(nostack),
            );
            unfinished == 0
        }};
    }

    #[inline(always)]
    pub unsafe fn store(at: *mut u64, word: &AtomicU64, to: *mut u64, value: u64) -> Option<()> {
        // SAFETY: the caller may store there.
        unsafe {
            sequence!(at, word, ["mov [{to}], {value}"], to = in(reg) to, value = in(reg) value,)
        }
        .then_some(())
    }

    #[inline(always)]
    pub unsafe fn exchange(
        at: *mut u64,
        word: &AtomicU64,
        to: &AtomicU64,
        mut old: u64,
        new: u64,
    ) -> Option<u64> {
        // SAFETY: it is an atomic operation on an atomic.
        unsafe {
            sequence!(at, word, ["lock cmpxchg [{to}], {new}"],
                to = in(reg) to.as_ptr(), new = in(reg) new, inout("rax") old,)
        }
        .then_some(old)
    }

    #[inline(always)]
    pub unsafe fn copy_word(
        at: *mut u64,
        word: &AtomicU64,
        from: *const u8,
        to: *mut u8,
    ) -> Option<()> {
        // SAFETY: the caller may copy these eight bytes.
        unsafe {
            sequence!(at, word, ["mov {data}, [{from}]", "mov [{to}], {data}"],
                from = in(reg) from, to = in(reg) to, data = out(reg) _,)
        }
        .then_some(())
    }

    #[inline(always)]
    pub unsafe fn copy_byte(
        at: *mut u64,
        word: &AtomicU64,
        from: *const u8,
        to: *mut u8,
    ) -> Option<()> {
        // SAFETY: the caller may copy this byte.
        unsafe {
            sequence!(at, word, ["mov {data:l}, [{from}]", "mov [{to}], {data:l}"],
                from = in(reg) from, to = in(reg) to, data = out(reg) _,)
        }
        .then_some(())
    }

    /// Copies on from the offset `done`, and returns how far it got. A sequence cannot call `memcpy`,
    /// and `rep movsb` is twenty times slower on some processors if its ranges are not aligned alike.
    #[inline(always)]
    pub unsafe fn copy(
        at: *mut u64,
        word: &AtomicU64,
        from: *const u8,
        to: *mut u8,
        mut done: usize,
        length: usize,
    ) -> usize {
        /// Steps of `$step` bytes. The last one may overlap the one before it, and so may the second,
        /// from which on they are aligned.
        macro_rules! steps {
            ($step:literal, $align:literal, [$($line:literal),+], $($operands:tt)*) => {{
                done = done.min(length - $step);
                let finished = sequence!(at, word, [
                    "7: cmp {done}, {last}",
                    "cmova {done}, {last}",
                    $($line,)+
                    "cmp {done}, {last}",
                    "je 5f",
                    "lea {scratch}, [{to} + {done} + {step}]",
                    "and {scratch}, -{align}",
                    "sub {scratch}, {to}",
                    "mov {done}, {scratch}",
                    "jmp 7b"],
                    from = in(reg) from, to = in(reg) to, last = in(reg) length - $step,
                    done = inout(reg) done, scratch = out(reg) _,
                    step = const $step, align = const $align, $($operands)*);
                if finished { length } else { done.min(length - $step) }
            }};
        }

        // SAFETY: no step starts after `length` less its own size, and the caller may copy that much.
        unsafe {
            match length {
                // Past the first level of the cache, this need not read the lines that it fills.
                16384..
                    if from.addr() % 64 == to.addr() % 64 && is_x86_feature_detected!("ermsb") =>
                {
                    let mut left = length - done;
                    let _ = sequence!(at, word, ["rep movsb"], inout("rcx") left,
                        inout("rsi") from.add(done) => _, inout("rdi") to.add(done) => _,);
                    length - left
                }
                256.. if is_x86_feature_detected!("avx") => {
                    let done = steps!(256, 64, [
                        "vmovdqu ymm0, [{from} + {done}]",
                        "vmovdqu ymm1, [{from} + {done} + 32]",
                        "vmovdqu ymm2, [{from} + {done} + 64]",
                        "vmovdqu ymm3, [{from} + {done} + 96]",
                        "vmovdqu [{to} + {done}], ymm0",
                        "vmovdqu [{to} + {done} + 32], ymm1",
                        "vmovdqu [{to} + {done} + 64], ymm2",
                        "vmovdqu [{to} + {done} + 96], ymm3",
                        "vmovdqu ymm0, [{from} + {done} + 128]",
                        "vmovdqu ymm1, [{from} + {done} + 160]",
                        "vmovdqu ymm2, [{from} + {done} + 192]",
                        "vmovdqu ymm3, [{from} + {done} + 224]",
                        "vmovdqu [{to} + {done} + 128], ymm0",
                        "vmovdqu [{to} + {done} + 160], ymm1",
                        "vmovdqu [{to} + {done} + 192], ymm2",
                        "vmovdqu [{to} + {done} + 224], ymm3"],
                        out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _,);
                    std::arch::asm!("vzeroupper", clobber_abi("C"), options(nostack, nomem));
                    done
                }
                16.. => steps!(16, 16, [
                    "movups xmm0, [{from} + {done}]", "movups [{to} + {done}], xmm0"],
                    out("xmm0") _,),
                8.. => steps!(
                    8,
                    1,
                    ["mov {scratch}, [{from} + {done}]", "mov [{to} + {done}], {scratch}"],
                ),
                _ => steps!(
                    1,
                    1,
                    ["mov {scratch:l}, [{from} + {done}]", "mov [{to} + {done}], {scratch:l}"],
                ),
            }
        }
    }

    pub unsafe fn process_vm(
        at: *mut u64,
        word: &AtomicU64,
        liveness: &Liveness,
        direction: Direction,
        local: *const [Span],
        remote: *const Span,
    ) -> Option<Result<usize, Errno>> {
        let mut result = match direction {
            Direction::ToPeer => libc::SYS_process_vm_writev,
            Direction::FromPeer => libc::SYS_process_vm_readv,
        };
        // SAFETY: this function's contract lets the call write what its arguments name. No process has the id 0.
        unsafe {
            sequence!(at, word, ["mov edi, [rdi]", "and edi, {id}", ibvrs_shareable::own_system_call!()],
                id = const libc::FUTEX_TID_MASK, inout("rax") result,
                inout("rdi") liveness.as_ptr() => _, in("rsi") local.cast::<Span>(),
                in("rdx") local.len(), in("r10") remote, in("r8") 1usize, in("r9") 0usize,
                out("rcx") _, out("r11") _,)
        }
        .then(|| usize::try_from(result).map_err(|_| Errno::from_raw(-result as i32)))
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod sequences {
    use std::sync::atomic::fence;

    use super::*;

    fn unless_evicted<T>(word: &AtomicU64, body: impl FnOnce() -> T) -> Option<T> {
        (word.load(Relaxed) & EVICTED == 0).then(body)
    }

    unsafe fn copy_last<T>(word: &AtomicU64, from: *const u8, to: *mut u8) -> Option<()> {
        fence(Release);
        // SAFETY: the caller may copy a `T`.
        unless_evicted(word, || unsafe {
            to.cast::<T>().write_unaligned(from.cast::<T>().read_unaligned());
        })
    }

    pub unsafe fn store(_: *mut u64, word: &AtomicU64, to: *mut u64, value: u64) -> Option<()> {
        // SAFETY: it is an atomic's pointer.
        unless_evicted(word, || unsafe { AtomicU64::from_ptr(to) }.store(value, Release))
    }

    pub unsafe fn exchange(
        _: *mut u64,
        word: &AtomicU64,
        to: &AtomicU64,
        old: u64,
        new: u64,
    ) -> Option<u64> {
        unless_evicted(word, || {
            to.compare_exchange(old, new, SeqCst, SeqCst).unwrap_or_else(|found| found)
        })
    }

    pub unsafe fn copy_word(
        _: *mut u64,
        word: &AtomicU64,
        from: *const u8,
        to: *mut u8,
    ) -> Option<()> {
        // SAFETY: the caller may copy these eight bytes.
        unsafe { copy_last::<u64>(word, from, to) }
    }

    pub unsafe fn copy_byte(
        _: *mut u64,
        word: &AtomicU64,
        from: *const u8,
        to: *mut u8,
    ) -> Option<()> {
        // SAFETY: the caller may copy this byte.
        unsafe { copy_last::<u8>(word, from, to) }
    }

    pub unsafe fn copy(
        _: *mut u64,
        word: &AtomicU64,
        from: *const u8,
        to: *mut u8,
        done: usize,
        length: usize,
    ) -> usize {
        // SAFETY: the caller may copy `length` bytes.
        unless_evicted(word, || unsafe { from.copy_to(to, length) }).map_or(done, |()| length)
    }

    pub unsafe fn process_vm(
        _: *mut u64,
        word: &AtomicU64,
        liveness: &Liveness,
        direction: Direction,
        local: *const [Span],
        remote: *const Span,
    ) -> Option<Result<usize, Errno>> {
        // SAFETY: this function's contract lets the call write what its arguments name.
        unless_evicted(word, || unsafe {
            crate::os::process_vm(liveness.thread(), direction, local, remote)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::Posters;

    #[test]
    fn a_copy_of_any_length_and_alignment_changes_just_its_bytes() {
        let (word, mut random) = (AtomicU64::new(0), fastrand::Rng::with_seed(9));
        let guard = Guard::new(&word, Posters::get().current());
        let from: Vec<u8> = (0..21_000).map(|_| random.u8(1..)).collect();
        for length in (0..700).chain([4096, 4799, 20_000, 20_001]) {
            let (source, target, mut to) = (random.usize(..100), random.usize(..100), [0; 21_000]);
            let alike = (from[source..].as_ptr().addr().wrapping_sub(to.as_ptr().addr())) % 64;
            let target = if length == 20_000 { alike } else { target };
            // SAFETY: both ranges end before 21,000.
            unsafe { guard.copy(&from[source], to.as_mut_ptr().add(target), length) }.unwrap();
            assert_eq!(to[target..][..length], from[source..][..length]);
            assert_eq!(to.iter().filter(|&&byte| byte != 0).count(), length);
        }
    }

    #[test]
    fn nothing_is_stored_after_an_eviction() {
        let (word, target, mut bytes) = (AtomicU64::new(EVICTED), AtomicU64::new(0), [0u8; 600]);
        let guard = Guard::new(&word, Posters::get().current());
        assert_eq!(guard.store(&target, 1), Err(Evicted));
        assert_eq!(guard.compare_and_swap(&target, 0, 1), Err(Evicted));
        for length in [1, 5, 8, 20, 100, 600] {
            // SAFETY: both arrays have 600 bytes.
            let copied = unsafe { guard.copy([1; 600].as_ptr(), bytes.as_mut_ptr(), length) };
            assert_eq!(copied, Err(Evicted));
        }
        assert!(target.into_inner() == 0 && bytes == [0; 600]);
    }
}
