//! Memory that is in the file from birth.

use ibvrs_core::Errno;
use ibvrs_shareable::Buffer;

use crate::{device::*, hosts::*, memory::*};

pub fn buffer(count: usize) -> (Buffer, Memory) {
    let buffer = Buffer::new(pages(count) - 1).unwrap();
    let start = buffer.as_ptr() as usize;
    (buffer, Memory { start, length: pages(count) })
}

#[test]
fn a_buffer_is_in_the_file_until_it_is_dropped() {
    isolated(Host::OrdinaryUser, Some(c"0"), || {
        let (buffer, memory) = buffer(3);
        let device = Device::open();
        assert!(memory.start.is_multiple_of(pages(1)) && memory.holds(0));
        let region = memory.bytes(5..9).register();
        assert_eq!(region.extent().shared, memory.page(0).range());
        assert!(region.pin.is_private() && device.peer().fills(region.key, memory.page(0), 7));
        drop(region);
        assert!(memory.is_shared() && memory.page(0).holds(7));
        drop(buffer);
        assert!(!memory.is_mapped() && device.pages_in_file() == 0);
    });
}

#[test]
fn an_impossible_size_is_an_error() {
    on(&[Host::AsStarted], || {
        for size in [usize::MAX, 1 << 60] {
            assert_eq!(Buffer::new(size).err().unwrap().errno(), Errno::ENOMEM);
        }
    });
}

#[test]
fn stores_to_a_dropped_buffer_reach_no_later_one() {
    on(EVERY_HOST, || {
        let (device, (first, old)) = (Device::open(), buffer(4));
        let region = old.share();
        drop(first);
        let (_second, new) = buffer(4);
        assert!(device.peer().fills(region.key, old, 9) && old.holds(9) && new.holds(0));
        drop(region);
        assert!(!old.is_mapped() && device.pages_in_file() == 4);
    });
}

#[test]
fn stores_to_unmapped_pages_reach_no_later_buffer() {
    on(SHARING, || {
        let (device, old) = (Device::open(), Memory::new(300, 1));
        let region = old.share();
        old.unmap();
        let (_buffer, new) = buffer(300);
        assert!(device.peer().fills(region.key, old, 9) && new.holds(0));
    });
}
