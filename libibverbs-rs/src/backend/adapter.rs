//! Any provider as a [`Backend`]: the control path.

use std::{
    any::Any,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use ibvrs_abi::verbs::*;
use ibvrs_core::{
    Cookie, CqSpec, Device, Error, Pd, Provider, QpGrant, QpSpec, Result, WorkError, Xrcd,
};
use ibvrs_devices::Opener;

use super::{Address, BATCH, Backend, Channel, Cq, Qp, Srq, post::Shared};

/// Opens a device as a [`Backend`].
pub struct Erase;

impl Opener for Erase {
    type Output = Box<dyn Backend>;

    fn take<P: Provider>(self, provider: P) -> Self::Output {
        Box::new(Bound { provider: Arc::new(provider), object: () })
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

impl<P: Provider> Backend for Bound<P, ()> {
    fn device(&self) -> &dyn Device {
        &*self.provider
    }

    fn create_channel(&self) -> Result<Box<dyn Channel>> {
        Ok(Box::new(self.bind(self.provider.create_channel()?)))
    }

    fn create_cq(&self, spec: &CqSpec<'_, Box<dyn Channel>>) -> Result<(Box<dyn Cq>, u32)> {
        let CqSpec { entries, channel, vector, ignore_overrun, cookie } = *spec;
        let channel = channel.map(|channel| self.own("channel", &**channel)).transpose()?;
        let spec = CqSpec { entries, channel, vector, ignore_overrun, cookie };
        let made = self.provider.create_cq(&spec)?;
        Ok((Box::new(self.bind(made.object)), made.granted))
    }

    fn create_qp(
        &self,
        spec: &QpSpec<'_, Box<dyn Cq>, Arc<dyn Srq>>,
    ) -> Result<(Arc<dyn Qp>, QpGrant)> {
        let QpSpec { kind, pd, send_cq, recv_cq, srq, cap, signal_all, cookie } = *spec;
        if self.provider.send_operations(kind).is_empty() {
            return Err(Error::unsupported(format_args!("QPs of type {kind:?}")));
        }
        let (send_cq, recv_cq) = (self.own("CQ", &**send_cq)?, self.own("CQ", &**recv_cq)?);
        let srq = srq.map(|srq| self.own("SRQ", srq.bound())).transpose()?;
        let spec = QpSpec { kind, pd, send_cq, recv_cq, srq, cap, signal_all, cookie };
        let made = self.provider.create_qp(&spec)?;
        Ok((Arc::new(self.bind(made.object)), made.granted))
    }

    fn create_xrc_target(&self, xrcd: Xrcd, cookie: Cookie) -> Result<(Arc<dyn Qp>, u32)> {
        let made = self.provider.xrc_target(xrcd, None, cookie)?;
        Ok((Arc::new(self.bind(made.object)), made.granted))
    }

    fn create_srq(
        &self,
        pd: Pd,
        attr: &ibv_srq_attr,
        xrc: Option<(Xrcd, &dyn Cq)>,
        cookie: Cookie,
    ) -> Result<(Arc<dyn Srq>, u32)> {
        let made = match xrc {
            None => self.provider.create_srq(pd, attr, cookie)?,
            Some((xrcd, cq)) => {
                self.provider.create_xrc_srq(pd, attr, (xrcd, self.own("CQ", cq)?), cookie)?
            }
        };
        Ok((Arc::new(Shared(self.bind(made.object))), made.handle))
    }

    fn create_address(&self, pd: Pd, attr: &ibv_ah_attr) -> Result<Box<dyn Address>> {
        Ok(Box::new(self.bind(self.provider.create_ah(pd, attr)?.object)))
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
    fn poll(&self, out: &mut [MaybeUninit<ibv_wc>; BATCH]) -> Result<usize, WorkError> {
        self.provider.poll_cq(&self.object, out)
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
