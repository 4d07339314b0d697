//! The `infiniband_verbs` class in sysfs.

use std::{
    error::Error,
    fs, io,
    path::{Path, PathBuf},
};

use ibvrs_abi::{
    kernel::{ioctl::RDMA_DRIVER_UNKNOWN, write::IB_USER_VERBS_ABI_VERSION},
    verbs::ibv_node_type,
};
use ibvrs_uverbs::{Node, read_attribute};

use super::Unusable;

pub(super) fn device_folder(root: &Path, name: &str) -> PathBuf {
    root.join("class/infiniband").join(name)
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
        .filter(|name| name.starts_with("uverbs"))
        .collect();
    files.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    let describe = |file: String| {
        let name = read_attribute(class.join(&file).join("ibdev")).unwrap_or_else(|_| file.clone());
        node(root, &class, &file, &name).map_err(|why| Unusable { name, reason: why.to_string() })
    };
    Ok(Some(files.into_iter().map(describe).collect()))
}

/// The device called `name`.
pub(super) fn find(root: &Path, name: &str) -> Option<Result<Node, Unusable>> {
    list(root).ok()??.into_iter().find(|found| match found {
        Ok(node) => node.name == name,
        Err(unusable) => unusable.name == name,
    })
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
        abi: read(folder.join("abi_version"), |text| text.parse().ok())?,
        guid: read(sysfs.join("node_guid"), |text| {
            u64::from_str_radix(&text.replace(':', ""), 16).ok()
        })?,
        kind: read(sysfs.join("node_type"), |text| {
            text.split(':').next()?.parse().ok().map(ibv_node_type)
        })?,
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
