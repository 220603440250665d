//! The web page. What happens in the browser is in the scripts of crates/web/tests.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use farprof_testkit::{Host, PASSWORD, Recording, SshTarget, Terminal, Viewer, browse, browser_script};

use crate::{fixture, host, uarch};

const MARKUP: &str = "<img/src=x/onerror=alert(1)></script><script>alert(2)</script>";

/// Of 1,000 samples: 500 have markup for a name, 400 a semicolon, and 100 recurse five deep.
fn save_awkward(host: &Host, name: &str) {
    let mut recording = Recording::on(MARKUP);
    recording.samples(&format!("main {MARKUP}"), 500).samples("main Ljava/Map;::get", 400);
    recording.samples("main walk walk walk walk walk", 100).save(host.directory().join(name));
}

#[test]
fn data_needs_the_token_and_a_local_host_and_origin() {
    let host = host();
    save_awkward(&host, "a.farprof");
    let viewer = Viewer::start(host.command(&["view"]));
    let (token, own) = (viewer.url.split_once('?').unwrap().1, &*format!("Host: {}", viewer.address()));
    assert!(viewer.url.starts_with("http://127.0.0.1:"));
    let table = &*format!("GET /api/table?{token}");
    let answer = viewer.request(table, &[own]);
    assert!(answer.contains("walk") && answer.contains("content-security-policy: default-src 'none'"));
    assert!(
        viewer.request(table, &["Host: localhost:9000", "Origin: http://localhost:9000"]).contains("walk")
    );

    let refused: [(&str, &[&str]); 10] = [
        ("GET /", &[own]),
        ("GET /api/table", &[own]),
        ("GET /api/session?token=", &[own]),
        (&table[..table.len() - 1], &[own]),
        ("GET /open?ticket=0", &[own]),
        (table, &["Host: farprof.invalid"]),
        (table, &["Host: localhost.farprof.invalid:80"]),
        (table, &[own, "Origin: http://farprof.invalid"]),
        (table, &[own, "Origin: null"]),
        (&format!("POST /api/collect/start?{token}"), &[own]),
    ];
    for (line, headers) in refused {
        let answer = viewer.request(line, headers);
        assert!(
            answer.starts_with("HTTP/1.1 403") && !answer.contains("walk"),
            "{line} {headers:?}\n{answer}"
        );
    }
    assert!(viewer.request("GET /static/../eslint.config.js", &[own]).starts_with("HTTP/1.1 404"));
    save_awkward(&host, "b.farprof");
    for result in ["1", "b.farprof"] {
        assert!(viewer.request(&format!("{table}&r={result}"), &[own]).contains("no such result"));
    }

    let port = viewer.address().split_once(':').unwrap().1;
    host.run(&["view", "--no-open", "--port", port]).failure(1, &["cannot listen", "--port"]);
    host.run(&["view", "--no-open", "-r", "absent.farprof"]).failure(1, &["cannot read absent.farprof"]);
}

fn save_top_down_tree(host: &Host) {
    let target = uarch::stand_in();
    let app = fixture("events/faults.c").build_on(&target);
    let run = ["uarch-exploration", "--event-tables", uarch::TABLES, "-r", "uarch.farprof", "--", &app];
    host.collect(&target, &run).success();
}

#[test]
fn every_tab_of_every_result_can_be_read_and_reached_at_800_px() {
    let (host, target) = (host(), SshTarget::start());
    let [waits, sampled] = ["threading/waits.c", "memory/sampled.c"]
        .map(|file| fixture(file).flags("-pthread").build_on(&target));
    host.collect(&target, &["threading", "-r", "threading.farprof", "--", &waits]).success();
    host.collect(
        &target,
        &["memory-consumption", "-k", "sample-bytes=65536", "-r", "sampled.farprof", "--", &sampled],
    )
    .success();
    let split = fixture("hotspots/split.c").build_in(host.directory());
    let hosts = ["-t", "exec:env A=1", "-t", "exec:env A=2"];
    host.run(&[&["collect", "-r", "hosts.farprof"], &hosts[..], &["--", split.to_str().unwrap()]].concat())
        .success();
    save_top_down_tree(&host);
    let view = ["view", "threading.farprof", "sampled.farprof", "hosts.farprof", "uarch.farprof"];
    Viewer::start(host.command(&view)).drive("everywhere.js");
}

