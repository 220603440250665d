//! Names, source and assembly, wherever the files are.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use farprof_testkit::{Host, Machine, Outcome, SshTarget, output, wait_until};
use serde_json::Value;

use crate::{fixture, host};

const HOT: &str = "symbols/hot.c";
const STACK: &str = "main;work;churn";

fn rows(host: &Host, arguments: &[&str]) -> Vec<Value> {
    let report = host.run(&[&["report", "--format", "json"], arguments].concat()).success();
    serde_json::from_str::<Value>(&report.stdout).unwrap()["rows"].as_array().unwrap().clone()
}

fn heaviest<'a>(rows: &'a [Value], part: &str) -> &'a Value {
    rows.iter().max_by_key(|row| row["samples"][part].as_u64()).unwrap()
}

fn text(host: &Host, arguments: &[&str]) -> String {
    host.run(&[&["report"], arguments].concat()).success().stdout
}

#[track_caller]
fn assert_named(host: &Host) {
    let folded = host.folded(&["--metric", "samples"]);
    assert!(folded.share(STACK) > 0.8, "{}", text(host, &["modules"]));
}

#[track_caller]
fn assert_listings(host: &Host, call: &str) {
    let lines = rows(host, &["source", "--function", "work"]);
    let hottest = heaviest(&lines, "total");
    assert_eq!(
        (&hottest["line"], hottest["text"].as_str().unwrap().trim()),
        (&12.into(), "churn(); /* line 12 */")
    );
    assert!(lines.iter().any(|row| row["text"].as_str().unwrap().contains("void work(")));
    assert_eq!(heaviest(&rows(host, &["source"]), "self")["line"], 6);

    let instructions = rows(host, &["assembly", "--function", "work"]);
    let hottest = heaviest(&instructions, "self");
    assert_eq!((&hottest["line"], &hottest["inlined"]), (&12.into(), &"churn".into()));
    let calls = |text: &str| text.starts_with(call) && text.contains("clock_gettime");
    assert!(instructions.iter().any(|row| calls(row["text"].as_str().unwrap())), "{instructions:?}");
}

/// Builds on the target, then leaves only the stripped program there. The rest goes to `store`
/// on the host.
fn stripped(host: &Host, target: &SshTarget, flags: &str) -> String {
    let app = fixture(HOT).flags(flags).build_on(target);
    let store = host.directory().join("store");
    fs::create_dir_all(&store).unwrap();
    fs::copy(target.path("hot.c"), store.join("hot.c")).unwrap();
    fs::copy(target.path("hot"), store.join("renamed")).unwrap();
    target.run("strip hot; rm hot.c");
    app
}

#[test]
fn source_and_assembly_outlive_the_target() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture(HOT).build_on(&target);
    host.collect(&target, &["--no-sources", "-r", "bare", "--", &app]).success();
    host.collect(&target, &["--", &app]).success();
    drop(target);
    assert_named(&host);
    assert_listings(&host, "call");
    assert!(text(&host, &["source", "--function", "main"]).contains("work(count > 1"));
    let profile = farprof_profile::Profile::open(&[host.directory().join("r000hs.farprof")]).unwrap();
    assert!(profile.source_texts.iter().all(|(_, source)| !source.text.contains("kept out")));

    let bare = farprof_profile::Profile::open(&[host.directory().join("bare")]).unwrap();
    assert!(bare.source_texts.is_empty() && bare.modules.iter().all(|module| module.code.is_empty()));
    assert!(text(&host, &["assembly", "-r", "bare"]).contains("--no-sources"));
}

#[test]
fn a_program_that_is_overwritten_in_place_never_gets_the_next_builds_names() {
    // A file from long ago is not copied, so its names are lost.
    for (date, keeps_names) in [("now", true), ("2001-01-01", false)] {
        let (host, target) = (host(), SshTarget::start());
        fixture(HOT).build_on(&target);
        fixture(HOT).name("next").flags("-Dwork=toil").build_on(&target);
        target.run(&format!("touch -d {date} hot"));
        host.collect(&target, &["--", "sh", "-c", "./hot 300; cp next hot"]).success();
        let samples = host.folded(&["--metric", "samples"]);
        assert_eq!(samples.weight("toil"), 0, "{samples:?}");
        assert!(!keeps_names || samples.share(STACK) > 0.8, "{samples:?}");
    }
}

#[test]
fn a_directory_on_the_target_may_start_at_home_and_must_exist() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture(HOT).build_on(&target);
    target.run("mkdir debug; cp hot debug/kept; strip hot");
    host.collect(&target, &["--search-dir", "target:/absent", "--", &app]).failure(1, &["target:/absent"]);
    host.collect(&target, &["--search-dir", "target:~/debug", "--", &app]).success();
    assert_named(&host);
}

