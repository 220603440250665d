#!/bin/sh
# The emulated machine's first process. It serves one shell on each virtio port.
export PATH=/bin:/sbin:/usr/bin:/usr/sbin
mkdir -p /proc /sys /dev /etc /root /home/tester /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t tmpfs tmpfs /tmp
mkdir /dev/shm
mount -t tmpfs tmpfs /dev/shm
chmod 755 /
chown 1000:1000 /home/tester
printf 'root:x:0:0::/root:/bin/sh\ntester:x:1000:1000::/home/tester:/bin/sh\n' >/etc/passwd
modprobe -a virtio_mmio virtio_console

# serve FIRST LAST HOME COMMAND...
serve() {
    ports=$(seq "$1" "$2")
    export HOME=$3
    shift 3
    cd "$HOME"
    for port in $ports; do
        # A port's file appears a moment before it can be opened.
        until [ -e /dev/vport0p$port ] && command exec 3<>/dev/vport0p$port; do sleep 1; done
        # This write waits until the host connects.
        echo >&3
        # The host sees no end of output on a port, so a last line stands for it.
        { "$@" <&3 >&3 3>&-; printf '\nshell ended: %s\n' $? >&3; } &
        exec 3>&-
    done
}
serve 1 "$PORTS" /root sh &
serve $((PORTS + 1)) $((PORTS * 2)) /home/tester become_user sh &
# Waiting also reaps orphans.
while :; do sleep 3600; done