#[test]
fn the_page_keeps_its_place_and_each_click_does_what_it_says() {
    let (host, target) = (host(), SshTarget::start());
    let runs = [
        ("threading", "waits", fixture("threading/waits.c").flags("-pthread")),
        ("hotspots", "split", fixture("hotspots/split.c")),
        ("hotspots", "stripped", fixture("hotspots/split.c").name("bare").flags("-s")),
    ];
    for (analysis, name, program) in runs {
        host.collect(
            &target,
            &[analysis, "-r", &format!("{name}.farprof"), "--", &program.build_on(&target)],
        )
        .success();
    }
    host.run(&["export", "--format", "html", "-r", "waits.farprof", "-o", "waits.html"]).success();
    let viewer = Viewer::start(host.command(&["view", "waits.farprof", "split.farprof", "stripped.farprof"]));
    browse("place.js", &[&viewer.url, &format!("file://{}/waits.html", host.directory().display())]);
}

#[test]
fn sudo_asks_in_the_terminal_and_the_page_follows_a_collection_to_its_end() {
    let (host, target) = (host(), SshTarget::start());
    target.run_as_root("echo 'tester ALL=(root) ALL' >/etc/sudoers.d/tester");
    Recording::on("localhost").samples("main earlier", 10).save(host.directory().join("r000hs.farprof"));
    let mut terminal = Terminal::spawn(host.command(&[
        "view",
        "--collect",
        "--no-open",
        "--ssh-command",
        &target.ssh_command(),
    ]));
    let url = terminal.expect("Ctrl-C ends").screen().split_whitespace().next().unwrap().to_owned();
    let arguments =
        [&url, SshTarget::HOST, env!("CARGO_BIN_EXE_farprof"), host.directory().to_str().unwrap()];
    let mut browser = browser_script("session.js").args(arguments).stdout(Stdio::piped()).spawn().unwrap();
    terminal.expect("[sudo] password on").send(&format!("{PASSWORD}\n"));
    // It prints a line once only the server's end is left to see.
    BufReader::new(browser.stdout.take().unwrap()).lines().next();
    terminal.send("\x03").finish();
    assert!(browser.wait().unwrap().success());
}

#[test]
fn every_view_shows_real_results() {
    let (host, target) = (host(), SshTarget::start());
    let programs = [
        ("hotspots", fixture("hotspots/split.c").build_on(&target)),
        ("threading", fixture("threading/waits.c").flags("-pthread").build_on(&target)),
        ("memory-consumption", fixture("memory/known.c").flags("-pthread").build_on(&target)),
    ];
    for (analysis, program) in &programs {
        host.collect(&target, &[analysis, "-r", &format!("{analysis}.farprof"), "--", program]).success();
    }
    let results = programs.map(|(analysis, _)| format!("--result={analysis}.farprof"));
    let mut view = host.command(&["view"]);
    view.args(results);
    Viewer::start(view).drive("views.js");
}

