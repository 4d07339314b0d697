//! XRC domains, and the receiving QPs and the SRQs in them.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};

use ibvrs_abi::verbs::*;
use ibvrs_core::{Cookie, Created, Errno, Error, Result, rules};

use crate::{
    System,
    events::{Parent, Subscriber},
    explain::{Explained, check_domain_of_file},
    memory::Pd,
    object::{Owned, Raw},
    provider::{Cq, Qp, Srq},
    status::{filled, offered},
};

pub type Xrcd = Raw<ibv_xrcd>;

impl System {
    pub(crate) fn has_xrc(&self) -> bool {
        self.limits.device_cap_flags.contains(IBV_DEVICE_XRC)
    }

    /// The function in one of XRC's slots. A library fills them even for a device without XRC.
    fn xrc_verb<Function>(&self, slot: Option<Function>) -> Result<Function> {
        offered(slot.filter(|_| self.has_xrc()), "XRC")
    }

    pub(crate) fn open_domain(
        &self,
        file: Option<BorrowedFd<'_>>,
        oflags: i32,
    ) -> Result<Created<Xrcd>> {
        let (open, close) = self.xrc_verb(self.slots.open_xrcd.zip(self.slots.close_xrcd))?;
        let fd = file.map_or(-1, |file| file.as_raw_fd());
        let mut init = ibv_xrcd_init_attr { comp_mask: ibv_xrcd_init_attr_mask::all(), fd, oflags };
        // SAFETY: the context is live, and outlives the tables.
        let domain =
            unsafe { Owned::new(|| open(self.context.as_ptr(), &raw mut init), close, ()) }
                .explained(|errno| file.map_or(Ok(()), |_| check_domain_of_file(oflags, errno)))?;
        // C shows no handle of a domain.
        Ok(Created { object: self.objects.domains.adopt(domain), handle: 0, granted: () })
    }

    pub(crate) fn target_in_domain(
        &self,
        xrcd: &Xrcd,
        number: Option<u32>,
        cookie: Cookie,
    ) -> Result<Created<Qp, u32>> {
        let (create, domain) =
            (self.xrc_verb(self.slots.create_qp_ex)?, self.objects.domains.get(xrcd)?);
        let (context, xrcd, qp_type) = (self.context.as_ptr(), domain.as_ptr(), IBV_QPT_XRC_RECV);
        let (subscriber, qp_context) = Subscriber::new(cookie, Parent::Domain(domain));
        let destroy = self.verbs.ibv_destroy_qp;
        let qp = if let Some(qp_num) = number {
            let (open, comp_mask) =
                (self.xrc_verb(self.slots.open_qp)?, ibv_qp_open_attr_mask::all());
            let mut attr = ibv_qp_open_attr { comp_mask, qp_num, xrcd, qp_context, qp_type };
            let absent = || Error::invalid(format!("the domain has no QP {qp_num}"));
            // SAFETY: the subscriber keeps the domain live, and the context outlives the tables.
            unsafe { Owned::new(|| open(context, &raw mut attr), destroy, subscriber) }
                .explained(|errno| if errno == Errno::EINVAL { Err(absent()) } else { Ok(()) })?
        } else {
            let comp_mask = IBV_QP_INIT_ATTR_XRCD;
            let mut init =
                ibv_qp_init_attr_ex { qp_context, qp_type, comp_mask, xrcd, ..Default::default() };
            // SAFETY: as above.
            unsafe { Owned::new(|| create(context, &raw mut init), destroy, subscriber) }?
        };
        let Created { mut object, handle, granted } =
            self.adopt_qp(qp, &ibv_qp_init_attr { qp_type, ..Default::default() });
        object.opened = number.is_some();
        Ok(Created { object, handle, granted: granted.number })
    }

    pub(crate) fn srq_in_domain(
        &self,
        pd: &Pd,
        attr: &ibv_srq_attr,
        (xrcd, cq): (&Xrcd, &Cq),
        cookie: Cookie,
    ) -> Result<Created<Srq, ibv_srq_attr>> {
        let (create, number_of) =
            self.xrc_verb(self.slots.create_srq_ex.zip(self.slots.get_srq_num))?;
        let (pd, cq, domain) = (
            self.objects.pds.get(pd)?,
            self.objects.cqs.get(&cq.0)?,
            self.objects.domains.get(xrcd)?,
        );
        let xrcd = domain.as_ptr();
        let (subscriber, srq_context) = Subscriber::new(cookie, Parent::Domain(domain));
        let mut init = ibv_srq_init_attr_ex {
            srq_context,
            attr: *attr,
            comp_mask: ibv_srq_init_attr_mask::all() - IBV_SRQ_INIT_ATTR_TM,
            srq_type: IBV_SRQT_XRC,
            pd: pd.as_ptr(),
            xrcd,
            cq: cq.as_ptr(),
            ..Default::default()
        };
        // SAFETY: those objects are live, and the context outlives the tables.
        unsafe {
            let create = || create(self.context.as_ptr(), &raw mut init);
            let srq = Owned::new(create, self.verbs.ibv_destroy_srq, subscriber)
                .explained(|_| rules::check_srq(&self.limits, attr))?;
            // rdma-core stores the user's pointer in `ibv_create_srq` alone.
            (*srq.as_ptr()).srq_context = srq_context;
            let number = filled(|number| number_of(srq.as_ptr(), number))?;
            Ok(self.adopt_srq(srq, number, init.attr))
        }
    }
}