#[test]
fn thirty_two_bit_code_is_listed_as_objdump_lists_it() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture("symbols/bare32.c").flags("-m32 -Os -fno-pie -static -nostdlib").build_on(&target);
    host.collect(&target, &["--", &program]).success();
    let listing = rows(&host, &["assembly", "--function", "work"]);
    let ours = listing.iter().map(|row| {
        let [address, text] = ["address", "text"].map(|key| row[key].as_str().unwrap());
        format!("{}: {}", &address[2..], text.split(' ').next().unwrap())
    });
    let objdump = target.run(&format!("objdump -M intel --no-show-raw-insn --disassemble=work {program}"));
    let theirs = objdump.lines().filter(|line| line.contains(":\t"));
    let theirs = theirs.map(|line| Vec::from_iter(line.split_whitespace().take(2)).join(" "));
    assert_eq!(Vec::from_iter(ours), Vec::from_iter(theirs));
    assert!(listing.iter().any(|row| row["text"].as_str().unwrap().ends_with("<step>")), "{listing:?}");
}

#[test]
fn a_damaged_program_is_called_damaged() {
    let (host, target) = (host(), SshTarget::start());
    fixture(HOT).build_on(&target);
    // The section headers come last, and a program runs without them.
    target.run("truncate -s -100 hot");
    let summary = host.collect(&target, &["--", "./hot", "100"]).success().stderr;
    assert!(summary.contains("damaged or cut short"), "{summary}");
    target.run("truncate -s 3000 hot");
    host.collect(&target, &["--", "./hot"]).failure(1, &["hot is damaged", "build it again"]);
}

#[test]
fn finalize_adds_names_and_then_source_from_the_host() {
    let (host, target) = (host(), SshTarget::start());
    let app = stripped(&host, &target, "");
    let collected = host.collect(&target, &["--", &app]).success();
    assert!(collected.stderr.contains("--search-dir"), "{}", collected.stderr);
    let functions = rows(&host, &["hotspots"]);
    assert!(functions[0]["function"].as_str().unwrap().starts_with("hot+0x"));

    fs::create_dir(host.directory().join("other")).unwrap();
    fixture(HOT).flags("-O1").build_in(&host.directory().join("other"));
    host.run(&["finalize", "--search-dir", "other"]).success();
    assert_eq!(rows(&host, &["hotspots"]), functions);
    assert!(text(&host, &["modules"]).contains("other/hot is of another build"));

    host.run(&["finalize", "--search-dir", "store"]).success();
    assert_named(&host);
    assert!(text(&host, &["source"]).contains("--source-dir"));
    host.run(&["finalize", "--source-dir", "store"]).success();
    assert_listings(&host, "call");

    let result = || fs::read(host.directory().join("r000hs.farprof")).unwrap();
    let before = result();
    assert!(host.run(&["finalize", "--source-dir", "store"]).success().stderr.contains("nothing to add"));
    host.run(&["finalize", "--search-dir", "absent"]).failure(2, &["absent does not exist", "target:absent"]);
    assert!(result() == before);
}

#[test]
fn the_host_names_at_the_end_of_a_run_even_without_a_build_id() {
    let (host, target) = (host(), SshTarget::start());
    let app = stripped(&host, &target, "-Wl,--build-id=none");
    let options = ["--symbols", "host", "--search-dir", "store", "--source-dir", "store", "--", &app];
    host.collect(&target, &options).success();
    assert_named(&host);
    assert_listings(&host, "call");
    let modules = rows(&host, &["modules"]);
    let libc = modules.iter().find(|row| row["module"] == "libc.so.6").unwrap();
    assert!(libc["found"][0].as_str().unwrap().starts_with("/usr/lib/debug/"), "{libc}");
}

#[test]
fn the_targets_directories_are_searched_during_a_run_or_after_it() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture(HOT).build_on(&target);
    target.run("mkdir -p far/away; objcopy --only-keep-debug hot far/away/x; strip hot; mv hot.c far");
    let far = format!("target:{}", target.absolute("far"));
    let places = ["--search-dir", &far, "--source-dir", &far];
    host.collect(&target, &[&places[..], &["--", &app]].concat()).success();
    assert_listings(&host, "call");

    host.collect(&target, &["--", &app]).success();
    assert_eq!(host.folded(&[]).weight(STACK), 0);
    host.run(&[&["finalize"], &places[..]].concat()).failure(2, &["Add --target"]);
    host.run(&[&["finalize", "-t", &target.exec_target()], &places[..]].concat()).success();
    assert_listings(&host, "call");
}

