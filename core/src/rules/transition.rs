//! The QP state machine: which changes exist, and which attributes each takes.

use ibvrs_abi::verbs::*;

use crate::{Error, Result};

/// The attributes that mean anything to a QP of this kind, if the kind has rules.
fn relevant(kind: ibv_qp_type) -> Option<ibv_qp_attr_mask> {
    let common = IBV_QP_CUR_STATE
        | IBV_QP_EN_SQD_ASYNC_NOTIFY
        | IBV_QP_PKEY_INDEX
        | IBV_QP_PORT
        | IBV_QP_SQ_PSN;
    let connected = IBV_QP_ACCESS_FLAGS
        | IBV_QP_AV
        | IBV_QP_PATH_MTU
        | IBV_QP_DEST_QPN
        | IBV_QP_RQ_PSN
        | IBV_QP_ALT_PATH
        | IBV_QP_PATH_MIG_STATE;
    let reliable = IBV_QP_TIMEOUT
        | IBV_QP_RETRY_CNT
        | IBV_QP_RNR_RETRY
        | IBV_QP_MIN_RNR_TIMER
        | IBV_QP_MAX_QP_RD_ATOMIC
        | IBV_QP_MAX_DEST_RD_ATOMIC;
    match kind {
        IBV_QPT_UD => Some(common | IBV_QP_QKEY),
        IBV_QPT_UC => Some(common | connected),
        IBV_QPT_RC | IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => {
            Some((common | connected | reliable) - ignored(kind))
        }
        _ => None,
    }
}

/// Each end of an XRC connection overlooks the attributes of the other's role.
fn ignored(kind: ibv_qp_type) -> ibv_qp_attr_mask {
    match kind {
        IBV_QPT_XRC_SEND => IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        IBV_QPT_XRC_RECV => IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY,
        _ => ibv_qp_attr_mask::empty(),
    }
}

/// The required and the optional attributes of a change, for all kinds of QP together.
fn attributes(
    kind: ibv_qp_type,
    from: ibv_qp_state,
    to: ibv_qp_state,
) -> Option<(ibv_qp_attr_mask, ibv_qp_attr_mask)> {
    let none = ibv_qp_attr_mask::empty();
    let rights = IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY;
    let place = IBV_QP_PKEY_INDEX | IBV_QP_PORT | rights;
    let responder = IBV_QP_AV | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    let requester = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    let paths = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
    let running = IBV_QP_CUR_STATE | rights | paths | IBV_QP_MIN_RNR_TIMER;
    Some(match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_ERR) => return None,
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => (none, none),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (place, none),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (none, place),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (
            responder | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
            rights | IBV_QP_PKEY_INDEX | IBV_QP_ALT_PATH,
        ),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (requester | IBV_QP_SQ_PSN, running),
        (IBV_QPS_RTS | IBV_QPS_SQD, IBV_QPS_RTS) => (none, running),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (none, IBV_QP_EN_SQD_ASYNC_NOTIFY),
        (IBV_QPS_SQD, IBV_QPS_SQD) => {
            let fixed = if kind == IBV_QPT_RC { none } else { IBV_QP_PORT };
            (none, (place | responder | requester | paths) - fixed)
        }
        (IBV_QPS_SQE, IBV_QPS_RTS) => (none, IBV_QP_CUR_STATE | rights),
        _ => return None,
    })
}

/// Checks that a QP of this kind may go from the state `from` to where `attr` and `mask` say, with
/// those attributes. Returns the new state.
pub fn check_transition(
    kind: ibv_qp_type,
    from: ibv_qp_state,
    attr: &ibv_qp_attr,
    mask: ibv_qp_attr_mask,
) -> Result<ibv_qp_state> {
    let to = if mask.contains(IBV_QP_STATE) { attr.qp_state } else { from };
    let Some((required, optional)) = attributes(kind, from, to) else {
        return Err(Error::invalid(format!("a QP cannot go from {from:?} to {to:?}")));
    };
    let Some(relevant) = relevant(kind) else { return Ok(to) };
    let missing = (required & relevant) - mask;
    let forbidden = mask - ((required | optional) & relevant) - ignored(kind) - IBV_QP_STATE;
    let fault = match (missing.is_empty(), forbidden.is_empty()) {
        (true, true) => return Ok(to),
        (false, true) => format!("is missing {missing:?}"),
        (true, false) => format!("forbids {forbidden:?}"),
        (false, false) => format!("is missing {missing:?} and forbids {forbidden:?}"),
    };
    Err(Error::invalid(format!("the change of an {kind:?} from {from:?} to {to:?} {fault}")))
}

/// Returns `base` with the attributes in `mask` taken from `new`, of which nothing else is read.
pub fn merge_attributes(
    mut base: ibv_qp_attr,
    new: &ibv_qp_attr,
    mask: ibv_qp_attr_mask,
) -> ibv_qp_attr {
    macro_rules! merge {
        ($($bit:ident: $($field:ident)+,)*) => {
            $(if mask.contains($bit) { $(base.$field = new.$field;)+ })*
        };
    }
    merge! {
        IBV_QP_STATE: qp_state,
        IBV_QP_CUR_STATE: cur_qp_state,
        IBV_QP_EN_SQD_ASYNC_NOTIFY: en_sqd_async_notify,
        IBV_QP_ACCESS_FLAGS: qp_access_flags,
        IBV_QP_PKEY_INDEX: pkey_index,
        IBV_QP_PORT: port_num,
        IBV_QP_QKEY: qkey,
        IBV_QP_AV: ah_attr,
        IBV_QP_PATH_MTU: path_mtu,
        IBV_QP_TIMEOUT: timeout,
        IBV_QP_RETRY_CNT: retry_cnt,
        IBV_QP_RNR_RETRY: rnr_retry,
        IBV_QP_RQ_PSN: rq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic,
        IBV_QP_ALT_PATH: alt_ah_attr alt_pkey_index alt_port_num alt_timeout,
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer,
        IBV_QP_SQ_PSN: sq_psn,
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic,
        IBV_QP_PATH_MIG_STATE: path_mig_state,
        IBV_QP_CAP: cap,
        IBV_QP_DEST_QPN: dest_qp_num,
        IBV_QP_RATE_LIMIT: rate_limit,
    }
    base
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(kind: ibv_qp_type, from: ibv_qp_state, to: ibv_qp_state, mask: u32) -> String {
        let attr = ibv_qp_attr { qp_state: to, ..Default::default() };
        let mask = ibv_qp_attr_mask(mask) | IBV_QP_STATE;
        check_transition(kind, from, &attr, mask).unwrap_err().cause().to_owned()
    }

    #[test]
    fn missing_and_forbidden_attributes_are_named() {
        let mask = IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS;
        assert_eq!(
            cause(IBV_QPT_UD, IBV_QPS_RESET, IBV_QPS_INIT, mask.0),
            "the change of an IBV_QPT_UD from IBV_QPS_RESET to IBV_QPS_INIT is missing \
             IBV_QP_PORT | IBV_QP_QKEY and forbids IBV_QP_ACCESS_FLAGS"
        );
    }

    #[test]
    fn a_skipped_or_unknown_state_is_named() {
        assert_eq!(
            cause(IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTS, 0),
            "a QP cannot go from IBV_QPS_INIT to IBV_QPS_RTS"
        );
        assert_eq!(
            cause(IBV_QPT_RC, IBV_QPS_RTS, ibv_qp_state(99), 0),
            "a QP cannot go from IBV_QPS_RTS to 99"
        );
    }
}
