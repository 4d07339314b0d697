//! Any provider as a [`Backend`]: the control path.

use std::{
    any::Any,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::Arc,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Cookie, CqSpec, Device, Error, Extended, Keys, Provider, QpGrant, QpSpec, Region, Result,
    WorkError,
};
use ibvrs_devices::Opener;

use super::{
    Address, Backend, Batch, Channel, Cq, Destroy, ErasedQpSpec, Mr, Object, Pd, Qp, Srq, Xrcd,
    post::Shared,
};

/// Makes a [`Backend`] of an open device.
pub fn erase(provider: impl Provider) -> Box<dyn Backend> {
    Box::new(Bound { provider: Arc::new(provider), object: () })
}

/// Opens a native provider's device as a [`Backend`].
pub struct Erase;

impl Opener for Erase {
    type Output = Box<dyn Backend>;

    fn take<P: Extended>(self, provider: P) -> Self::Output {
        erase(provider)
    }
}

/// An object, and the device that made it.
pub struct Bound<P, T> {
    pub object: T,
    pub provider: Arc<P>,
}

impl<P: Provider, T> Bound<P, T> {
    fn bind<U>(&self, object: U) -> Bound<P, U> {
        Bound { provider: self.provider.clone(), object }
    }

    /// The object as its own type, if the same device made it.
    pub fn sibling<'a, U: 'static>(&self, erased: &'a dyn Any) -> Option<&'a U> {
        let bound: &Bound<P, U> = erased.downcast_ref()?;
        Arc::ptr_eq(&bound.provider, &self.provider).then_some(&bound.object)
    }

    fn own<'a, U: 'static>(&self, name: &str, erased: &'a dyn Any) -> Result<&'a U> {
        let foreign = || Error::invalid(format!("the {name} belongs to another context"));
        self.sibling(erased).ok_or_else(foreign)
    }
}

impl<P: Provider, T: Any + Send + Sync> Object for Bound<P, T> {
    fn inner(&self) -> &dyn Any {
        &self.object
    }
}

impl<P: Provider> Backend for Bound<P, ()> {
    fn provider(&self) -> &dyn Any {
        &*self.provider
    }

    fn device(&self) -> &dyn Device {
        self.provider.device()
    }

    fn alloc_pd(&self) -> Result<Box<dyn Pd>> {
        Ok(Box::new(self.bind(self.provider.alloc_pd()?.object)))
    }

    fn open_xrcd(&self, file: Option<BorrowedFd<'_>>, oflags: i32) -> Result<Box<dyn Xrcd>> {
        Ok(Box::new(self.bind(self.provider.open_xrcd(file, oflags)?.object)))
    }

    fn create_channel(&self) -> Result<Box<dyn Channel>> {
        Ok(Box::new(self.bind(self.provider.create_channel()?)))
    }

    fn create_cq(&self, spec: &CqSpec<'_, Box<dyn Channel>>) -> Result<(Arc<dyn Cq>, u32)> {
        let CqSpec { entries, channel, vector, options, cookie } = *spec;
        let channel = channel.map(|channel| self.own("channel", &**channel)).transpose()?;
        let spec = CqSpec { entries, channel, vector, options, cookie };
        if options.timestamps && !P::STAMPS {
            return Err(Error::unsupported("completion timestamps"));
        }
        let made = self.provider.create_cq(&spec)?;
        Ok((Arc::new(self.bind(made.object)), made.granted))
    }

    fn create_qp(&self, spec: &ErasedQpSpec<'_>) -> Result<(Arc<dyn Qp>, QpGrant)> {
        let QpSpec { kind, driver, operations, pd, send_cq, recv_cq, srq, cap, signal_all, cookie } =
            *spec;
        if self.provider.send_operations(kind).is_empty() {
            return Err(Error::unsupported(format_args!("QPs of type {kind:?}")));
        }
        let (send_cq, recv_cq) = (self.own("CQ", &**send_cq)?, self.own("CQ", &**recv_cq)?);
        let pd = self.own("PD", &**pd)?;
        let srq = srq.map(|srq| self.own("SRQ", srq.bound())).transpose()?;
        let spec =
            QpSpec { kind, driver, operations, pd, send_cq, recv_cq, srq, cap, signal_all, cookie };
        let made = self.provider.create_qp(&spec)?;
        Ok((Arc::new(self.bind(made.object)), made.granted))
    }

    fn create_xrc_target(&self, xrcd: &dyn Xrcd, cookie: Cookie) -> Result<(Arc<dyn Qp>, u32)> {
        let made = self.provider.xrc_target(self.own("XRC domain", xrcd)?, None, cookie)?;
        Ok((Arc::new(self.bind(made.object)), made.granted))
    }

    fn create_srq(
        &self,
        pd: &dyn Pd,
        attr: &ibv_srq_attr,
        xrc: Option<(&dyn Xrcd, &dyn Cq)>,
        cookie: Cookie,
    ) -> Result<(Arc<dyn Srq>, u32)> {
        let pd = self.own("PD", pd)?;
        let made = match xrc {
            None => self.provider.create_srq(pd, attr, cookie)?,
            Some((xrcd, cq)) => {
                let place = (self.own("XRC domain", xrcd)?, self.own("CQ", cq)?);
                self.provider.create_xrc_srq(pd, attr, place, cookie)?
            }
        };
        Ok((Arc::new(Shared(self.bind(made.object))), made.handle))
    }
}

impl<P: Provider> Pd for Bound<P, P::Pd> {
    unsafe fn reg_mr(&self, region: &Region) -> Result<(Box<dyn Mr>, Keys)> {
        // SAFETY: this method has the contract of the provider's.
        let (mr, keys) = unsafe { self.provider.reg_mr(&self.object, region) }?;
        Ok((Box::new(self.bind(mr)), keys))
    }

    fn reg_dmabuf_mr(
        &self,
        dmabuf: BorrowedFd<'_>,
        region: &Region,
    ) -> Result<(Box<dyn Mr>, Keys)> {
        let (mr, keys) = self.provider.reg_dmabuf_mr(&self.object, dmabuf.as_raw_fd(), region)?;
        Ok((Box::new(self.bind(mr)), keys))
    }

    fn prefetch(&self, piece: ibv_sge) -> Result<()> {
        let (advice, flags) = (IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH);
        self.provider.advise_mr(&self.object, advice, flags, &[piece])
    }

    fn alloc_mw(&self, kind: ibv_mw_type) -> Result<(Destroy, Keys)> {
        let ((mw, keys), provider) =
            (self.provider.alloc_mw(&self.object, kind)?, self.provider.clone());
        Ok((Box::new(move || provider.dealloc_mw(&mw)), keys))
    }

    fn create_address(&self, attr: &ibv_ah_attr) -> Result<Box<dyn Address>> {
        Ok(Box::new(self.bind(self.provider.create_ah(&self.object, attr)?.object)))
    }

    fn destroy(&self) -> Result<()> {
        self.provider.dealloc_pd(&self.object)
    }
}

impl<P: Provider> Mr for Bound<P, P::Mr> {
    fn destroy(&self) -> Result<()> {
        self.provider.dereg_mr(&self.object)
    }
}

impl<P: Provider> Xrcd for Bound<P, P::Xrcd> {
    fn destroy(&self) -> Result<()> {
        self.provider.close_xrcd(&self.object)
    }
}

impl<P: Provider> Channel for Bound<P, P::Channel> {
    fn fd(&self) -> BorrowedFd<'_> {
        self.object.as_fd()
    }

    fn event(&self) -> Result<Cookie> {
        self.provider.cq_event(&self.object)
    }
}

impl<P: Provider> Cq for Bound<P, P::Cq> {
    fn poll(&self, into: &mut Batch) -> usize {
        let polled = self.provider.poll_many(&self.object, &mut into.completions);
        into.count(polled)
    }

    fn poll_stamped(&self, into: &mut Batch) -> usize {
        let polled =
            self.provider.poll_stamped(&self.object, &mut into.completions, &mut into.stamps);
        into.count(polled)
    }

    fn arm(&self, solicited_only: bool) -> Result<(), WorkError> {
        self.provider.arm_cq(&self.object, solicited_only)
    }

    fn resize(&self, entries: u32) -> Result<u32> {
        self.provider.resize_cq(&self.object, entries)
    }

    fn destroy(&self) -> Result<()> {
        self.provider.destroy_cq(&self.object).map(drop)
    }
}

impl<P: Provider> Address for Bound<P, P::Ah> {
    fn destroy(&self) -> Result<()> {
        self.provider.destroy_ah(&self.object)
    }
}
