//! Flow rules, and their actions.

use std::{
    ffi::{c_int, c_void},
    mem::offset_of,
    slice,
};

use ibvrs_abi::{kernel::ioctl::*, private::*, verbs::*};
use ibvrs_core::{Error, Result};
use ibvrs_uverbs::{EspAction, FlowSpec, Udata};

use super::{ask, method::Chain};
use crate::args::{Handle, In, array};

/// What every specification starts with.
type Header = ibv_flow_spec_action_drop;

/// The two filters of a specification whose size is fixed.
macro_rules! filters {
    ($start:ident as $type:ty) => {{
        let (value, mask) = (offset_of!($type, val), offset_of!($type, mask));
        [value, mask].map(|offset| slice::from_raw_parts($start.add(offset), mask - value))
    }};
}

/// The two filters of a specification that may be a newer, longer one, of which the kernel knows the
/// first `known` bytes.
unsafe fn growing<'a>(start: *const u8, size: u16, known: usize) -> Result<[&'a [u8]; 2]> {
    let length = usize::from(size).saturating_sub(size_of::<Header>()) / 2;
    if length < known {
        return Err(Error::invalid(format!("{size} bytes are too few for this specification")));
    }
    // SAFETY: the specification has the size that it states.
    let both = unsafe { slice::from_raw_parts(start.add(size_of::<Header>()), 2 * length) };
    let (value, mask) = both.split_at(length);
    match mask[known..].iter().all(|&byte| byte == 0) {
        true => Ok([&value[..known], &mask[..known]]),
        false => Err(Error::unsupported("matching a field that is newer than this library")),
    }
}

/// The specification at `start`, which need not be aligned.
unsafe fn specification<'a>(start: *const u8, header: Header) -> Result<FlowSpec<'a>> {
    const IPV6_FILTER: usize = 39;

    let Header { spec_type: mut kind, size } = header;
    let inner = kind.0 & IBV_FLOW_SPEC_INNER.0;
    let action = |operand| Ok(FlowSpec::Action { kind, operand });
    // SAFETY: the type says which struct it is.
    let [value, mask] = unsafe {
        match (ibv_flow_spec_type(kind.0 - inner), inner) {
            (IBV_FLOW_SPEC_ETH, _) => filters!(start as ibv_flow_spec_eth),
            (IBV_FLOW_SPEC_IPV4, _) => filters!(start as ibv_flow_spec_ipv4),
            (IBV_FLOW_SPEC_ESP, _) => filters!(start as ibv_flow_spec_esp),
            (IBV_FLOW_SPEC_TCP | IBV_FLOW_SPEC_UDP, _) => filters!(start as ibv_flow_spec_tcp_udp),
            (IBV_FLOW_SPEC_MPLS, _) => filters!(start as ibv_flow_spec_mpls),
            (IBV_FLOW_SPEC_GRE, 0) => filters!(start as ibv_flow_spec_gre),
            (IBV_FLOW_SPEC_IPV6, _) => growing(start, size, IPV6_FILTER)?,
            (IBV_FLOW_SPEC_VXLAN_TUNNEL, 0) => growing(start, size, size_of::<u32>())?,
            (IBV_FLOW_SPEC_IPV4_EXT, _) => {
                // The kernel tells the two by their size.
                kind = ibv_flow_spec_type(IBV_FLOW_SPEC_IPV4.0 | inner);
                growing(start, size, size_of::<[u32; 3]>())?
            }
            (IBV_FLOW_SPEC_ACTION_DROP, 0) => return action(None),
            (IBV_FLOW_SPEC_ACTION_TAG, 0) => {
                return action(Some(
                    start.cast::<ibv_flow_spec_action_tag>().read_unaligned().tag_id,
                ));
            }
            (IBV_FLOW_SPEC_ACTION_HANDLE, 0) => {
                let object = start.cast::<ibv_flow_spec_action_handle>().read_unaligned().action;
                let object = Handle::new(object.cast::<verbs_flow_action>()).get()?;
                return action(Some(get!(object.handle)));
            }
            (IBV_FLOW_SPEC_ACTION_COUNT, 0) => {
                let object = start.cast::<ibv_flow_spec_counter_action>().read_unaligned().counters;
                let object = Handle::new(object.cast::<verbs_counters>()).get()?;
                return action(Some(get!(object.handle)));
            }
            _ => return Err(Error::invalid(format!("{kind:?} is no type of flow specification"))),
        }
    };
    Ok(FlowSpec::Match { kind, value, mask })
}

