//! sysfs trees for tests, with the files that the kernel's drivers make for these processors.

use tempfile::TempDir;

use super::PerfCapabilities;
use super::catalog::Catalog;
use super::pmu::Pmus;

const RAPL: [(&str, &str); 7] = [
    ("power/type", "23"),
    ("power/cpumask", "0,28"),
    ("power/format/event", "config:0-7"),
    ("power/events/energy-pkg", "event=0x02"),
    ("power/events/energy-pkg.scale", "2.3283064365386962890625e-10"),
    ("power/events/energy-pkg.unit", "Joules"),
    ("power/events/energy-cores", "event=0x01"),
];

pub fn tree(files: &[(&str, &str)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    }
    root
}

/// For root, on a machine with these PMUs.
pub fn catalog(tree: &TempDir) -> Catalog {
    let capabilities = PerfCapabilities {
        kernel: true,
        counts_losses: false,
        build_ids: false,
        monotonic_clock: false,
        mmap2: true,
    };
    Catalog { pmus: Pmus::read(tree.path()), capabilities, tracepoints: || None }
}

/// With two packages and SMT. `needs-mask` stands for the events that take a parameter.
pub fn skylake() -> TempDir {
    let core = [
        ("cpu/type", "4"),
        ("cpu/format/event", "config:0-7"),
        ("cpu/format/umask", "config:8-15"),
        ("cpu/format/any", "config:21"),
        ("cpu/format/inv", "config:23"),
        ("cpu/format/cmask", "config:24-31"),
        ("cpu/format/ldlat", "config1:0-15"),
        ("cpu/events/mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
        ("cpu/events/needs-mask", "event=0x1,umask=?"),
        ("cpu/events/topdown-total-slots", "event=0x3c,umask=0x0,any=1"),
        ("cpu/events/topdown-total-slots.scale", "2"),
        ("cpu/events/topdown-slots-issued", "event=0xe,umask=0x1"),
        ("cpu/events/topdown-slots-retired", "event=0xc2,umask=0x2"),
        ("cpu/events/topdown-fetch-bubbles", "event=0x9c,umask=0x1"),
        ("cpu/events/topdown-recovery-bubbles", "event=0xd,umask=0x3,cmask=1,any=1"),
        ("cpu/events/topdown-recovery-bubbles.scale", "2"),
    ];
    tree(&[&core[..], &RAPL].concat())
}

pub fn alder_lake() -> TempDir {
    tree(&[
        ("cpu_core/type", "4"),
        ("cpu_core/cpus", "0-3"),
        ("cpu_core/format/event", "config:0-7"),
        ("cpu_core/format/umask", "config:8-15"),
        ("cpu_core/events/slots", "event=0x00,umask=0x4"),
        ("cpu_core/events/topdown-retiring", "event=0x00,umask=0x80"),
        ("cpu_core/events/topdown-bad-spec", "event=0x00,umask=0x81"),
        ("cpu_core/events/topdown-fe-bound", "event=0x00,umask=0x82"),
        ("cpu_core/events/topdown-be-bound", "event=0x00,umask=0x83"),
        ("cpu_atom/type", "10"),
        ("cpu_atom/cpus", "4-5"),
        ("cpu_atom/format/event", "config:0-7"),
        ("cpu_atom/format/umask", "config:8-15"),
        ("cpu_atom/events/topdown-retiring", "event=0xc2,umask=0x0"),
        ("cpu_atom/events/topdown-bad-spec", "event=0x73,umask=0x0"),
        ("cpu_atom/events/topdown-fe-bound", "event=0x71,umask=0x0"),
        ("cpu_atom/events/topdown-be-bound", "event=0x74,umask=0x0"),
    ])
}
