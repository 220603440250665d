//! What the machine is made of, as /sys and /proc tell it.

use std::path::Path;

use farprof_sys::procfs::{entries, field, name_of, read_text};

const PCI_VENDORS: [(&str, &str); 6] = [
    ("0x10de", "NVIDIA"),
    ("0x1002", "AMD"),
    ("0x8086", "Intel"),
    ("0x1a03", "ASPEED"),
    ("0x102b", "Matrox"),
    ("0x1af4", "virtio"),
];

#[cfg(target_arch = "x86_64")]
fn hypervisor_signature() -> Option<String> {
    use std::arch::x86_64::__cpuid;
    if __cpuid(1).ecx >> 31 == 0 {
        return None;
    }
    let leaf = __cpuid(0x4000_0000);
    let signature = [leaf.ebx, leaf.ecx, leaf.edx].map(u32::to_le_bytes).concat();
    let name = match String::from_utf8_lossy(&signature).trim_matches(['\0', ' ']) {
        "KVMKVMKVM" | "Linux KVM Hv" => "KVM",
        "TCGTCGTCGTCG" => "QEMU",
        "Microsoft Hv" => "Hyper-V",
        "VMwareVMware" => "VMware",
        "XenVMMXenVMM" => "Xen",
        "VBoxVBoxVBox" => "VirtualBox",
        other => return Some(other.to_owned()),
    };
    Some(name.to_owned())
}

/// The others have no instruction that names a hypervisor, so this goes by the firmware's words.
#[cfg(not(target_arch = "x86_64"))]
fn hypervisor_signature() -> Option<String> {
    let files =
        ["/sys/class/dmi/id/sys_vendor", "/sys/class/dmi/id/product_name", "/proc/device-tree/compatible"];
    let words: String = files.iter().filter_map(read_text).collect();
    let signs = [
        ("QEMU", "QEMU"),
        ("dummy-virt", "QEMU or KVM"),
        ("riscv-virtio", "QEMU or KVM"),
        ("KVM", "KVM"),
        ("VMware", "VMware"),
        ("Virtual Machine", "Hyper-V"),
        ("Google Compute", "Google Compute Engine"),
        ("Amazon EC2", "Amazon Nitro"),
        ("Apple Virtualization", "Apple"),
    ];
    signs
        .iter()
        .find(|(sign, _)| words.contains(sign) && !words.contains(".metal"))
        .map(|(_, name)| (*name).to_owned())
}

pub fn hypervisor() -> Option<String> {
    hypervisor_signature().or_else(|| read_text("/sys/hypervisor/type"))
}

pub fn container() -> Option<String> {
    let signs = [
        ("/var/run/secrets/kubernetes.io", "Kubernetes"),
        ("/.dockerenv", "Docker"),
        ("/run/.containerenv", "Podman"),
    ];
    let by_file = signs.iter().find(|(path, _)| Path::new(path).exists()).map(|(_, name)| (*name).to_owned());
    by_file.or_else(|| read_text("/run/systemd/container"))
}

pub fn numa_nodes() -> Vec<String> {
    entries("/sys/devices/system/node").iter().filter_map(|node| read_text(node.join("cpulist"))).collect()
}

pub fn pmus() -> Vec<String> {
    let mut names: Vec<_> = entries("/sys/bus/event_source/devices").iter().map(|pmu| name_of(pmu)).collect();
    names.sort();
    names
}

/// Display controllers on the PCI bus, and the GPUs of systems on a chip.
pub fn gpus() -> Vec<String> {
    let driver = |device: &Path| Some(name_of(&device.join("driver").read_link().ok()?));
    let on_pci = entries("/sys/bus/pci/devices").into_iter().filter_map(|device| {
        read_text(device.join("class")).filter(|class| class.starts_with("0x03"))?;
        let (address, vendor) = (name_of(&device), read_text(device.join("vendor"))?);
        let vendor = PCI_VENDORS.iter().find(|(id, _)| *id == vendor).map_or(&*vendor, |(_, name)| name);
        let nvidia = read_text(format!("/proc/driver/nvidia/gpus/{address}/information")).unwrap_or_default();
        let model = match field(&nvidia, "Model") {
            Some(model) => model.to_owned(),
            None => format!("{vendor} device {}", read_text(device.join("device"))?),
        };
        Some(format!("{model} at {address} (driver: {})", driver(&device).as_deref().unwrap_or("none")))
    });
    let render_nodes =
        entries("/sys/class/drm").into_iter().filter(|node| name_of(node).starts_with("renderD"));
    let on_chip =
        render_nodes.map(|node| node.join("device")).filter(|device| !device.join("class").exists());
    on_pci.chain(on_chip.filter_map(|device| driver(&device))).collect()
}
