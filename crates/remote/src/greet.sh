# Begins every script that runs on the target. $1 is the marker.
#
# A reply is a line "MARKER:WORD ...". It starts with a newline, since a login may leave one unfinished.
# The script sets variables only in subshells: one that the user exports must reach the program intact.
# Each part that replies joins descriptor 3 to stdout for itself, so a local program keeps the user's.
say() {
    printf "\n%s:%s\n" "$marker" "$*" >&3
}
# The host answers with the marker on a line, then its data. What it sent during the login is dropped.
ask() {
    say "$@"
    while read -r line; do [ "$line" = "$marker" ] && return; done
    return 1
}
(
    marker=$1 PATH=$PATH:/usr/bin:/bin
    if [ -t 0 ] || [ -t 3 ]; then
        say terminal
        exit 1
    fi
    say hello "$(uname -sm)"
) 3>&1 || exit
