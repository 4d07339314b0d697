//! The `infiniband_verbs` class in sysfs.

use std::{
    error::Error,
    fs, io,
    path::{Path, PathBuf},
};

use ibvrs_abi::{
    kernel::{ioctl::RDMA_DRIVER_UNKNOWN, write::IB_USER_VERBS_ABI_VERSION},
    verbs::{IBV_NODE_UNKNOWN, ibv_node_type},
};
use ibvrs_uverbs::{Node, read_attribute};

use super::{Unusable, node_type};

pub(super) fn device_folder(root: &Path, name: &str) -> PathBuf {
    root.join("class/infiniband").join(name)
}

/// The type of the device whose folder in sysfs this is. The file holds text such as `4: RNIC`.
pub fn read_node_type(device: &Path) -> ibv_node_type {
    let text = read_attribute(device.join("node_type")).unwrap_or_default();
    text.split(':')
        .next()
        .and_then(|number| number.parse().ok())
        .map_or(IBV_NODE_UNKNOWN, node_type)
}

/// Whether an entry of the class is one that `ibvrs run` shows for shm0, which the kernel does not have.
pub fn is_shms(entry: &Path) -> bool {
    read_attribute(entry.join("device/modalias")).is_ok_and(|it| it == ibvrs_shm::MODALIAS)
}

/// A path that leads to the machine's own file, also under the view of `ibvrs run`.
pub fn past_the_view(path: &Path) -> PathBuf {
    path.strip_prefix("/").map_or(path.to_owned(), |path| Path::new("/..").join(path))
}

/// The kernel's devices in the order of their numbers, or `None` if the class does not exist.
pub(super) fn list(root: &Path) -> io::Result<Option<Vec<Result<Node, Unusable>>>> {
    let class = root.join("class/infiniband_verbs");
    let entries = match fs::read_dir(&class) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        entries => entries?,
    };
    let mut files: Vec<String> = entries
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .filter(|name| name.starts_with("uverbs") && !is_shms(&class.join(name)))
        .collect();
    files.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    let describe = |file: String| {
        let name = read_attribute(class.join(&file).join("ibdev")).unwrap_or_else(|_| file.clone());
        node(root, &class, &file, &name).map_err(|why| Unusable { name, reason: why.to_string() })
    };
    Ok(Some(files.into_iter().map(describe).collect()))
}

fn node(root: &Path, class: &Path, file: &str, name: &str) -> Result<Node, Box<dyn Error>> {
    fn read<T>(path: PathBuf, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, String> {
        let text = read_attribute(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        parse(&text).ok_or_else(|| format!("{} holds an unexpected {text:?}", path.display()))
    }

    let (sysfs, folder) = (device_folder(root, name), class.join(file));
    read(class.join("abi_version"), |text| {
        (text.parse() == Ok(IB_USER_VERBS_ABI_VERSION)).then_some(())
    })?;
    Ok(Node {
        name: name.to_owned(),
        file_name: file.to_owned(),
        number: read(folder.join("dev"), |text| {
            let (major, minor) = text.split_once(':')?;
            Some(libc::makedev(major.parse().ok()?, minor.parse().ok()?))
        })?,
        index: None,
        created: Some(sysfs.metadata()?.modified()?),
        driver: RDMA_DRIVER_UNKNOWN,
        // A device can be used without these three, so sysfs need not show them.
        abi: read(folder.join("abi_version"), |text| text.parse().ok()).unwrap_or(0),
        guid: read(sysfs.join("node_guid"), |text| {
            u64::from_str_radix(&text.replace(':', ""), 16).ok()
        })
        .unwrap_or(0),
        kind: read_node_type(&sysfs),
        ports: None,
        sysfs,
    })
}

#[cfg(test)]
mod tests {
    use ibvrs_abi::verbs::IBV_NODE_RNIC;

    use super::*;

    fn add(root: &Path, file: &str, name: &str, dev: &str) {
        for (path, text) in [
            ("infiniband_verbs/abi_version".to_owned(), "6"),
            (format!("infiniband_verbs/{file}/ibdev"), name),
            (format!("infiniband_verbs/{file}/dev"), dev),
            (format!("infiniband_verbs/{file}/abi_version"), "1"),
            (format!("infiniband/{name}/node_guid"), "0002:c903:0001:2345"),
            (format!("infiniband/{name}/node_type"), "4: RNIC"),
        ] {
            let path = root.join("class").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
    }

    #[test]
    fn a_device_that_sysfs_describes_in_part_is_listed() {
        let root = tempfile::tempdir().unwrap();
        add(root.path(), "uverbs0", "odd0", "231:192");
        let folder = device_folder(root.path(), "odd0");
        fs::remove_file(folder.join("node_guid")).unwrap();
        fs::write(folder.join("node_type"), "9: <unknown>\n").unwrap();
        let node = list(root.path()).unwrap().unwrap().remove(0).unwrap();
        assert_eq!((node.guid, node.kind), (0, IBV_NODE_UNKNOWN));
    }

    #[test]
    fn a_broken_device_hides_no_other() {
        let root = tempfile::tempdir().unwrap();
        assert!(list(root.path()).unwrap().is_none());
        add(root.path(), "uverbs10", "siw1", "231:202");
        add(root.path(), "uverbs0", "bad0", "nonsense");
        add(root.path(), "uverbs2", "siw0", "231:194");

        let [bad, first, second] = &list(root.path()).unwrap().unwrap()[..] else {
            panic!("not three")
        };
        let (bad, first) = (bad.as_ref().unwrap_err(), first.as_ref().unwrap());
        assert_eq!(bad.name, "bad0");
        assert!(bad.reason.ends_with("uverbs0/dev holds an unexpected \"nonsense\""), "{bad:?}");
        assert_eq!((&*first.name, first.number), ("siw0", libc::makedev(231, 194)));
        assert_eq!((first.guid, first.kind), (0x0002_c903_0001_2345, IBV_NODE_RNIC));
        assert_eq!(second.as_ref().unwrap().file_name, "uverbs10");
    }
}
