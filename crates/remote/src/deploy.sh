# Finds or installs the agent, and becomes it. Follows greet.sh, and needs only what BusyBox has.
#
# Arguments: MARKER INSTALL_DIR AGENT_PATH, then ARCHITECTURE NAME SIZE CHECKSUM for each agent.
# Replies:
#   skipped DIR: WHY     that directory will not do
#   send UNPACKER        send a length on a line, then the agent, and no more: `head` reads ahead
#   stored BYTES         once a second during an upload
#   nowhere              no directory will do
#   not-runnable         AGENT_PATH cannot be run
#   other-build          AGENT_PATH is not the host's agent
#   start                the next byte is the agent's

private() {
    [ -O "$dir" ] && case $(ls -ld "$dir") in drwx--[-S]---*) ;; *) false ;; esac
}
whole() {
    [ -f "$1" ] && [ $(wc -c <"$1") = "$size" ]
}
start() {
    printf %s "$1"
    exit
}
skip() {
    say skipped "$dir: ${1##*: }"
}
use_cached() {
    dir=$1/farprof-$user
    private && whole "$dir/$name" && "$dir/$name" install "$checksum" "$name" >&2 && start "$dir/$name"
}
take() {
    if [ "$(echo ab | head -c 1 2>&1)" = a ]; then head -c "$1"; else dd bs=1 count="$1" 2>/dev/null; fi
}
report_progress() {
    trap 'kill $!; exit' TERM
    while sleep 1 3>&- & wait $! && [ -f "$part" ]; do say stored $(wc -c <"$part"); done
}
make_room() {
    set -- $(df -Pk "$dir" 2>/dev/null | tail -n 1)
    if [ "$4" -le $((size / 1024 + 512)) ] 2>/dev/null; then rm -f "$dir"/agent-*; fi
}
receive() {
    make_room
    for unpack in xzcat gunzip cat; do command -v $unpack >/dev/null && break; done
    report_progress >/dev/null 2>&1 &
    ask send $unpack && read -r length &&
        # After a failed write the rest of the upload must still leave the stream.
        take "$length" | { $unpack 2>&1 >"$part" || cat >/dev/null; }
    { kill $!; wait; } 2>/dev/null
}
install_in() {
    [ -n "$1" ] || return
    use_cached "$1"
    part=$dir/upload-$marker
    if why=$(mkdir -p "$dir" 2>&1 && private || { [ -d "$dir" ] && echo "not private to this user"; false; }) &&
        why=$({ echo : | cat >"$part" && chmod 700 "$part"; } 2>&1) &&
        why=$("$part" 2>/dev/null || { echo "programs may not run there (noexec)"; false; }) &&
        why=$(receive; whole "$part") &&
        why=$("$part" install "$checksum" "$name" 2>&1)
    then
        start "$dir/$name"
    fi
    private && rm -f "$part" && rmdir "$dir" 2>/dev/null
    skip "${why:-the agent arrived incomplete, or does not run}"
}
find_agent() {
    marker=$1 first=$2 installed=$3 PATH=$PATH:/usr/bin:/bin LC_ALL=C
    export LC_ALL
    machine=$(uname -m) user=$(id -u)
    umask 077
    shift 3
    while [ $# -gt 0 ] && [ "$1" != "$machine" ]; do shift 4; done
    [ $# -gt 0 ] || exit
    name=$2 size=$3 checksum=$4
    case $first in "~" | "~/"*) first=$HOME${first#?} ;; [!/]*) first=$PWD/$first ;; esac
    if [ -n "$installed" ]; then
        "$installed" verify "$checksum" </dev/null >&2 && start "$installed"
        if [ $? -ge 126 ]; then say not-runnable; else say other-build; fi
        exit 1
    fi
    install_in "$first"
    # Under sudo, HOME can be another user's.
    set -- "${XDG_CACHE_HOME:-$([ -O "$HOME" ] && printf %s "$HOME/.cache")}" "$XDG_RUNTIME_DIR" /tmp /var/tmp /dev/shm
    for base do [ -n "$base" ] && use_cached "$base"; done
    for base do install_in "$base"; done
    say nowhere
    exit 1
}
{ set -- "$1" "$(find_agent "$@")"; } 3>&1
[ -n "$2" ] || exit
(marker=$1; ask start) 3>&1 || exit
exec "$2" supervise
