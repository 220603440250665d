# Fills the current directory from Debian: `kernel`, `musl.specs`, and in `root` what a board's image has.
#
# Arguments: SUITE ARCHITECTURE KERNEL_PACKAGE. apt keeps its own lists here, so the machine's stay as they are.
suite=$1 architecture=$2 kernel=$3
rm -rf apt root all
mkdir -p apt/lists/partial root/bin root/lib
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:-http://deb.debian.org/debian} $suite main" >apt/sources
options="-o Dir::Etc::sourcelist=$PWD/apt/sources -o Dir::Etc::sourceparts=- -o Dir::State::lists=$PWD/apt/lists
    -o Dir::State::status=/dev/null -o Dir::Cache=$PWD/apt -o Acquire::Languages=none -o APT::Sandbox::User=$(id -un)
    -o APT::Architecture=$architecture -o APT::Architectures=$architecture"
apt-get $options -qq update
image=$(apt-cache $options depends "$kernel" | sed -n 's/.*Depends: \(linux-image.*\)/\1/p')
(cd apt && apt-get $options -qq download "$image" busybox-static libc6 libgcc-s1 libstdc++6 musl musl-dev)

for package in apt/*.deb; do
    case $package in
    apt/linux-image*) dpkg-deb --fsys-tarfile "$package" | tar -x -C apt --wildcards '*/vmlinu*' '*/virtio*.ko*' ;;
    *) dpkg-deb --extract "$package" all ;;
    esac
done
cp -L apt/boot/vmlinu* kernel
find apt -name '*.ko.xz' -exec unxz {} +
find apt \( -name 'virtio_pci*.ko' -o -name virtio_console.ko \) -exec cp {} root/lib \;

cp "$(find all -path '*bin/busybox')" root/bin
ln -s busybox root/bin/sh
for name in 'ld-linux*' libc.so.6 libm.so.6 libgcc_s.so.1 libstdc++.so.6 'ld-musl*.so.1'; do
    cp -L "$(find all -name "$name" | head -n 1)" root/lib
done
# libgcc calls the C library too. Debian 12's linker crashes on the relocations of Debian 13's debug data.
sed "s,/usr/,$PWD/all/usr/,g; s,^libgcc.a.*,& -lc," "$(find all -name musl-gcc.specs)" >musl.specs
find all -name '*crt*.o' -exec llvm-strip --strip-debug {} +
# Debian 12 has it in /lib, where the linker does not look.
cp root/lib/ld-musl-*.so.1 "$(dirname "$(find all -name Scrt1.o)")/libc.so"
rm -r apt