#[test]
fn unwind_tables_come_from_a_debug_file_on_either_side() {
    let (host, target) = (host(), SshTarget::start());
    // Its own functions have only `.debug_frame`, which stripping removes.
    let app = stripped(&host, &target, "-fno-asynchronous-unwind-tables");
    let whole = || host.folded(&["--metric", "samples"]).share("__libc_start_call_main;main;work");
    host.collect(&target, &["--search-dir", "store", "--", &app, "1000"]).success();
    assert!(whole() > 0.5, "{}", whole());

    target.write("far/debug", fs::read(host.directory().join("store/renamed")).unwrap());
    host.collect(&target, &["--search-dir", &format!("target:{}", target.absolute("far")), "--", &app])
        .success();
    assert!(whole() > 0.9, "{}", whole());
}

#[test]
fn a_program_that_is_replaced_while_it_runs_keeps_its_names() {
    let (host, target) = (host(), SshTarget::start());
    fixture(HOT).name("next").flags("-Dwork=impostor").build_on(&target);
    fixture(HOT).build_on(&target);
    let script = "./hot 600 & until [ /proc/$!/exe -ef hot ]; do :; done; mv next hot; wait";
    host.collect(&target, &["--", "sh", "-c", script]).success();
    let folded = host.folded(&[]);
    assert!(folded.weight(STACK) > 400_000_000 && folded.weight("impostor") == 0);
}

#[test]
fn debug_data_that_exhausts_the_symbolizer_costs_only_that_modules_lines() {
    let (host, target) = (host(), SshTarget::start());
    let app = fixture(HOT).build_on(&target);
    // Ten million sequences of one line each.
    let header = b"\x04\0\x08\0\0\0\x01\x01\x01\0\x01\x01\0\0";
    let program = [&header[..], &b"\x01\0\x01\x01".repeat(10_000_000)].concat();
    target.write("lines", [&(program.len() as u32).to_le_bytes()[..], &program].concat());
    target.run("objcopy --update-section .debug_line=lines hot; rm lines");
    host.collect(&target, &["--", &app]).success();
    assert!(host.folded(&["--metric", "samples"]).share("__libc_start_call_main;main;work") > 0.8);
    assert!(text(&host, &["modules"]).contains("needs more memory"));
}

#[test]
fn debuginfod_is_asked_once_and_a_silent_server_is_left_out() {
    let (host, target) = (host(), SshTarget::start());
    let app = stripped(&host, &target, "");
    // The server takes a port's number, and not a socket.
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let script = format!("debuginfod -d :memory: -p {} -F store & read -r _; kill $!; wait", address.port());
    let mut server = Command::new("sh");
    server.args(["-c", &script]).current_dir(host.directory()).env_remove("DEBUGINFOD_URLS");
    let mut server =
        server.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let notes = output(Command::new("readelf").arg("-n").arg(target.path("hot")));
    let build_id = notes.split_once("Build ID: ").unwrap().1.lines().next().unwrap();
    wait_until("debuginfod has the file", || {
        TcpStream::connect(address).is_ok()
            && ureq::get(format!("http://{address}/buildid/{build_id}/debuginfo"))
                .config()
                .proxy(None)
                .build()
                .call()
                .is_ok()
    });

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let collect = |urls: String, timeout: &str| {
        let mut command = host.collect_command(&target, &["--", "env", &app]);
        Outcome::of(
            command.env("DEBUGINFOD_URLS", urls).env("DEBUGINFOD_TIMEOUT", timeout).env("NO_PROXY", "*"),
        )
        .success()
    };
    let unanswered = collect(format!("http://me:secret@{}", silent.local_addr().unwrap()), "1").stderr;
    assert_eq!(unanswered.matches("is left out of this run").count(), 1, "{unanswered}");
    assert!(!unanswered.contains("secret"));

    collect(format!("http://{address}/"), "60");
    assert_named(&host);
    drop(server.stdin.take());
    server.wait().unwrap();
    collect(format!("http://{address}/"), "60");
    assert_named(&host);
}

/// Runs `finalize` with a debuginfod server whose answer to each GET is `answer`'s status and body.
fn finalize_with_server(host: &Host, mut answer: impl FnMut() -> (u16, Vec<u8>) + Send + 'static) -> Outcome {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let (status, body) = if request[0].starts_with("GET") { answer() } else { (405, Vec::new()) };
            let head =
                format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
            let _ = client.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    Outcome::of(host.command(&["finalize"]).env("DEBUGINFOD_URLS", url).env("NO_PROXY", "*"))
}

