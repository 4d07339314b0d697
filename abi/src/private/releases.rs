//! How the layouts differ between releases. The number of the private ABI does not tell: most
//! changes kept it.

use core::mem::offset_of;

use super::verbs_context_ops;
use crate::verbs::{ibv_port_attr, ibv_qp_ex, verbs_context};

/// What a provider of the releases `first` to `last` was built with.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub first: u32,
    pub last: u32,
    /// The number in `IBVERBS_PRIVATE_34` and `librxe-rdmav34.so`.
    pub abi: u32,
    /// The offsets in [`verbs_context_ops`] of the verbs that the row before lacks.
    pub new_ops: &'static [usize],
    /// The size of `verbs_context`.
    pub context: usize,
    /// The size of `ibv_qp_ex`, after which `verbs_qp` has its own fields.
    pub qp_ex: usize,
    /// The size of `ibv_port_attr`.
    pub port_attr: usize,
    /// Whether `verbs_sysfs_dev` has `num_ports`.
    pub has_num_ports: bool,
    /// Whether `ibv_dm` has `handle`.
    pub has_dm_handle: bool,
    /// Whether `ibv_cmd_reg_dmabuf_mr` takes a chain of attributes.
    pub dmabuf_chain: bool,
}

/// The size of a `verbs_context` that begins at this field.
macro_rules! from {
    ($field:ident) => {
        size_of::<verbs_context>() - offset_of!(verbs_context, $field)
    };
}

/// Makes each row of its changes and of the row before.
macro_rules! rows {
    (
        $oldest:expr;
        $($first:literal..=$last:literal => { $($field:ident: $value:expr),* } $(adds $($op:ident)+)?;)*
    ) => {{
        let mut row = $oldest;
        [row, $({
            let new_ops = const { &[$($(offset_of!(verbs_context_ops, $op)),+)?] };
            row = Layout { first: $first, last: $last, new_ops, $($field: $value,)* ..row };
            row
        }),*]
    }};
}

/// Every release that can be hosted. A new one widens the last row, or is one more.
///
/// Where a function's arguments changed with the ABI's number, each number has its own export.
pub static RELEASES: &[Layout] = &rows! {
    Layout {
        first: 34,
        last: 34,
        abi: 34,
        new_ops: &[],
        context: from!(query_port),
        qp_ex: offset_of!(ibv_qp_ex, wr_atomic_write),
        port_attr: offset_of!(ibv_port_attr, active_speed_ex),
        has_num_ports: false,
        has_dm_handle: false,
        dmabuf_chain: false,
    };
    35..=35 => { has_num_ports: true, has_dm_handle: true } adds import_dm unimport_dm;
    36..=43 => {} adds query_qp_data_in_order;
    44..=44 => { qp_ex: offset_of!(ibv_qp_ex, wr_flush) };
    45..=48 => { qp_ex: size_of::<ibv_qp_ex>() };
    49..=53 => { port_attr: size_of::<ibv_port_attr>() };
    54..=56 => { dmabuf_chain: true };
    57..=58 => { abi: 57 };
    59..=61 => { abi: 59, context: from!(reg_mr_ex) } adds alloc_dmah dealloc_dmah reg_mr_ex;
    62..=63 => { context: from!(dm_export_dmabuf_fd) } adds dm_export_dmabuf_fd query_port_speed;
    64..=64 => { abi: 64, context: from!(free_buf) } adds alloc_buf free_buf;
    65..=65 => { abi: 65 } adds create_comp_cntr destroy_comp_cntr inc_comp_cntr inc_err_comp_cntr
        qp_attach_comp_cntr query_comp_cntr_caps read_comp_cntr read_err_comp_cntr set_comp_cntr
        set_err_comp_cntr;
};

impl Layout {
    /// The row of `release`.
    pub fn of(release: u32) -> Option<&'static Self> {
        RELEASES.iter().find(|row| (row.first..=row.last).contains(&release))
    }

    /// Whether both have the same ABI number and the same structs, which leaves only the arguments
    /// of a function to differ.
    pub fn has_structs_of(&self, other: &Self) -> bool {
        let sizes = |it: &Self| (it.abi, it.context, it.qp_ex, it.port_attr, it.ops().count());
        sizes(self) == sizes(other)
    }

    /// For each slot of such a provider's table of verbs, its offset in [`verbs_context_ops`].
    pub fn ops(&self) -> impl Iterator<Item = usize> {
        let later = &RELEASES[RELEASES.partition_point(|row| row.first <= self.last)..];
        (0..size_of::<verbs_context_ops>())
            .step_by(size_of::<usize>())
            .filter(move |offset| !later.iter().any(|row| row.new_ops.contains(offset)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_release_has_one_row() {
        assert!(RELEASES.iter().flat_map(|row| row.first..=row.last).eq(34..=65));
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_sizes_are_those_of_the_releases_headers() {
        for (release, sizes) in [
            (34, [73, 648, 344, 52]),
            (35, [75, 648, 344, 52]),
            (43, [76, 648, 344, 52]),
            (44, [76, 648, 352, 52]),
            (48, [76, 648, 360, 52]),
            (58, [76, 648, 360, 56]),
            (59, [79, 672, 360, 56]),
            (62, [81, 680, 360, 56]),
            (64, [83, 696, 360, 56]),
            (65, [93, 696, 360, 56]),
        ] {
            let row = Layout::of(release).unwrap();
            assert_eq!(
                [row.ops().count(), row.context, row.qp_ex, row.port_attr],
                sizes,
                "{release}"
            );
        }
    }
}
