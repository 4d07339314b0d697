//! The adapter's clock, and how it relates to the time of day.

use std::sync::atomic::{Ordering::Acquire, fence};

use ibvrs_abi::kernel::mlx5::*;
use ibvrs_uverbs::{Mapping, Uverbs, page_size};

/// A virtual function has neither page.
pub struct Clock {
    /// With the counter's offset in it.
    counter: Option<(Mapping, usize)>,
    info: Option<Mapping>,
}

impl Clock {
    pub fn map(uverbs: &Uverbs, limits: &mlx5_ib_alloc_ucontext_resp) -> Self {
        let size = page_size();
        let page = |kind: u64| uverbs.map_read_only((kind << 8) * size as u64, size).ok();
        let offset = limits.hca_core_clock_offset as usize % size;
        let has_counter = limits.comp_mask & MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET
            != 0
            && offset.is_multiple_of(4)
            && offset + 8 <= size;
        Self {
            counter: has_counter
                .then(|| page(MLX5_IB_MMAP_CORE_CLOCK))
                .flatten()
                .map(|page| (page, offset)),
            info: (limits.clock_info_versions & 1 != 0)
                .then(|| page(MLX5_IB_MMAP_CLOCK_INFO))
                .flatten(),
        }
    }

    /// The counter is two registers, so the upper one is read again in case the lower has wrapped.
    pub fn cycles(&self) -> Option<u64> {
        let (page, offset) = self.counter.as_ref()?;
        let word = |at| {
            // SAFETY: both words are aligned, and within the page.
            u32::from_be(unsafe { page.as_ptr().add(offset + at).cast::<u32>().read_volatile() })
        };
        let readings = std::iter::repeat_with(|| [word(0), word(4), word(0)]);
        readings
            .take(3)
            .find(|it| it[0] == it[2])
            .map(|[high, low, _]| u64::from(high) << 32 | u64::from(low))
    }

    /// The time of day, in nanoseconds, at which the counter showed `cycles`.
    pub fn time_of_day(&self, cycles: u64) -> Option<u64> {
        let page = self.info.as_ref()?.as_ptr().cast::<mlx5_ib_clock_info>();
        // The kernel changes the first word before and after the others.
        loop {
            // SAFETY: the page holds that struct, of which any bytes are a value.
            let (before, info, after) = unsafe {
                let before = (&raw const (*page).sign).read_volatile();
                fence(Acquire);
                let info = page.read_volatile();
                fence(Acquire);
                (before, info, (&raw const (*page).sign).read_volatile())
            };
            if before == after && before & MLX5_IB_CLOCK_INFO_KERNEL_UPDATING == 0 {
                return Some(convert(&info, cycles));
            }
            std::hint::spin_loop();
        }
    }
}

/// The counter wraps, so a reading lies within half a turn of the kernel's last, before it or after.
fn convert(info: &mlx5_ib_clock_info, cycles: u64) -> u64 {
    let ahead = cycles.wrapping_sub(info.cycles) & info.mask;
    let distance =
        i128::from(ahead) - if ahead > info.mask / 2 { i128::from(info.mask) + 1 } else { 0 };
    let scaled = distance * i128::from(info.mult) + i128::from(info.frac);
    info.nsec.wrapping_add((scaled >> (info.shift & 63)) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_may_be_on_either_side_of_the_kernels_and_of_a_wrap() {
        let (nsec, mask) = (1_000_000, (1 << 41) - 1);
        let info = mlx5_ib_clock_info {
            nsec,
            cycles: 10,
            mult: 5 << 20,
            shift: 20,
            mask,
            ..Default::default()
        };
        assert_eq!(
            [30, 4, mask - 9].map(|it| convert(&info, it)),
            [nsec + 100, nsec - 30, nsec - 100]
        );
    }
}