#[test]
fn a_debuginfod_server_may_fail_for_one_file_and_be_slow_with_the_next() {
    let (host, target) = (host(), SshTarget::start());
    let first = fixture(HOT).name("first").flags("-s -O1").build_on(&target);
    let app = stripped(&host, &target, "");
    host.collect(&target, &["--", "sh", "-c", &format!("{first} 100; {app}")]).success();
    let (debug_file, mut requests) = (fs::read(host.directory().join("store/renamed")).unwrap(), 0);
    let outcome = finalize_with_server(&host, move || {
        requests += 1;
        if requests == 2 {
            // Longer than a server gets to show that it is there.
            std::thread::sleep(std::time::Duration::from_secs(7));
        }
        if requests == 1 { (503, Vec::new()) } else { (200, debug_file.clone()) }
    });
    let said = outcome.success().stderr;
    assert!(said.contains("status 503") && said.contains("added names for hot"), "{said}");
    assert!(!said.contains("silent"), "{said}");
}

#[test]
fn a_result_that_is_truncated_while_it_is_read_gives_an_error_and_no_stray_file() {
    let (host, target) = (host(), SshTarget::start());
    let app = stripped(&host, &target, "");
    host.collect(&target, &["--", &app]).success();
    let result = host.directory().join("r000hs.farprof");
    let debug_file = fs::read(host.directory().join("store/renamed")).unwrap();
    let outcome = finalize_with_server(&host, move || {
        fs::write(&result, "").unwrap();
        (200, debug_file.clone())
    });
    outcome.failure(1, &["truncated while farprof was reading it"]);
    let mut names = fs::read_dir(host.directory()).unwrap().map(|entry| entry.unwrap().file_name());
    assert!(!names.any(|name| name.to_string_lossy().starts_with(".farprof")));
}

#[test]
fn aarch64_has_listings_and_a_loadable_module_has_its_own_name() {
    let (host, machine) = (host(), Machine::boot_without_pmu());
    let root = machine.root_target();
    let sources = format!("{}/tests/fixtures", env!("CARGO_MANIFEST_DIR"));
    host.run(&[
        "collect",
        "-t",
        &root,
        "--source-dir",
        &sources,
        "--",
        &machine.install(&fixture(HOT)),
        "800",
    ])
    .success();
    assert_listings(&host, "bl");

    ["af_alg", "algif_skcipher", "ecb", "serpent_generic"]
        .iter()
        .for_each(|module| machine.load_module(module));
    let cipher = machine.install(&fixture("symbols/cipher.c"));
    host.run(&["collect", "-t", &root, "--return-app-exitcode", "--", &cipher]).success();
    let functions = rows(&host, &["hotspots", "--metric", "samples", "--limit", "3"]);
    let is_cipher =
        |row: &Value| row["function"] == "__serpent_decrypt" && row["module"] == "[serpent_generic]";
    assert!(functions.iter().any(is_cipher), "{functions:?}");
    let modules = rows(&host, &["modules"]);
    let is_named = |row: &Value| row["module"] == "[serpent_generic]" && row["symbols"] == "symbols";
    assert!(modules.iter().any(is_named), "{modules:?}");

    machine.run("echo 2 > /proc/sys/kernel/kptr_restrict");
    let summary = host.run(&["collect", "-t", &root, "--", &cipher]).success().stderr;
    assert_eq!(summary.matches("kptr_restrict").count(), 1, "{summary}");
}

#[test]
fn a_later_run_takes_its_names_from_the_host_unless_the_file_has_changed() {
    let (host, target) = (host(), SshTarget::start());
    let program = fixture(HOT).flags("-Wl,--build-id=none").build_on(&target);
    let long_name = String::from_iter(std::iter::repeat_with(fastrand::alphabetic).take(12_000));
    let run = |name: &str| {
        let before = target.link().downloaded();
        host.collect(&target, &["--", &program]).success();
        assert!(host.folded(&["--metric", "samples"]).share(&format!("main;{name}")) > 0.8);
        target.link().downloaded() - before
    };
    let rename = |from: &str, to: &str| {
        target.run(&format!(
            "objcopy --strip-debug --redefine-sym {from}={to} {program}; touch -d 2020-01-01 {program}"
        ));
    };
    rename("work", &long_name);
    let (first, second) = (run(&long_name), run(&long_name));
    assert!(second + 4000 < first, "{first} bytes, then {second}");
    let other_name = long_name.to_lowercase();
    rename(&long_name, &other_name);
    run(&other_name);
}
