#!/bin/sh
# The emulated machine's first process. It serves one shell on each virtio port.
export PATH=/bin:/sbin:/usr/bin:/usr/sbin
[ -z "$BOARD" ] || /bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /etc /root /home/tester /opt /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
chmod 755 /
chown 1000:1000 /home/tester
printf 'root:x:0:0::/root:/bin/sh\ntester:x:1000:1000::/home/tester:/bin/sh\n' >/etc/passwd
if [ -n "$BOARD" ]; then
    for module in /lib/virtio_pci_*.ko /lib/virtio_pci.ko /lib/virtio_console.ko; do
        [ ! -e "$module" ] || insmod "$module"
    done
    mount -t tmpfs -o size=8m tmpfs /tmp
    # For the tests' programs.
    mount -t tmpfs tmpfs /opt
    mount -o remount,ro /
else
    modprobe -a virtio_mmio virtio_console
    mkdir /dev/shm
    mount -t tmpfs tmpfs /tmp
    mount -t tmpfs tmpfs /dev/shm
fi

# serve FIRST LAST HOME COMMAND...
serve() {
    ports=$(seq "$1" "$2")
    export HOME=$3
    shift 3
    cd "$HOME"
    for port in $ports; do
        # A port's file appears a moment before it can be opened.
        file=/dev/vport$(((port - 1) / GROUP))p$(((port - 1) % GROUP + 1))
        until [ -e $file ] && command exec 3<>$file; do sleep 1; done
        # This write waits until the host connects.
        echo >&3
        # The host sees no end of output on a port, so a last line stands for it.
        { "$@" <&3 >&3 3>&-; printf '\nshell ended: %s\n' $? >&3; } &
        exec 3>&-
    done
}
serve 1 "$ROOT_PORTS" /root sh &
serve $((ROOT_PORTS + 1)) "$PORTS" /home/tester become_user sh &
# Waiting also reaps orphans.
while :; do sleep 3600; done
