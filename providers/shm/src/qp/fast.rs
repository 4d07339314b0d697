//! A connection's [`FastPath`], with the mappings that it points into.

#![allow(unsafe_code)]

use std::{ops::Range, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_shareable::View;
use self_cell::self_cell;

use super::{pending::Request, requester::Requester, transfer::Transfer};
use crate::{
    context::Context,
    fabric::{Heap, Peer},
    shared::{FastPath, Packet, Pages, Side},
};

struct Mappings {
    ours: (Arc<Heap>, Arc<View>),
    theirs: (Arc<Peer>, Arc<View>),
}

type ViewedPath<'a> = Option<FastPath<'a, View>>;

self_cell!(
    pub(super) struct MappedPath {
        owner: Mappings,
        #[covariant]
        dependent: ViewedPath,
    }
);

impl Pages for View {
    fn window(&self, address: usize) -> Option<(Range<usize>, *mut u8)> {
        self.window(address)
    }
}

impl MappedPath {
    /// Room for a path to a peer whose pages can be mapped. It is made beforehand, since that allocates.
    pub fn towards(context: &Context, peer: &Arc<Peer>) -> Option<Self> {
        let ours = (context.heap.clone(), context.view.clone());
        Some(Self::new(Mappings { ours, theirs: (peer.clone(), peer.view.clone()?) }, |_| None))
    }

    pub fn forget(&mut self) {
        self.with_dependent_mut(|_, path| *path = None);
    }
}

impl Requester {
    /// Makes the fast path anew if need be, after `packet` has succeeded the long way.
    pub(super) fn learn(&mut self, pd: u32, packet: &Packet) {
        let Some(mapped) = self.fast_path.as_mut().filter(|_| self.route.pkey_index == 0) else {
            return;
        };
        mapped.with_dependent_mut(|Mappings { ours, theirs }, path| {
            if !path.as_ref().is_some_and(FastPath::is_current) {
                let ours = Side { segment: ours.0.segment(), pages: &*ours.1 };
                let theirs = Side { segment: &theirs.0.segment, pages: &*theirs.1 };
                *path = FastPath::new(&ours, pd, self.route.max_rd_atomic != 0, &theirs, packet);
            }
        });
    }

    /// Tries the fast path for a request that has not begun, and whose only buffer is `sge`.
    ///
    /// # Safety
    ///
    /// Inline data is readable.
    #[inline(always)]
    pub unsafe fn try_fast(
        &mut self,
        context: &Context,
        request: &Request,
        sge: &ibv_sge,
    ) -> Option<()> {
        const SEND: u32 = IBV_WR_SEND.0;
        const WRITE: u32 = IBV_WR_RDMA_WRITE.0;

        let Packet { opcode, flags, address, rkey, .. } = request.packet();
        // SAFETY: this function's contract has inline data readable.
        unsafe {
            match opcode.0 {
                SEND => self.run_opcode::<SEND>(context, sge, flags, 0, 0),
                WRITE => self.run_opcode::<WRITE>(context, sge, flags, address, rkey),
                _ if request.is_local() => None,
                _ => self.run_any(context, sge, request.packet()),
            }
        }
    }

    /// The commonest opcodes each have their own copy of the code, with their arguments in registers.
    #[inline(never)]
    unsafe fn run_opcode<const OPCODE: u32>(
        &mut self,
        context: &Context,
        sge: &ibv_sge,
        flags: ibv_send_flags,
        address: u64,
        rkey: u32,
    ) -> Option<()> {
        let (opcode, length) = (ibv_wr_opcode(OPCODE), sge.length);
        let packet = Packet { opcode, flags, length, address, rkey, ..Packet::default() };
        // SAFETY: the contract is that of `try_fast`, the only caller.
        unsafe { self.run(context, sge, packet) }
    }

    #[inline(never)]
    unsafe fn run_any(&mut self, context: &Context, sge: &ibv_sge, packet: Packet) -> Option<()> {
        // SAFETY: the contract is that of `try_fast`, the only caller.
        unsafe { self.run(context, sge, packet) }
    }

    #[inline(always)]
    unsafe fn run(&mut self, context: &Context, sge: &ibv_sge, packet: Packet) -> Option<()> {
        let path = self
            .fast_path
            .as_mut()
            .filter(|_| context.endpoint.subnet().epoch() == self.clear_at)?;
        let (poster, Transfer { lane, progress, .. }) =
            (context.posters.current(), &mut self.transfer);
        let packet = self.route.address(packet, self.psn);
        path.with_dependent_mut(
            #[inline(always)]
            // SAFETY: inline data is readable, as `try_fast` requires, and a view's windows are true.
            |_, path| unsafe { path.as_mut()?.run((poster, lane), &packet, sge, progress) },
        )?;
        self.psn = packet.next_psn;
        Some(())
    }
}