#[test]
fn the_page_shows_what_its_commands_print_and_keeps_its_place() {
    let host = host();
    let mut recording = Recording::on("localhost");
    recording.samples("main big_buffers malloc clear_page", 400).samples("main small_strings malloc", 44);
    recording
        .samples("main big_buffers malloc", 6)
        .samples("main small_strings free", 500)
        .samples("main parse", 49);
    // Too narrow to be drawn.
    (0..50).for_each(|number| _ = recording.samples(&format!("main parse rare{number}"), 1));
    recording.samples("main idle", 98_951).save(host.directory().join("calls.farprof"));
    let loops = fixture("loops.c").build_in(host.directory());
    host.run(&["collect", "threading", "-r", "loops.farprof", "--", loops.to_str().unwrap()]).success();
    let server = fixture("latency/server.c").build_in(host.directory());
    host.run(&[
        "collect",
        "latency",
        "--span",
        "function:handle",
        "-r",
        "spans.farprof",
        "--",
        server.to_str().unwrap(),
        "200",
    ])
    .success();
    save_top_down_tree(&host);
    let viewer = Viewer::start(host.command(&[
        "view",
        "calls.farprof",
        "loops.farprof",
        "spans.farprof",
        "uarch.farprof",
    ]));
    browse("agreement.js", &[&viewer.url, env!("CARGO_BIN_EXE_farprof"), host.directory().to_str().unwrap()]);
}

#[test]
fn spans_files_and_launches_have_their_pictures() {
    let (host, target) = (host(), SshTarget::start());
    let server = fixture("latency/server.c").build_on(&target);
    let opencl = fixture("gpu/opencl.c").flags("-lOpenCL").build_on(&target);
    let runs: [&[&str]; 3] = [
        &["latency", "--span", "function:handle", "-r", "0.farprof", "--", &server, "500"],
        &["io", "-r", "1.farprof", "--", "dd", "if=/dev/zero", "of=/dev/null", "bs=1M", "count=64"],
        &["gpu-offload", "-r", "2.farprof", "--", &opencl],
    ];
    runs.iter().for_each(|run| _ = host.collect(&target, run).success());
    Viewer::start(host.command(&["view", "0.farprof", "1.farprof", "2.farprof"])).drive("pictures.js");
}

#[test]
fn awkward_profiles_draw_and_failures_are_explained() {
    let host = host();
    save_awkward(&host, "awkward.farprof");
    let mut changed = Recording::on("localhost");
    changed.samples("main Ljava/Map;::get", 800).samples("main walk walk walk walk walk", 100);
    changed.save(host.directory().join("changed.farprof"));
    // 275 chains of 240 frames are 66,000 nodes.
    let mut big = Recording::on("localhost");
    let chain = Vec::from_iter((1..240).map(|depth| format!("level{depth}"))).join(" ");
    (0..275).for_each(|root| _ = big.samples(&format!("root{root} {chain}"), 1));
    big.save(host.directory().join("big.farprof"));
    std::fs::write(host.directory().join("damaged.farprof"), "no result at all").unwrap();
    let view = ["view", "awkward.farprof", "changed.farprof", "big.farprof", "damaged.farprof"];
    Viewer::start(host.command(&view)).drive("awkward.js");
}

#[test]
fn the_html_export_opens_alone_and_holds_no_source_or_arguments() {
    let (host, target) = (host(), SshTarget::start());
    host.collect(&target, &["--", &fixture("hotspots/split.c").build_on(&target), "hunter2"]).success();
    assert!(host.run(&["report", "source", "--function", "spin"]).success().stdout.contains("BURN"));
    let html = host.run(&["export", "--format", "html"]).success().stdout;
    assert!(html.contains("spin") && !html.contains("BURN(") && !html.contains("hunter2"));

    save_awkward(&host, "awkward.farprof");
    host.run(&["export", "--format", "html", "-r", "awkward.farprof", "-o", "shared.html"]).success();
    browse("shared.js", &[&format!("file://{}/shared.html", host.directory().display())]);
}

#[test]
fn the_page_collects_over_ssh_and_fills_in_live() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("hotspots/phases.c").build_on(&target);
    let viewer = Viewer::start(host.command(&["view", "--collect", "--ssh-command", &target.ssh_command()]));
    browse("collect.js", &[&viewer.url, SshTarget::HOST, &program]);
    assert!(host.folded(&[]).weight("main;before") > 0);
    assert!(host.run(&["report"]).success().stdout.contains("stopped by farprof"));
}
