//! An emulated machine with BusyBox: a [`Board`], or one of aarch64 with a PMU and loadable modules, from
//! Debian's installer.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use crate::{Board, Program, cache_directory, output, wait_until};

const IMAGES: &str = "/usr/lib/debian-installer/images/12/arm64/text/debian-installer/arm64";
const AARCH64: &str = "aarch64-linux-gnu";

/// Claims the next of a user's ports and prints its socket. $1 is the first, $2 the last.
const NEXT_PORT: &str = r#"cd "$(dirname "$0")"
for port in $(seq $1 $2); do mkdir used$port 2>/dev/null && exec echo $PWD/port$port; done
echo "the emulated machine has no port left" >&2; exit 1"#;

/// Takes from the installer's files what a shell, dynamic programs and the crypto modules need.
const FROM_INSTALLER: &str = r#"cd "$0"
{
    find bin sbin usr/bin usr/sbin -lname '*busybox' -o -name 'busybox' -o -name kmod -o -lname '*kmod'
    find lib/ld-linux* lib/libgcc_s* lib/aarch64-linux-gnu lib/modules/*/modules.* lib/modules/*/kernel/crypto
    find lib/modules -name virtio_mmio.ko -o -name virtio_console.ko
} | cpio --quiet -pdm "$1/root"
"#;

const PACK: &str = r#"cd "$0/root"
printf %s "$1" >init
chmod 755 init
find . | cpio --quiet -o -H newc -R 0:0 >../initrd
"#;

/// It has `perf_event_paranoid` 3, glibc, and the users root and `tester`. It takes seconds to
/// boot and runs slowly, so one test should do several things with it.
pub struct Machine {
    qemu: Child,
    directory: TempDir,
    triple: &'static str,
    /// Connections that root and `tester` can make in one boot: a port serves one.
    ports: [usize; 2],
}

impl Machine {
    pub fn boot() -> Self {
        Self::boot_with_cpu("max,pauth-impdef=on")
    }

    /// For tests of where samples land: on a busy host, the emulated counter interrupts late,
    /// at the next system call.
    pub fn boot_without_pmu() -> Self {
        Self::boot_with_cpu("max,pauth-impdef=on,pmu=off")
    }

    fn boot_with_cpu(cpu: &str) -> Self {
        let fill = |path: &Path| {
            output(Command::new("sh").args(["-ec", FROM_INSTALLER]).args([&installer_files(), path]));
        };
        let emulator = format!("qemu-system-aarch64 -M virt -cpu {cpu} -smp 2 -m 768 -kernel {IMAGES}/linux");
        Self::start(&emulator, "console=ttyAMA0", AARCH64, [40, 40], fill)
    }

    /// It has few ports, since each takes half a megabyte of its memory.
    pub fn boot_board(board: Board) -> Self {
        let fill = |path: &Path| drop(output(Command::new("cp").arg("-a").arg(board.sysroot()).arg(path)));
        let (emulator, console) = board.emulator();
        let emulator = format!("{emulator} -m 128 -kernel {}", board.files().join("kernel").display());
        Self::start(&emulator, &format!("console={console} BOARD=1"), board.triple(), [32, 4], fill)
    }