pub unsafe extern "C" fn ibv_cmd_create_flow(
    qp: Handle<ibv_qp>,
    flow: Handle<ibv_flow>,
    attr: Handle<ibv_flow_attr>,
    private: *const u8,
    size: usize,
) -> c_int {
    // SAFETY: the attributes are as ibv_create_flow(3) requires.
    // The specifications follow the attributes, one after another.
    call!(ibv_cmd_create_flow(qp, attr)).or_errno(|| unsafe {
        let (qp, flow, attr) = (qp.get()?, flow.get()?, attr.get()?.as_ptr());
        let (mut next, attr) = (attr.add(1).cast::<u8>(), attr.read_unaligned());
        let mut specs = Vec::new();
        for _ in 0..attr.num_of_specs {
            let header = next.cast::<Header>().read_unaligned();
            specs.push(specification(next, header)?);
            next = next.add(header.size.into());
        }
        let udata = Udata::bytes(array(private, size).unwrap_or_default(), &mut [], &mut []);
        let handle = ask(qp, |uverbs| uverbs.create_flow(get!(qp.handle), &attr, &specs, udata))?;
        set!(flow { context: get!(qp.context), handle: handle });
        Ok(())
    })
}

unsafe fn esp_action(attr: &ibv_flow_action_esp_attr) -> EspAction<'_> {
    let bytes = |start: *mut c_void, length: usize| {
        // SAFETY: each pointer in an ESP action's attributes comes with the length of its buffer.
        (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start.cast::<u8>(), length) })
    };
    let variant = |kind: u32, start, length: u16| Some((kind as u8, bytes(start, length.into())?));
    EspAction {
        attributes: bytes(attr.esp_attr, size_of::<ib_uverbs_flow_action_esp>()),
        sequence: (attr.comp_mask & IBV_FLOW_ACTION_ESP_MASK_ESN != 0).then_some(attr.esn),
        key: variant(attr.keymat_proto, attr.keymat_ptr, attr.keymat_len),
        replay: variant(attr.replay_proto, attr.replay_ptr, attr.replay_len),
        encapsulation: bytes(attr.esp_encap, size_of::<ib_uverbs_flow_action_esp_encap>()),
    }
}

pub unsafe extern "C" fn ibv_cmd_create_flow_action_esp(
    context: Handle<ibv_context>,
    attr: In<'_, ibv_flow_action_esp_attr>,
    action: Handle<verbs_flow_action>,
    chain: Chain,
) -> c_int {
    call!(ibv_cmd_create_flow_action_esp(context)).or_errno(|| {
        // SAFETY: the attributes are as ibv_create_flow_action(3) requires.
        let (context, action, esp) = (context.get()?, action.get()?, unsafe { esp_action(attr.get()?) });
        let handle = ask(context, |uverbs| chain.alone(|udata| uverbs.create_esp_action(&esp, udata)))?;
        set!(action { action.context: context.as_ptr(), handle: handle, action_type: IBV_FLOW_ACTION_ESP });
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_cmd_modify_flow_action_esp(
    action: Handle<verbs_flow_action>,
    attr: In<'_, ibv_flow_action_esp_attr>,
    chain: Chain,
) -> c_int {
    call!(ibv_cmd_modify_flow_action_esp(action)).or_errno(|| {
        // SAFETY: the attributes are as ibv_create_flow_action(3) requires.
        let (action, esp) = (action.get()?, unsafe { esp_action(attr.get()?) });
        ask(action, |uverbs| {
            chain.alone(|udata| uverbs.modify_esp_action(get!(action.handle), &esp, udata))
        })
    })
}
