//! Flow steering.

use ibvrs_abi::{
    kernel::{ioctl::*, write::*},
    verbs::*,
};
use ibvrs_core::{Errno, convert};
use zerocopy::IntoBytes;

use super::Destroy;
use crate::{Udata, Uverbs, transport::Method};

/// One layer that a flow matches, or one thing that it does.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum FlowSpec<'a> {
    /// The two filters have one length. Each is padded to whole words.
    Match { kind: ibv_flow_spec_type, value: &'a [u8], mask: &'a [u8] },
    /// `operand` is a tag, or the handle of an action or of counters.
    Action { kind: ibv_flow_spec_type, operand: Option<u32> },
}

impl FlowSpec<'_> {
    fn encode(&self, out: &mut Vec<u8>) {
        let (kind, parts) = match self {
            Self::Match { kind, value, mask } => (kind, [*value, *mask]),
            Self::Action { kind, operand: Some(operand) } => (kind, [operand.as_bytes(), &[0; 4]]),
            Self::Action { kind, operand: None } => (kind, [&[][..]; 2]),
        };
        let part_size = parts[0].len().next_multiple_of(4);
        let size = (size_of::<ib_uverbs_flow_spec_hdr>() + 2 * part_size) as u16;
        out.extend(ib_uverbs_flow_spec_hdr { spec_type: kind.0, size, reserved: 0 }.as_bytes());
        for part in parts {
            out.extend(part);
            out.resize(out.len() + part_size - part.len(), 0);
        }
    }
}

/// The settings of an IPsec action. The key and the replay window each have a kind.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct EspAction<'a> {
    pub attributes: Option<&'a [u8]>,
    pub sequence: Option<u32>,
    pub key: Option<(u8, &'a [u8])>,
    pub replay: Option<(u8, &'a [u8])>,
    pub encapsulation: Option<&'a [u8]>,
}

impl<'a> EspAction<'a> {
    fn add_to(&self, method: &mut Method<'a, 8>) {
        if let Some(sequence) = self.sequence {
            method.value(UVERBS_ATTR_FLOW_ACTION_ESP_ESN, sequence);
        }
        for (id, part) in [
            (UVERBS_ATTR_FLOW_ACTION_ESP_KEYMAT, self.key),
            (UVERBS_ATTR_FLOW_ACTION_ESP_REPLAY, self.replay),
            (UVERBS_ATTR_FLOW_ACTION_ESP_ENCAP, self.encapsulation.map(|bytes| (0, bytes))),
            (UVERBS_ATTR_FLOW_ACTION_ESP_ATTRS, self.attributes.map(|bytes| (0, bytes))),
        ] {
            if let Some((kind, bytes)) = part {
                method.variant(id, kind, bytes);
            }
        }
    }
}

impl Uverbs {
    /// `EX_CREATE_FLOW`, with `attr.num_of_specs` specifications. Returns the handle.
    pub fn create_flow(
        &self,
        qp: u32,
        attr: &ibv_flow_attr,
        specs: &[FlowSpec<'_>],
        udata: Udata<'_>,
    ) -> Result<u32, Errno> {
        let mut encoded = Vec::new();
        specs.iter().for_each(|spec| spec.encode(&mut encoded));
        let head = convert!(attr => ib_uverbs_create_flow {
            flow_type, priority, num_of_specs, port, flags;
            qp_handle: qp,
            size: encoded.len().try_into().map_err(|_| Errno::EINVAL)?,
        });
        let request = [head.as_bytes(), &encoded].concat();
        self.extended(IB_USER_VERBS_EX_CMD_CREATE_FLOW, &request[..], udata)
            .map(|reply: ib_uverbs_create_flow_resp| reply.flow_handle)
    }

    /// `FLOW_DESTROY`.
    pub fn destroy_flow(&self, flow_handle: u32) -> Result<(), Errno> {
        let ids = Destroy {
            object: UVERBS_OBJECT_FLOW,
            method: UVERBS_METHOD_FLOW_DESTROY,
            handle_attribute: UVERBS_ATTR_DESTROY_FLOW_HANDLE,
            reply_attribute: None,
            command: IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_DESTROY_FLOW,
        };
        self.destroy(ids, flow_handle, &ib_uverbs_destroy_flow { comp_mask: 0, flow_handle })
    }

    /// `FLOW_ACTION_ESP_CREATE`. Returns the handle.
    pub fn create_esp_action(
        &self,
        esp: &EspAction<'_>,
        mut udata: Udata<'_>,
    ) -> Result<u32, Errno> {
        let mut method =
            Method::new(UVERBS_OBJECT_FLOW_ACTION, UVERBS_METHOD_FLOW_ACTION_ESP_CREATE);
        esp.add_to(method.creates(UVERBS_ATTR_CREATE_FLOW_ACTION_ESP_HANDLE));
        self.method(method.udata(&mut udata))?;
        Ok(method.created())
    }

    /// `FLOW_ACTION_ESP_MODIFY`.
    pub fn modify_esp_action(
        &self,
        action: u32,
        esp: &EspAction<'_>,
        mut udata: Udata<'_>,
    ) -> Result<(), Errno> {
        let mut method =
            Method::new(UVERBS_OBJECT_FLOW_ACTION, UVERBS_METHOD_FLOW_ACTION_ESP_MODIFY);
        esp.add_to(method.handle(UVERBS_ATTR_MODIFY_FLOW_ACTION_ESP_HANDLE, action));
        self.method(method.udata(&mut udata))
    }

    /// `FLOW_ACTION_DESTROY`.
    pub fn destroy_flow_action(&self, action: u32) -> Result<(), Errno> {
        let (object, method) = (UVERBS_OBJECT_FLOW_ACTION, UVERBS_METHOD_FLOW_ACTION_DESTROY);
        self.release(object, method, UVERBS_ATTR_DESTROY_FLOW_ACTION_HANDLE, action)
    }
}
