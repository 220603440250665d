# Prints pgbench's transactions a second, on a new server in $1 that the caller has made with initdb.
export PGHOST=$1 PGDATA=$1 PGUSER=bench
cd "$PGHOST"
postgres -k "$PGHOST" -c listen_addresses= -c fsync=off 2>/dev/null &
until pg_isready --quiet; do sleep 0.05; done
pgbench --initialize --quiet --scale=2 postgres 2>/dev/null
pgbench --client=4 --time=4 postgres | sed -n 's/^tps = \([0-9.]*\).*/tps \1/p'
kill -INT $! && wait
