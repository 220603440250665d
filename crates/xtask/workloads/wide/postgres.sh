# PostgreSQL under pgbench, on a socket in its own directory. It will not run as root.
PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -1):$PATH
as_nobody="setpriv --reuid=65534 --regid=65534 --clear-groups"
export PGHOST=$(mktemp -d) PGUSER=bench
export PGDATA=$PGHOST/data
chown 65534 "$PGHOST" && cd "$PGHOST"
$as_nobody initdb --no-sync --username=bench >/dev/null 2>&1
$as_nobody postgres -k "$PGHOST" -c listen_addresses= -c fsync=off 2>/dev/null &
until pg_isready --quiet; do sleep 0.05; done
pgbench --initialize --quiet --scale=2 postgres 2>/dev/null
pgbench --client=4 --transactions=4000 postgres >/dev/null
kill -INT $! && wait && rm -rf "$PGHOST"
