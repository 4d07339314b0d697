//! Memory windows.

use std::{
    collections::VecDeque,
    fmt,
    ops::RangeBounds,
    sync::{Arc, Mutex},
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Keys, Target, lock};

use super::{QueuePair, shared::SharedQp};
use crate::{
    Access, Error, ExposedRegion, Rc, Remote, Request, Result, backend,
    error::note,
    in_flight::Dependency,
    memory::{registration::Registration, within},
    raw::Sge,
};

/// A key that lets one QP's peer reach a part of an [`ExposedRegion`] for a while. Binding and
/// unbinding it are requests, and cost far less than registering. It is a window of type 2.
///
/// It keeps its QP alive. It keeps a region's memory too, until the completion of a later unbind or bind
/// has been polled and is a success. Dropping it shuts the peer out, and fails any of its requests that
/// the device has yet to carry out.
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
#[doc(alias("ibv_mw", "ibv_dealloc_mw"))]
pub struct Window {
    /// With the key that it was last bound under.
    keys: Keys,
    destroy: backend::Destroy,
    bindings: Arc<Bindings>,
    qp: Arc<SharedQp>,
}

/// A region, or none.
type Binding = Option<Arc<Registration>>;

/// All that a window may be bound to: first what it is known to be, and then what each of its requests
/// would make it. They complete in order, and none succeeds after one that has failed.
struct Bindings(Mutex<VecDeque<Binding>>);

impl Bindings {
    fn new() -> Self {
        // Enough that binding and unbinding in turn allocate nothing.
        let mut all = VecDeque::with_capacity(8);
        all.push_back(None);
        Self(all.into())
    }
}

impl Dependency for Bindings {
    fn succeeded(&self) {
        // Freeing memory runs the program's code, so the lock is released first.
        let replaced = lock(&self.0).pop_front();
        drop(replaced);
    }
}

impl QueuePair<Rc> {
    /// Makes a window for this QP's peer, bound to nothing.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn create_window(&self) -> Result<Window> {
        let made = self.pd.object().alloc_mw(IBV_MW_TYPE_2);
        let (destroy, keys) = made.map_err(Error::of("create window"))?;
        Ok(Window { keys, destroy, bindings: Arc::new(Bindings::new()), qp: self.shared.clone() })
    }

    /// Posts a request that binds a window to a range of `region`, under a new key. A later send on
    /// this QP can carry the result to the peer at once.
    ///
    /// The window must not be bound: [`unbind`](Self::unbind) it, or have the peer
    /// [do so](Request::unbinding). Its keys repeat after 256 bindings.
    ///
    /// Unless the region was exposed with [`Access::NONE`], its first binding registers it once more.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[track_caller]
    #[doc(alias("ibv_bind_mw", "ibv_wr_bind_mw", "IBV_WR_BIND_MW"))]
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
        let registration = region.for_windows().map_err(|error| error.in_call(CALL))?;
        let (lkey, access) = (registration.keys.lkey, access.rights().0.0);
        let (rkey, address, length) = (window.keys.rkey, span.address, span.length as u64);
        let new_rkey = rkey & !0xff | rkey.wrapping_add(1) & 0xff;
        let target =
            Target::Window { kind: IBV_MW_TYPE_2, rkey, new_rkey, lkey, address, length, access };
        let request = Request::<Rc, &[Sge]>::new(IBV_WR_BIND_MW, &[], target, 0).id(id);
        self.rebind(CALL, window, &request, Some(registration.clone()))?;
        window.keys.rkey = new_rkey;
        Ok(Remote::new(address, length, new_rkey))
    }

    /// Posts a request that unbinds a window. Once that has succeeded, the peer is shut out. If it
    /// fails, the window keeps the memory until it is dropped.
    #[doc(alias("ibv_wr_local_inv", "IBV_WR_LOCAL_INV"))]
    pub fn unbind(&mut self, id: u64, window: &mut Window) -> Result<()> {
        const CALL: &str = "unbind window";
        self.check_own(CALL, window)?;
        if !matches!(lock(&window.bindings.0).back(), Some(Some(_))) {
            return Err(Error::invalid(CALL, "it is not bound"));
        }
        let mut request = Request::<Rc, &[Sge]>::new(IBV_WR_LOCAL_INV, &[], Target::None, 0).id(id);
        request.work.immediate = window.keys.rkey;
        self.rebind(CALL, window, &request, None)
    }

    /// Posts a request that would leave the window bound to `binding`.
    fn rebind(
        &mut self,
        call: &'static str,
        window: &Window,
        request: &Request<Rc, &[Sge]>,
        binding: Binding,
    ) -> Result<()> {
        // First, since another thread may poll its completion at once.
        lock(&window.bindings.0).push_back(binding);
        let posted = self.sends.command(request, window.bindings.clone());
        posted.inspect_err(|_| _ = lock(&window.bindings.0).pop_back()).map_err(Error::of(call))
    }

    fn check_own(&self, call: &'static str, window: &Window) -> Result<()> {
        let foreign = || Error::invalid(call, "the window belongs to another QP");
        Arc::ptr_eq(&window.qp, &self.shared).then_some(()).ok_or_else(foreign)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let _ = note("destroy window", (self.destroy)());
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("key", &self.keys.rkey).finish_non_exhaustive()
    }
}
