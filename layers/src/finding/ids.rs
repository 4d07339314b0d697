//! The kinds of finding. A name never changes, and `docs/check.md` lists them all.

macro_rules! ids {
    ($($id:ident $name:literal $severity:ident $fix:literal)*) => {
        /// A kind of finding.
        #[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
        pub enum Id {
            $(#[doc = $fix] $id,)*
        }

        impl Id {
            /// All of them, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$id,)*];

            /// What users call it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$id => $name,)* }
            }

            /// Whether it fails the run. Otherwise it is a warning, which working programs may draw.
            pub fn is_error(self) -> bool {
                match self { $(Self::$id => stringify!($severity) == "error",)* }
            }

            /// What to do about it.
            pub fn fix(self) -> &'static str {
                match self { $(Self::$id => $fix,)* }
            }
        }
    };
}

ids! {
    UnknownLkey "unknown-lkey" error "use the lkey of a region that was registered on the same context"
    StaleLkey "stale-lkey" error "keep the region until its work has completed, and take the lkey anew after registering again"
    WrongPd "wrong-pd" error "register the memory in the PD of the queue that uses it"
    SgeOutsideRegion "sge-outside-region" error "keep addr and length within the region, or register more"
    ReceiveOutsideRegion "receive-outside-region" warning "keep addr and length within the region, since a longer message would fail"
    MissingLocalWrite "missing-local-write" error "register it with IBV_ACCESS_LOCAL_WRITE"
    StaleRkey "stale-rkey" error "have the peer send the rkey of its present region"
    RemoteOutsideRegion "remote-outside-region" error "keep remote_addr and the length within the peer's region"
    MissingRemoteAccess "missing-remote-access" error "have the peer pass that flag to ibv_reg_mr"
    MissingQpAccess "missing-qp-access" error "have the peer set that flag in qp_access_flags"
    RegionUnmapped "region-unmapped" error "call ibv_dereg_mr before free or munmap, and register new memory anew"
    DeregisteredInFlight "deregistered-in-flight" warning "poll the work's completion, or destroy or reset its QP, before ibv_dereg_mr"
    SendBufferChanged "send-buffer-changed" error "leave the buffer alone until the completion is polled, or use IBV_SEND_INLINE"
    UnsignalledBufferChanged "unsignalled-buffer-changed" warning "leave the buffer alone until a later completion is polled, or use IBV_SEND_INLINE"
    ReceivesOverlap "receives-overlap" warning "give each receive a buffer of its own, if its data matters"
    MisalignedAtomic "misaligned-atomic" error "align remote_addr to 8 bytes"
    NoRoomForGrh "no-room-for-grh" error "make each UD receive 40 bytes longer than the longest datagram"
    ReceiveTooSmall "receive-too-small" error "post receives that are as long as the longest message"

    MtuMismatch "mtu-mismatch" error "give both ends the smaller of the two ports' active_mtu"
    PsnMismatch "psn-mismatch" error "set each end's rq_psn to the other's sq_psn"
    QpnMismatch "qpn-mismatch" error "set dest_qp_num to the qp_num of the peer's present QP"
    QkeyMismatch "qkey-mismatch" error "set remote_qkey to the qkey of the receiving QP"
    DatagramDropped "datagram-dropped" warning "send to the qp_num of the peer's present QP, once that is in IBV_QPS_RTR"
    DatagramTooLong "datagram-too-long" error "keep a datagram within the port's active_mtu"
    NoReadResources "no-read-resources" error "set it to 1 or more, which for rdma_connect is initiator_depth here and responder_resources there"
    ReadDepthMismatch "read-depth-mismatch" warning "keep max_rd_atomic within the peer's max_dest_rd_atomic"
    LongRnrTimer "long-rnr-timer" warning "post receives ahead, or have the peer set a min_rnr_timer such as 12, which is 0.64 ms"

    CqMayOverrun "cq-may-overrun" warning "give the CQ a cqe of at least the sum of its queues' depths"
    CqOverrun "cq-overrun" error "give the CQ a cqe of at least the sum of its queues' depths, or poll sooner"
    NeverSignalled "never-signalled" error "set IBV_SEND_SIGNALED at least once in max_send_wr requests, or sq_sig_all, and poll"
    WrongState "wrong-state" error "post receives from IBV_QPS_INIT on, and other requests from IBV_QPS_RTS on"
    CallRefused "call-refused" warning "see the call's manual page"
    RequestFailed "request-failed" error "mend the cause, and then reset the QP"
    RetriesExceeded "retries-exceeded" warning "compare the two ends, or raise timeout and retry_cnt"
    RnrRetriesExceeded "rnr-retries-exceeded" error "have the peer call ibv_post_recv first, or set rnr_retry to 7"

    EndlessRnr "endless-rnr" warning "have the peer call ibv_post_recv"
    RequestStalled "request-stalled" warning "compare the two ends"
    CqNotArmed "cq-not-armed" warning "call ibv_req_notify_cq before each wait"
    CqNotEmpty "cq-not-empty" warning "after ibv_req_notify_cq, poll until the CQ is empty, and only then wait"
    UnacknowledgedEvents "unacknowledged-events" error "acknowledge each event that was read, before its object is destroyed"

    UseAfterDestroy "use-after-destroy" error "stop using an object once it is destroyed"
    UseAfterFork "use-after-fork" error "open the device in the process that uses it, after fork or daemon"
    Leak "leak" warning "destroy each object before its context is closed, and before exit"
}

impl Id {
    /// The one of this name, in any case and with `_` for `-`.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.trim().replace('_', "-");
        Self::ALL.iter().copied().find(|id| id.name().eq_ignore_ascii_case(&name))
    }

    /// `error` or `warning`.
    pub fn severity(self) -> &'static str {
        if self.is_error() { "error" } else { "warning" }
    }
}
