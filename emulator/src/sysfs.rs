//! The files by which programs find an adapter, in a folder that stands in for the root.

use std::{
    fmt::Display,
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use ibvrs_abi::kernel::write::IB_USER_VERBS_ABI_VERSION;

use crate::{Tree, sandbox::NODE, uverbs::Identity};

/// UCX looks for the PCI ids two folders above the device's.
const PCI: &str = "devices/pci0000:00/0000:00:1e.0";

fn colons(bytes: &[u8]) -> String {
    Vec::from_iter(bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))).join(":")
}

pub fn write(root: &Path, identity: &Identity) -> io::Result<()> {
    let (tree, Identity { name, driver, pci_vendor, device, .. }) = (Tree::new(root), identity);
    fs::set_permissions(root, Permissions::from_mode(0o755))?;
    tree.symlink("dev/infiniband/uverbs0", NODE)?;
    // EFA has no connections.
    if device.max_qp_rd_atom != 0 {
        tree.symlink("dev/infiniband/rdma_cm", NODE)?;
    }

    let part = device.vendor_part_id;
    let alias = format!("pci:v{pci_vendor:08X}d{part:08X}sv00000000sd00000000bc02sc07i00");
    tree.file(format_args!("{PCI}/vendor"), format_args!("{pci_vendor:#06x}"))?;
    tree.file(format_args!("{PCI}/device"), format_args!("{part:#06x}"))?;
    tree.file(format_args!("{PCI}/modalias"), alias)?;
    tree.file(format_args!("{PCI}/numa_node"), -1)?;
    tree.file(format_args!("{PCI}/current_link_speed"), "16.0 GT/s PCIe")?;
    tree.file(format_args!("{PCI}/current_link_width"), 16)?;
    tree.file(format_args!("bus/pci/drivers/{driver}/module/version"), "emulated")?;
    tree.link(format_args!("{PCI}/driver"), format_args!("bus/pci/drivers/{driver}"))?;

    let (verbs, number) = (format!("{PCI}/infiniband_verbs/uverbs0"), fs::metadata(NODE)?.rdev());
    tree.file("class/infiniband_verbs/abi_version", IB_USER_VERBS_ABI_VERSION)?;
    tree.link("class/infiniband_verbs/uverbs0", &verbs)?;
    tree.link(format_args!("{verbs}/device"), PCI)?;
    tree.file(format_args!("{verbs}/abi_version"), 1)?;
    tree.file(format_args!("{verbs}/ibdev"), name)?;
    let number = format!("{}:{}", libc::major(number), libc::minor(number));
    tree.file(format_args!("{verbs}/dev"), number)?;

    let (folder, guid) =
        (format!("{PCI}/infiniband/{name}"), colons(&device.node_guid.to_ne_bytes()));
    tree.link(format_args!("class/infiniband/{name}"), &folder)?;
    tree.link(format_args!("{folder}/device"), PCI)?;
    for (file, text) in [
        ("node_type", identity.node_type),
        ("node_guid", &guid),
        ("sys_image_guid", &colons(&device.sys_image_guid.to_ne_bytes())),
        ("node_desc", &format!("emulated {name}")),
        ("fw_ver", identity.firmware),
        // This is how our libraries know that no hardware is at stake.
        ("board_id", "ibvrs-emulator"),
    ] {
        tree.file(format_args!("{folder}/{file}"), text)?;
    }
    write_port(&tree, &format!("{folder}/ports/1"), identity)
}

fn write_port(tree: &Tree<'_>, folder: &str, identity: &Identity) -> io::Result<()> {
    let port = &identity.port;
    let file =
        |name: &dyn Display, text: &dyn Display| tree.file(format_args!("{folder}/{name}"), text);
    file(&"state", &"4: ACTIVE")?;
    file(&"phys_state", &"5: LinkUp")?;
    file(&"rate", &"100 Gb/sec (4X EDR)")?;
    file(&"lid", &format_args!("{:#x}", port.lid))?;
    file(&"sm_lid", &format_args!("{:#x}", port.sm_lid))?;
    file(&"lid_mask_count", &port.lmc)?;
    file(&"link_layer", &["Unknown", "InfiniBand", "Ethernet"][usize::from(port.link_layer)])?;
    for index in 0..port.pkey_tbl_len {
        file(&format_args!("pkeys/{index}"), &if index == 0 { "0xffff" } else { "0x0000" })?;
    }
    for index in 0..port.gid_tbl_len.cast_unsigned() {
        let is_used = index < identity.gids();
        file(
            &format_args!("gids/{index}"),
            &colons(&if is_used { identity.gid() } else { [0; 16] }),
        )?;
        let kind = if is_used && index == 1 { "RoCE v2" } else { "IB/RoCE v1" };
        file(&format_args!("gid_attrs/types/{index}"), &kind)?;
        if is_used && identity.is_ethernet() {
            file(&format_args!("gid_attrs/ndevs/{index}"), &"lo")?;
        }
    }
    Ok(())
}
