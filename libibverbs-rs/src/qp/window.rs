//! Memory windows.

use std::{fmt, ops::RangeBounds, sync::Arc};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Keys, Target};

use super::{QueuePair, core::Core};
use crate::{
    Access, Error, ExposedRegion, Rc, Remote, Request, Result, error::note, ledger::Keep,
    memory::within, raw::Sge,
};

/// A key that lets one QP's peer reach a part of an [`ExposedRegion`] for a while. Binding and
/// unbinding it are requests, and cost far less than registering. It is a window of type 2.
///
/// It keeps its QP alive, and the region that it was last bound to. Dropping it shuts the peer out.
///
/// ```
/// use libibverbs_rs::{Access, Rc, Request};
/// # let context = libibverbs_rs::shm::Fabric::private()?.open()?;
/// # let (pd, mut cq) = (context.create_pd()?, context.create_cq(64)?);
/// # let mut qp = pd.create_qp::<Rc>(&cq)?;
/// # qp.connect(&qp.endpoint())?;
///
/// let inbox = pd.allocate(4096)?.expose(Access::NONE)?;
/// let mut window = qp.create_window()?;
/// let remote = qp.bind(1, &mut window, &inbox, 64..128, Access::WRITE)?;
/// // The peer, which here is the QP itself, is told `remote`.
/// qp.post(Request::write(b"hello", remote).id(2))?;
/// qp.unbind(3, &mut window)?;
/// for _ in 1..=3 {
///     cq.wait()?.check()?;
/// }
/// assert_eq!(&inbox.revoke()?[64..69], b"hello");
/// # Ok::<(), libibverbs_rs::Error>(())
/// ```
pub struct Window {
    /// With the key that it was last bound under.
    keys: Keys,
    region: Option<Keep>,
    qp: Arc<Core>,
}

impl QueuePair<Rc> {
    /// Makes a window for this QP's peer, bound to nothing.
    pub fn create_window(&self) -> Result<Window> {
        let made = self.pd.context().provider().alloc_mw(self.pd.handle(), IBV_MW_TYPE_2);
        Ok(Window {
            keys: made.map_err(Error::of("create window"))?,
            region: None,
            qp: self.core.clone(),
        })
    }

    /// Posts a request that binds a window to a range of `region`, under a new key. A later send on
    /// this QP can carry the result to the peer at once.
    ///
    /// The window must not be bound: [`unbind`](Self::unbind) it, or have the peer
    /// [do so](Request::unbinding). Its keys repeat after 256 bindings.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[track_caller]
    pub fn bind(
        &mut self,
        id: u64,
        window: &mut Window,
        region: &ExposedRegion,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<Remote> {
        const CALL: &str = "bind window";
        self.check_own(CALL, window)?;
        let span = region.span().part(within(range, region.len()));
        if span.domain != self.pd.id() {
            return Err(Error::invalid(CALL, "the region belongs to another protection domain"));
        } else if span.length == 0 {
            return Err(Error::invalid(CALL, "the range is empty"));
        }
        let (rkey, address, length) = (window.keys.rkey, span.address, span.length as u64);
        let new_rkey = rkey & !0xff | rkey.wrapping_add(1) & 0xff;
        let target =
            Target::Window { rkey, new_rkey, lkey: span.key, address, length, access: access.0.0 };
        let request = Request::<Rc, &[Sge]>::new(IBV_WR_BIND_MW, &[], target, 0).id(id);
        self.sends.command(&request, region.registration.clone()).map_err(Error::of(CALL))?;
        window.keys.rkey = new_rkey;
        window.region = Some(region.registration.clone());
        Ok(Remote::new(address, length, new_rkey))
    }

    /// Posts a request that unbinds a window. Once that completes, the peer is shut out.
    pub fn unbind(&mut self, id: u64, window: &mut Window) -> Result<()> {
        const CALL: &str = "unbind window";
        self.check_own(CALL, window)?;
        let region =
            window.region.clone().ok_or_else(|| Error::invalid(CALL, "it is not bound"))?;
        let mut request = Request::<Rc, &[Sge]>::new(IBV_WR_LOCAL_INV, &[], Target::None, 0).id(id);
        request.work.immediate = window.keys.rkey;
        self.sends.command(&request, region).map_err(Error::of(CALL))?;
        window.region = None;
        Ok(())
    }

    fn check_own(&self, call: &'static str, window: &Window) -> Result<()> {
        let foreign = || Error::invalid(call, "the window belongs to another QP");
        Arc::ptr_eq(&window.qp, &self.core).then_some(()).ok_or_else(foreign)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let _ = note("destroy window", self.qp.context.provider().dealloc_mw(self.keys.handle));
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("key", &self.keys.rkey).finish_non_exhaustive()
    }
}
