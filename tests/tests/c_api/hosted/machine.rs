//! A made-up machine, in namespaces of its own. Its adapters are only files in sysfs, which is enough
//! for the real providers to claim and list them.

use std::fmt::Write;
use std::process::Command;

use ibvrs_tests::{Library, Refusal, Release, ibvrs};
use tempfile::TempDir;

/// Each adapter's name, PCI vendor and device, and driver ABI.
pub const ADAPTERS: [(&str, u16, u16, u32); 6] = [
    ("bnxt_re0", 0x14e4, 0x1605, 1),
    ("efa_0", 0x1d0f, 0xefa0, 1),
    ("hns_0", 0x19e5, 0xa222, 1),
    ("irdma0", 0x8086, 0x1592, 5),
    ("mlx4_0", 0x15b3, 0x6340, 4),
    ("mlx5_0", 0x15b3, 0x1011, 1),
];

/// What scripts can use, besides `ibvrs`, `$lib`, `$sources` and the prefix `$rNN` of each release.
const PREAMBLE: &str = r#"
    mount -t tmpfs machine "$HOME"; cd "$HOME"
    mkdir -p dev/infiniband dev/shm sys/class/infiniband_verbs
    touch dev/null; mount --bind /dev/null dev/null; mount --rbind dev /dev
    echo 6 >sys/class/infiniband_verbs/abi_version
    export SYSFS_PATH=$HOME/sys

    plug() {
        local verbs=sys/class/infiniband_verbs/uverbs$1 device=sys/class/infiniband/$2
        mkdir -p $verbs $device/device; touch /dev/infiniband/uverbs$1
        echo $2 >$verbs/ibdev; echo 231:$1 >$verbs/dev; echo $4 >$verbs/abi_version
        echo 0:0:0:1 >$device/node_guid; echo 1: CA >$device/node_type
        echo $3 >$device/device/modalias
    }
    # Lets the script change these folders.
    own() {
        for folder; do
            layer=$(mktemp -d -p "$HOME"); mkdir $layer/{upper,work}
            mount -t overlay -o lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work own $folder
        done
    }
    # Prints the names in the list of devices, on whichever library the command leads to.
    names() { "$@" ibv_devices | awk 'NR > 2 { print $1 }' | sort | xargs; }
    on_ours() { LD_LIBRARY_PATH=$ours${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "$@"; }
    list() { names on_ours; }
"#;

/// What a script printed, less the last newlines.
#[derive(Debug)]
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Printed {
    /// Asserts this output, and nothing on standard error.
    #[track_caller]
    pub fn is(&self, stdout: &str) {
        assert_eq!((&*self.stdout, &*self.stderr), (stdout, ""));
    }

    /// Asserts this output, and one line on standard error that has all the `words`.
    #[track_caller]
    pub fn is_explained(&self, stdout: &str, words: &[&str]) {
        assert_eq!((&*self.stdout, self.stderr.lines().count()), (stdout, 1), "{self:#?}");
        assert!(words.iter().all(|it| self.stderr.contains(it)), "{words:?} {self:#?}");
    }
}

/// Runs a bash script, which must succeed, on a machine with those of [`ADAPTERS`] that are named.
#[track_caller]
pub fn on_machine(adapters: &[&str], script: &str) -> Printed {
    let mut plugs = String::new();
    for (index, (name, vendor, device, abi)) in ADAPTERS.iter().enumerate() {
        if adapters.contains(name) {
            writeln!(plugs, "plug {index} {name} pci:v{vendor:08X}d{device:08X}sv0 {abi}").unwrap();
        }
    }
    let home = TempDir::new().unwrap();
    let prefix = |number| (format!("r{number}"), Release::new(number).tool(".."));
    let mut command = Command::new("timeout");
    command
        .args("60 unshare --map-root-user --mount bash -eo pipefail -c".split(' '))
        .arg([PREAMBLE, &plugs, script].concat())
        .env_clear()
        .envs([44, 53, 56, 57, 59, 63, 64, 65].map(prefix))
        .env("PATH", format!("{}:/usr/bin:/bin", ibvrs().parent().unwrap().display()))
        .env("HOME", home.path())
        .env("ours", Library::Ours.folder().unwrap())
        .env("lib", format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH))
        .env("sources", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c_api/hosted"));
    Refusal::Netlink.impose();
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).trim_end().to_owned());
    assert!(output.status.success(), "{}\n{stdout}\n{stderr}", output.status);
    Printed { stdout, stderr }
}
