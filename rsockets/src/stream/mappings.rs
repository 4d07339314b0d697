//! `riomap`: the application's own buffers, which the peer writes into directly.

use ibvrs_abi::verbs::*;
use ibvrs_core::{Errno, Error, Result};

use super::wire::{Mapping, Target};
use crate::verbs::{DataPath, Region};

pub struct Mappings<D: DataPath> {
    own: Vec<Own<D>>,
    /// The peer's, each after its index in the table, the newest last. The peer does not say when
    /// it unmaps one, so of two that overlap the newer counts.
    peers: Vec<(u32, Mapping)>,
}

struct Own<D: DataPath> {
    mapping: Mapping,
    /// Its entry in the peer's table, if the peer may write to it.
    index: Option<u32>,
    announced: bool,
    _region: D::Region,
}

impl<D: DataPath> Mappings<D> {
    pub fn new() -> Self {
        Self { own: Vec::new(), peers: Vec::new() }
    }

    /// Registers a buffer. With the size of the peer's `table`, it is for the peer to write to.
    ///
    /// # Safety
    ///
    /// The buffer stays mapped, and may be written at any time, until it is removed or `self` dropped.
    #[allow(unsafe_code)]
    pub unsafe fn add(
        &mut self,
        device: &D,
        start: *mut u8,
        length: usize,
        offset: u64,
        table: Option<u32>,
    ) -> Result<()> {
        let free = |entries| {
            let index =
                (0..entries).find(|&index| self.own.iter().all(|own| own.index != Some(index)));
            index.ok_or_else(|| {
                Error::new(
                    Errno::ENOMEM,
                    format!("the peer's RDMA_IOMAPSIZE of {entries} is used up"),
                )
            })
        };
        let index = table.map(free).transpose()?;
        let short = length.try_into().map_err(|_| Error::invalid("a mapping has under 4 GiB"))?;
        let access =
            IBV_ACCESS_LOCAL_WRITE | index.map(|_| IBV_ACCESS_REMOTE_WRITE).unwrap_or_default();
        // SAFETY: the region lives in `self.own`, and this function's contract keeps the buffer
        // mapped until it leaves.
        let region = unsafe { device.register(start, length, access) }?;
        let target = Target { address: start.addr() as u64, key: region.rkey(), length: short };
        self.own.push(Own {
            mapping: Mapping { offset, target },
            index,
            announced: false,
            _region: region,
        });
        Ok(())
    }

    pub fn remove(&mut self, start: usize, length: usize) -> Result<()> {
        let is_it = |Own { mapping: Mapping { target, .. }, .. }: &Own<D>| {
            (target.address, target.length as usize) == (start as u64, length)
        };
        let at = self
            .own
            .iter()
            .position(is_it)
            .ok_or(Error::invalid("no mapping has that start and length"))?;
        self.own.remove(at);
        Ok(())
    }

    /// One that the peer has not been told of, with its index and the flag to set when it has.
    pub fn unannounced(&mut self) -> Option<(u32, Mapping, &mut bool)> {
        self.own
            .iter_mut()
            .filter(|own| !own.announced)
            .find_map(|own| Some((own.index?, own.mapping, &mut own.announced)))
    }

    pub fn learn(&mut self, index: u32, mapping: Mapping) {
        self.peers.retain(|(known, _)| *known != index);
        self.peers.push((index, mapping));
    }

    /// The peer's memory from `offset` to the end of its mapping.
    pub fn find(&self, offset: u64) -> Option<Target> {
        self.peers.iter().rev().find_map(|(_, Mapping { offset: start, target })| {
            let inside = offset.checked_sub(*start)?.try_into().ok()?;
            Some(target.after(inside)).filter(|rest| rest.length > 0)
        })
    }
}