    /// `fill` puts the files in `root`, in the directory that it is given.
    fn start(
        emulator: &str,
        arguments: &str,
        triple: &'static str,
        ports: [usize; 2],
        fill: impl FnOnce(&Path),
    ) -> Self {
        let directory = TempDir::with_prefix("farprof-machine-").unwrap();
        let (path, all_ports) = (directory.path(), ports[0] + ports[1]);
        // A port takes an eighth as much memory on PCI, but a controller there loses messages if it has many.
        let (controller, group) = if triple == AARCH64 { ("device", all_ports) } else { ("pci", 6) };
        fs::create_dir_all(path.join("root/bin")).unwrap();
        fs::write(path.join("next-port"), NEXT_PORT).unwrap();
        fs::write(path.join("become_user.c"), include_str!("become_user.c")).unwrap();
        Program::new(path.join("become_user.c")).cross(triple).build_in(&path.join("root/bin"));
        fill(path);
        output(Command::new("sh").args(["-ec", PACK]).arg(path).arg(include_str!("init.sh")));

        let options = format!(
            "{emulator} -nic none -display none -monitor none -no-reboot -serial file:console -initrd initrd"
        );
        // The machine ends when this process closes the shell's stdin, however this process ends.
        let mut qemu = Command::new("sh");
        qemu.args(["-c", r#""$@" & read -r _; kill $!; wait"#, "sh"]).args(options.split(' ')).arg("-append");
        qemu.arg(format!(
            "{arguments} quiet panic=-1 cryptomgr.notests ROOT_PORTS={} PORTS={all_ports} GROUP={group}",
            ports[0]
        ));
        for port in 1..=all_ports {
            let (bus, number) = ((port - 1) / group, (port - 1) % group + 1);
            if number == 1 {
                qemu.args([
                    "-device",
                    &format!("virtio-serial-{controller},id=c{bus},max_ports={}", group + 1),
                ]);
            }
            qemu.args(["-chardev", &format!("socket,id=p{port},path=port{port},server=on,wait=off")]);
            qemu.args(["-device", &format!("virtserialport,bus=c{bus}.0,chardev=p{port},nr={number}")]);
        }
        let qemu = qemu.current_dir(path).stdin(Stdio::piped()).process_group(0).spawn().unwrap();
        let machine = Self { qemu, directory, triple, ports };
        let last_port = machine.directory.path().join(format!("port{all_ports}"));
        wait_until("QEMU has started", || last_port.exists());
        machine.run("true");
        machine
    }

    /// The `--target` that logs in as root.
    pub fn root_target(&self) -> String {
        self.target(1, self.ports[0])
    }

    /// The `--target` that logs in as `tester`.
    pub fn user_target(&self) -> String {
        self.target(self.ports[0] + 1, self.ports[0] + self.ports[1])
    }

    fn target(&self, first_port: usize, last_port: usize) -> String {
        let directory = self.directory.path().display();
        format!(
            "exec:sh -c 'exec socat -t0.2 - UNIX-CONNECT:$(sh {directory}/next-port {first_port} {last_port})'"
        )
    }

    /// Gives the aarch64 machine the C libraries of 32-bit Arm.
    pub fn add_32_bit_libraries(&self) {
        for name in ["ld-linux-armhf.so.3", "ld-musl-armhf.so.1", "libc.so.6"] {
            let directory = if name.starts_with("ld-") { "/lib" } else { "/lib/arm-linux-gnueabihf" };
            self.write(
                &format!("{directory}/{name}"),
                fs::read(Board::Armv7.sysroot().join("lib").join(name)).unwrap(),
            );
        }
    }

    /// Runs a script that must succeed, as root, and returns what it printed on both streams.
    /// A background job must redirect them. `become_user COMMAND` runs as `tester`.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.run_with_input(script, &[])
    }

    /// Creates an executable file. Its path is absolute, and has no spaces or quotes.
    #[track_caller]
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let (contents, script) = (contents.as_ref(), format!("mkdir -p $(dirname {path})"));
        let length = contents.len();
        self.run_with_input(&format!("{script}; head -c {length} >{path}; chmod 755 {path}"), contents);
    }

    /// Cross-compiles a C or C++ program, puts it in /opt, and returns its path there.
    #[track_caller]
    pub fn install(&self, program: &Program) -> String {
        let built = program.clone().cross(self.triple).build_in(self.directory.path());
        let path = format!("/opt/{}", built.file_name().unwrap().display());
        self.write(&path, fs::read(built).unwrap());
        path
    }

    /// Loads a module of kernel/crypto, such as `algif_skcipher` or `serpent_generic`, and those it needs.
    #[track_caller]
    pub fn load_module(&self, name: &str) {
        self.run(&format!("modprobe {name}"));
    }

    /// The kernel's messages, and the stderr of every connection.
    pub fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.path().join("console")).unwrap_or_default()).into()
    }

    #[track_caller]
    fn run_with_input(&self, script: &str, input: &[u8]) -> String {
        let next_port = self.directory.path().join("next-port");
        let socket = output(Command::new("sh").arg(next_port).args(["1", &self.ports[0].to_string()]));
        let mut port = &UnixStream::connect(socket.trim_end()).unwrap();
        port.set_read_timeout(Some(Duration::from_secs(180))).unwrap();
        write!(port, "{{ exec 2>&1; set -e; echo ready\n{script}\nexit; }}\n").unwrap();
        let (mut printed, mut ready) = (String::new(), false);
        for line in BufReader::new(port).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            if let Some(status) = line.strip_prefix("shell ended: ") {
                assert!(status == "0", "`{script}` ended with status {status}\n{printed}{}", self.console());
                printed.pop();
                return printed;
            } else if ready {
                printed.extend([&line, "\n"]);
            } else if line == "ready" {
                // Only now has the shell stopped reading ahead.
                ready = true;
                port.write_all(input).unwrap();
            }
        }
        panic!("the emulated machine did not finish `{script}`\n{printed}{}", self.console());
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // Waiting closes the stdin first.
        let _ = self.qemu.wait();
    }
}

/// The installer's initrd, unpacked once for each version of it.
fn installer_files() -> PathBuf {
    let initrd = Path::new(IMAGES).join("initrd.gz");
    let size = fs::metadata(&initrd).expect("Debian's arm64 installer: run `cargo xtask setup`").len();
    let unpacked = cache_directory().join(format!("installer-{size}"));
    fs::create_dir_all(&unpacked).unwrap();
    let lock = File::create(unpacked.join("lock")).unwrap();
    lock.lock().unwrap();
    let unpack = r#"[ -e done ] || { gunzip <"$0" | cpio --quiet -idu '*bin/*' '*lib/*'; touch done; }"#;
    output(Command::new("sh").args(["-ec", unpack]).arg(initrd).current_dir(&unpacked));
    unpacked
}
