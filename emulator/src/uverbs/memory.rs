//! Protection domains, regions and windows, and the checking of keys.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::Errno;

use super::{Adapter, Call, Device, Number, Result, context::page_size};
use crate::{buffer::Piece, process::Memory};

pub struct Pd {
    _number: Number<Pd>,
}

/// A region or a window.
pub struct Key {
    number: Number<Key>,
    pub variant: Cell<u8>,
    pub pd: RefCell<Rc<Pd>>,
    pub window: Option<ibv_mw_type>,
    /// A window has none while it is not bound.
    pub binding: RefCell<Option<Binding>>,
}

/// What a key gives access to.
#[derive(Clone)]
pub struct Binding {
    pub memory: Rc<Memory>,
    pub address: u64,
    pub iova: u64,
    pub length: u64,
    pub access: ibv_access_flags,
    /// The only QP through which a window of type 2 can be used.
    pub qp: Option<u32>,
    /// A window keeps its region.
    pub _region: Option<Rc<Key>>,
}

impl Key {
    pub fn value(&self) -> u32 {
        self.number.get() << 8 | u32::from(self.variant.get())
    }

    pub fn is_in(&self, pd: &Rc<Pd>) -> bool {
        Rc::ptr_eq(&self.pd.borrow(), pd)
    }
}

impl<A: Adapter> Device<A> {
    /// The memory that a request of this PD and this QP names, if the key gives it these rights. No key is
    /// checked for no bytes.
    pub fn resolve(
        &self,
        (pd, qp): (&Rc<Pd>, u32),
        range: ibv_sge,
        access: ibv_access_flags,
    ) -> Option<Piece> {
        let length = u64::from(range.length);
        if length == 0 {
            return Some(Piece::Inline(Vec::new()));
        }
        let key =
            self.keys.get(range.lkey >> 8).filter(|it| it.value() == range.lkey && it.is_in(pd))?;
        let binding = key.binding.borrow().clone()?;
        let offset = range.addr.checked_sub(binding.iova)?;
        let is_remote = access.intersects(
            IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
        );
        let is_allowed = binding.access.contains(access)
            && binding.qp.is_none_or(|it| it == qp)
            && (is_remote || key.window.is_none())
            && offset <= binding.length.checked_sub(length)?;
        is_allowed.then(|| Piece::Memory {
            memory: binding.memory,
            address: binding.address + offset,
            length,
        })
    }

    pub(super) fn alloc_pd(&self, call: &Call<'_>) -> Result<ib_uverbs_alloc_pd_resp> {
        let pd = self
            .pds
            .add(|number| A::create_pd(call, number.get()).map(|()| Pd { _number: number }))?;
        Ok(ib_uverbs_alloc_pd_resp { pd_handle: call.context.add(pd) })
    }

