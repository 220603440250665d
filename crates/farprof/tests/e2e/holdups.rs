//! Who held a thread up, which waits are idle, and the children of an idle parent.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use farprof_testkit::{SshTarget, measured};

use crate::threading::{report, rows, sum};
use crate::{fixture, host};

#[test]
fn a_locks_waits_are_charged_to_what_its_holder_did() {
    for target in [SshTarget::start(), SshTarget::builder().root().start()] {
        let (host, program) = (host(), fixture("threading/holdups.c").build_on(&target));
        let outcome = host.collect(&target, &["threading", "--", &program]).success();
        let (measured, summary) = (measured(&outcome.stdout), outcome.stderr);
        let of_ledger = |metric| host.folded(&["--metric", metric, "--filter", "wait-object=ledger*"]);
        let (blocking, waited) = (of_ledger("blocking-time"), of_ledger("wait-time").total() as f64);
        assert!((blocking.total() as f64 / waited - 1.0).abs() < 0.01, "{waited}: {blocking:?}");
        // On a loaded machine much of a wait is for the holder, or the next waiter, to get a CPU.
        for (frames, function, least) in [
            ("main;doze", "doze", 0.4),
            ("archivist;file_away", "file_away", 0.3),
            ("main;recount", "recount", 0.05),
        ] {
            let share = blocking.weight(frames) as f64 / measured[function];
            assert!((least..1.15).contains(&share), "{function} has {share} in {blocking:?}");
        }
        assert!(blocking.share("clerk") < 0.05 && blocking.share("look_up") < 0.25, "{blocking:?}");
        let threads = report(&host, "hotspots --metric blocking-time --group-by thread --function file_away");
        assert_eq!(threads["rows"][0]["thread"], "archivist");

        let idle = host.folded(&["--metric", "wait-time", "--filter", "idle=true"]);
        let delays =
            host.folded(&["--metric", "wait-time", "--filter", "idle=false", "--filter", "wait-kind!=cpu"]);
        assert!(idle.share("spare") > 0.4 && idle.weight("book_order") == 0, "{idle:?}");
        assert!(delays.weight("spare;pthread_cond_wait") + delays.weight("clerk;read") == 0, "{delays:?}");
        assert!(delays.weight("confirm_order") > idle.weight("confirm_order"), "{delays:?} {idle:?}");
        let place = |name| summary.find(name).unwrap_or_else(|| panic!("no {name} in {summary}"));
        assert!(
            place("book_order") < place("Held up by") && place("Held up by") < place("spare"),
            "{summary}"
        );
        let threading = &report(&host, "summary")["threading"];
        assert_eq!(threading["wait-sites"][0]["idle"], false);
        let holders = threading["holders"].as_array().unwrap();
        assert!(holders.iter().any(|holder| holder["function"] == "doze" && holder["thread"] == "auditor"));
    }
}

#[test]
fn running_children_are_named_by_their_titles_or_else_pointed_out() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("threading/brood.c").build_on(&target);
    let mut parent =
        target.command(&program).arg("room for a long title").stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(parent.stdout.take().unwrap()).lines().next();
    let pid = parent.id().to_string();
    let alone = host.collect(&target, &["-d", "1", "--pid", &pid]);
    let together = host.collect(&target, &["-d", "1.5", "--pid", &pid, "--children"]);
    parent.kill().and_then(|()| parent.wait()).unwrap();

    let note = alone.success().stderr.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        ["brood: elder", "brood: younger", "--children"].iter().all(|part| note.contains(part)),
        "{note}"
    );
    assert!(!together.success().stderr.contains("Add --children"));
    let processes = report(&host, "hotspots --group-by process");
    for role in ["brood: elder", "brood: younger"] {
        let titles = [role.to_owned(), format!("{role} idle"), format!("{role} busy")];
        let title = titles.iter().find(|title| rows(&processes, "process", title).count() == 1);
        assert!(
            title.is_some_and(|title| sum(&processes, "process", title, "cpu-time") > 2e7),
            "{processes}"
        );
    }
    host.run(&["collect", "--children", "--", "true"]).failure(2, &["--pid"]);
}
