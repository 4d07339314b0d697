//! A program that knows only rdma-mummy-sys, which opens both libraries at run time and has its own
//! versions of the headers' inline functions. It connects to itself, sends a message through the
//! extended interface, and prints the device that it arrived on, and the message.
//!
//! `on-mummy ADDRESS PORT MESSAGE`

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::mem::zeroed;
use std::ptr::null_mut;
use std::{env, io, thread};

use rdma_mummy_sys::*;

const ONE_EACH: ibv_qp_cap = ibv_qp_cap {
    max_send_wr: 1,
    max_recv_wr: 1,
    max_send_sge: 1,
    max_recv_sge: 1,
    max_inline_data: 64,
};

#[track_caller]
fn must(succeeded: bool) {
    assert!(succeeded, "{}", io::Error::last_os_error());
}

/// An id that is bound to the address, or that has a route to it.
fn endpoint(address: &CStr, port: &CStr, flags: u32) -> *mut rdma_cm_id {
    // SAFETY: zeros are valid hints, and each pointer outlives the call that is given it.
    unsafe {
        let ai_port_space = rdma_port_space::RDMA_PS_TCP.cast_signed();
        let hints = rdma_addrinfo { ai_flags: flags.cast_signed(), ai_port_space, ..zeroed() };
        let (mut found, mut id) = (null_mut(), null_mut());
        must(rdma_getaddrinfo(address.as_ptr(), port.as_ptr(), &hints, &mut found) == 0);
        must(rdma_create_ep(&mut id, found, null_mut(), null_mut()) == 0);
        rdma_freeaddrinfo(found);
        id
    }
}

/// # Safety
///
/// `id` must be live, and have a device.
unsafe fn create_qp(id: *mut rdma_cm_id) -> *mut ibv_qp_ex {
    // SAFETY: zeros are valid attributes, and the caller vouches for the id.
    unsafe {
        let mut attributes = ibv_qp_init_attr_ex {
            cap: ONE_EACH,
            qp_type: ibv_qp_type::IBV_QPT_RC,
            comp_mask: ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS.0,
            send_ops_flags: ibv_qp_create_send_ops_flags::IBV_QP_EX_WITH_SEND.0.into(),
            ..zeroed()
        };
        must(rdma_create_qp_ex(id, &mut attributes) == 0);
        ibv_qp_to_qp_ex((*id).qp)
    }
}

fn send(address: &CStr, port: &CStr, message: &[u8]) {
    let id = endpoint(address, port, 0);
    // SAFETY: the id and its QP are never destroyed, and inline data is only read, during the call.
    unsafe {
        let qp = create_qp(id);
        must(!qp.is_null() && rdma_connect(id, null_mut()) == 0);
        ibv_wr_start(qp);
        (*qp).wr_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        ibv_wr_send(qp);
        ibv_wr_set_inline_data(qp, message.as_ptr().cast_mut().cast(), message.len());
        assert_eq!(ibv_wr_complete(qp), 0);
        let mut sent = zeroed();
        must(rdma_get_send_comp(id, &mut sent) == 1);
        assert_eq!(sent.status, ibv_wc_status::IBV_WC_SUCCESS);
    }
}

fn main() {
    let arguments = Vec::from_iter(env::args().skip(1).map(|word| CString::new(word).unwrap()));
    let [address, port, message] = &arguments[..] else { panic!("give ADDRESS PORT MESSAGE") };
    let listener = endpoint(address, port, RAI_PASSIVE);
    // SAFETY: no id is ever destroyed, and the buffer is read only once its receive has completed.
    thread::scope(|scope| unsafe {
        must(rdma_listen(listener, 1) == 0);
        scope.spawn(|| send(address, port, message.to_bytes()));
        let mut id = null_mut();
        must(rdma_get_request(listener, &mut id) == 0);
        create_qp(id);

        let mut buffer = [0_u8; ONE_EACH.max_inline_data as usize];
        let (start, length) = (buffer.as_mut_ptr().cast(), buffer.len());
        let region = rdma_reg_msgs(id, start, length);
        must(!region.is_null() && rdma_post_recv(id, null_mut(), start, length, region) == 0);
        must(rdma_accept(id, null_mut()) == 0);
        let mut received = zeroed();
        must(rdma_get_recv_comp(id, &mut received) == 1);
        assert_eq!(received.status, ibv_wc_status::IBV_WC_SUCCESS);

        let device = CStr::from_ptr(ibv_get_device_name((*(*id).verbs).device));
        let message = &buffer[..received.byte_len as usize];
        println!("{}: {}", device.to_string_lossy(), message.escape_ascii());
    });
}
