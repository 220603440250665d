//! What `collect io` takes from PostgreSQL under pgbench, beside `perf trace`.

use anyhow::Result;
use farprof_testkit::{SshTarget, measured};

use super::{Bench, print_table};

const PATH: &str = "PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -1):$PATH";

pub fn pgbench(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let (root, user) = (bench.target(SshTarget::builder().root()), bench.target(SshTarget::builder()));
    // The server will not run as root.
    let as_nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups";
    let [root_job, user_job] = [(&root, as_nobody), (&user, "env")].map(|(target, start)| {
        target.run(&format!("cd /tmp; {PATH} {start} initdb --no-sync --username=bench data >/dev/null"));
        target.write("/tmp/pgbench.sh", format!("{PATH}\n{}", include_str!("../../workloads/pgbench.sh")));
        format!("{start} sh /tmp/pgbench.sh /tmp/data")
    });
    let rate = |printed: &str| measured(printed)["tps"];
    let under = |tool: &str| rate(&root.run(&format!("{tool} {root_job}")));
    let collect = |target, job: &str| {
        let words: Vec<_> = ["io", "--"].into_iter().chain(job.split(' ')).collect();
        rate(&host.collect(target, &words).success().stdout)
    };
    let [alone, rest @ ..] = bench.medians(|| {
        [
            under(""),
            under("perf trace -s -o /dev/null --"),
            collect(&root, &root_job),
            collect(&user, &user_job),
        ]
    });
    println!("Alone, it makes {alone:.0} transactions a second.\n");
    let names = ["perf trace -s", "farprof, bpf", "farprof, ptrace"];
    let row = |(name, rate): (&str, f64)| [name.to_owned(), format!("{:.1}%", 100.0 * (alone / rate - 1.0))];
    print_table(["", "Added to a transaction"], &names.into_iter().zip(rest).map(row).collect::<Vec<_>>());
    Ok(())
}