    fn check_access(&self, access: ibv_access_flags) -> Result<()> {
        let access = access - IBV_ACCESS_OPTIONAL_RANGE;
        let writes = access.intersects(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
        if !ibv_access_flags::all().contains(access)
            || writes && !access.contains(IBV_ACCESS_LOCAL_WRITE)
        {
            return Err(Errno::EINVAL);
        }
        self.adapter.rights().contains(access).then_some(()).ok_or(Errno::EOPNOTSUPP)
    }

    fn check_binding(&self, binding: &Binding) -> Result<()> {
        let Binding { address, iova, length, access, .. } = *binding;
        self.check_access(access)?;
        // A region must touch a page.
        let fits = (length != 0 || !address.is_multiple_of(page_size()))
            && length <= self.identity.device.max_mr_size
            && address.checked_add(length).is_some();
        (fits && (address ^ iova).is_multiple_of(page_size())).then_some(()).ok_or(Errno::EINVAL)
    }

    /// A range of the caller's memory.
    fn bind(
        &self,
        call: &Call<'_>,
        [address, iova, length]: [u64; 3],
        access: ibv_access_flags,
    ) -> Result<Binding> {
        let binding = Binding {
            memory: call.memory.clone(),
            address,
            iova,
            length,
            access,
            qp: None,
            _region: None,
        };
        self.check_binding(&binding)?;
        let writes = access.intersects(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
        call.caller
            .thread
            .has_mapped(address, length, writes)
            .then_some(binding)
            .ok_or(Errno::EFAULT)
    }

    /// Returns the handle and the key.
    fn add_key(
        &self,
        call: &Call<'_>,
        pd: Rc<Pd>,
        window: Option<ibv_mw_type>,
        binding: Option<Binding>,
    ) -> Result<(u32, u32)> {
        self.variant.set(self.variant.get().wrapping_add(1));
        let (variant, pd, binding) = (self.variant.clone(), pd.into(), binding.into());
        let key = self.keys.add(|number| Ok(Key { number, variant, pd, window, binding }))?;
        Ok((call.context.add(key.clone()), key.value()))
    }

    pub(super) fn reg_mr(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_reg_mr,
    ) -> Result<ib_uverbs_reg_mr_resp> {
        let pd = call.context.find(request.pd_handle)?;
        let range = [request.start, request.hca_va, request.length];
        let binding = self.bind(call, range, ibv_access_flags(request.access_flags))?;
        let (mr_handle, key) = self.add_key(call, pd, None, Some(binding))?;
        Ok(ib_uverbs_reg_mr_resp { mr_handle, lkey: key, rkey: key })
    }

    /// A real dma-buf cannot be opened again, so a memfd stands for one.
    pub(super) fn reg_dmabuf_mr(&self, call: &Call<'_>) -> Result<()> {
        let pd = call.context.find(call.number(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)?)?;
        let fd = call.number(UVERBS_ATTR_REG_DMABUF_MR_FD)? as i32;
        let is_file = call.caller.thread.descriptor(fd).ok_or(Errno::EBADF)?.is_file();
        let memory =
            is_file.then(|| call.caller.thread.contents(fd).ok()).flatten().ok_or(Errno::EINVAL)?;
        let binding = Binding {
            memory: memory.into(),
            address: call.number(UVERBS_ATTR_REG_DMABUF_MR_OFFSET)?,
            iova: call.number(UVERBS_ATTR_REG_DMABUF_MR_IOVA)?,
            length: call.number(UVERBS_ATTR_REG_DMABUF_MR_LENGTH)?,
            access: ibv_access_flags(call.number(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS)? as u32),
            qp: None,
            _region: None,
        };
        self.check_binding(&binding)?;
        if binding.address + binding.length > binding.memory.size() {
            return Err(Errno::EINVAL);
        }
        call.create(UVERBS_ATTR_REG_DMABUF_MR_HANDLE, || {
            let (handle, key) = self.add_key(call, pd, None, Some(binding))?;
            call.reply(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, &key)?;
            call.reply(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, &key).map(|()| handle)
        })
    }

    pub(super) fn rereg_mr(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_rereg_mr,
    ) -> Result<ib_uverbs_rereg_mr_resp> {
        let change = ibv_rereg_mr_flags::from_bits(request.flags)
            .filter(|_| self.identity.device.max_mw != 0);
        let (change, region) =
            (change.ok_or(Errno::EOPNOTSUPP)?, call.context.find::<Key>(request.mr_handle)?);
        let old = region
            .binding
            .borrow()
            .clone()
            .filter(|_| region.window.is_none() && !change.is_empty());
        let old = old.ok_or(Errno::EINVAL)?;
        let pd = change
            .contains(IBV_REREG_MR_CHANGE_PD)
            .then(|| call.context.find(request.pd_handle))
            .transpose()?;
        let range = match change.contains(IBV_REREG_MR_CHANGE_TRANSLATION) {
            true => [request.start, request.hca_va, request.length],
            false => [old.address, old.iova, old.length],
        };
        let access = change
            .contains(IBV_REREG_MR_CHANGE_ACCESS)
            .then_some(ibv_access_flags(request.access_flags));
        region.binding.replace(Some(self.bind(call, range, access.unwrap_or(old.access))?));
        pd.map(|pd| region.pd.replace(pd));
        Ok(ib_uverbs_rereg_mr_resp { lkey: region.value(), rkey: region.value() })
    }

    pub(super) fn alloc_mw(
        &self,
        call: &Call<'_>,
        request: ib_uverbs_alloc_mw,
    ) -> Result<ib_uverbs_alloc_mw_resp> {
        if self.identity.device.max_mw == 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        let (pd, kind) =
            (call.context.find(request.pd_handle)?, ibv_mw_type(request.mw_type.into()));
        if ![IBV_MW_TYPE_1, IBV_MW_TYPE_2].contains(&kind) {
            return Err(Errno::EINVAL);
        }
        let (mw_handle, rkey) = self.add_key(call, pd, Some(kind), None)?;
        Ok(ib_uverbs_alloc_mw_resp { mw_handle, rkey })
    }

    pub(super) fn destroy_key(call: &Call<'_>, handle: u64, is_window: bool) -> Result<()> {
        if call.context.find_to_destroy::<Key>(handle)?.window.is_some() != is_window {
            return Err(Errno::EINVAL);
        }
        call.context.remove::<Key>(handle).map(drop)
    }
}
