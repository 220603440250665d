# Records with the target's own perf. Each part of the output ends with a line of "$fp_mark".
# The caller has set fp_mark and fp_options, made the program the arguments, and defined fp_prepare.
fp_end() { printf '\n%s\n' "$fp_mark"; }
command -v perf >/dev/null || { echo missing; fp_end; exit; }
# Some kernels refuse an ordinary user's call chains unless the kernel's part is left out.
fp_scope=
perf record -q -g -o - true >/dev/null 2>&1 </dev/null || fp_scope=--user-callchains
echo found; fp_end
fp_dir=$(mktemp -d) || exit

fp_program=$1
# The program gets a process group of its own, so that all of it can be ended.
if [ $# -gt 0 ]; then
    set -- sh -c 'exec >"$1/out" 2>"$1/err"; echo $$ >"$1/pid"; shift; exec "$@"' sh "$fp_dir" "$@"
    if command -v setsid >/dev/null; then set -- setsid "$@"; fi
    set -- -- "$@"
fi
fp_perf=$(command -v perf)
exec 4<&0
(
    fp_prepare >&2 || exit
    [ -z "$fp_program" ] || command -v "$fp_program" >/dev/null || ! echo "$fp_program was not found" >&2 || exit
    exec "$fp_perf" record -o - $fp_scope $fp_options "$@"
) </dev/null 2>"$fp_dir/log" 4<&- &
fp_recorder=$!
# A line, or the end of the link, stops the recording.
(
    read -r fp_line <&4
    fp_group=$(cat "$fp_dir/pid")
    : >"$fp_dir/stopped"
    kill -TERM $fp_recorder ${fp_group:+-$fp_group}
    for fp_second in 1 2 3; do sleep 1; done
    [ -z "$fp_group" ] || kill -KILL -$fp_group $fp_group
) >/dev/null 2>&1 &
fp_watcher=$!
# Set only now: in bash, a subshell that is killed as it starts would run them.
trap 'cd /; rm -rf "$fp_dir"' EXIT
trap exit HUP PIPE TERM
wait $fp_recorder 2>/dev/null
fp_status=$?
kill $fp_watcher 2>/dev/null
wait $fp_watcher 2>/dev/null
if [ -e "$fp_dir/stopped" ] && [ -s "$fp_dir/pid" ]; then kill -KILL "-$(cat "$fp_dir/pid")" 2>/dev/null; fi
: >"$fp_dir/ended"
fp_end
# No status means that perf failed, or never started the program.
if [ -s "$fp_dir/pid" ]; then echo $fp_status; elif [ -z "$fp_program" ]; then
    if [ $fp_status = 0 ] || [ -e "$fp_dir/stopped" ]; then echo 0; fi
fi
fp_end
for fp_part in log out err; do cat "$fp_dir/$fp_part" 2>/dev/null; fp_end; done

# Sends each file that is asked for, if it has the recorded inode and has not been written since.
while read -r fp_inode fp_path; do
    case $fp_inode in
    stop) continue ;;
    kallsyms) cat /proc/kallsyms ;;
    *)
        set -- $(ls -diL "$fp_path")
        if [ "$fp_inode" = 0 ] || [ "$fp_inode" = "$1" ]; then
            [ -n "$(find -H "$fp_path" -prune -type f -size -262144 ! -newer "$fp_dir/ended")" ] && cat "$fp_path"
        fi
        ;;
    esac 2>/dev/null
    fp_end
done
