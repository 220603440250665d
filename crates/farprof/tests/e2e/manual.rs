//! Keeps the manual true: its links, the commands that it shows, and its first example.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use farprof_testkit::{Outcome, SshTarget};

use crate::host;

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn names_in(directory: &str) -> impl Iterator<Item = String> {
    fs::read_dir(in_project(directory))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
}

/// Each page's text, by its path in the project.
fn pages() -> BTreeMap<String, String> {
    let mut pages = BTreeMap::new();
    let mut paths = ["README.md", "CHANGELOG.md", "docs"].map(String::from).to_vec();
    while let Some(path) = paths.pop() {
        let file = in_project(&path);
        if file.is_dir() {
            paths.extend(names_in(&path).map(|name| format!("{path}/{name}")));
        } else if path.ends_with(".md") {
            pages.insert(path, fs::read_to_string(file).unwrap());
        }
    }
    pages
}

/// The parts of `text` between pairs of `mark`.
fn between<'a>(text: &'a str, mark: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(mark).skip(1).step_by(2)
}

fn prose(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

fn has_heading(page: &str, anchor: &str) -> bool {
    let is_kept = |letter: &char| letter.is_alphanumeric() || "-_".contains(*letter);
    prose(page).lines().filter(|line| line.starts_with('#')).any(|heading| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.chars().filter(is_kept).eq(anchor.chars())
    })
}

#[test]
fn every_link_leads_somewhere() {
    for (path, page) in pages() {
        let prose = prose(&page);
        let links = prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let here = in_project(&path);
            let file = if file.is_empty() { here } else { here.with_file_name(file) };
            let leads = file.exists()
                && (anchor.is_empty() || has_heading(&fs::read_to_string(file).unwrap(), anchor));
            assert!(leads, "{path} links to {link}");
        }
    }
}

#[test]
fn every_page_and_crate_is_listed() {
    let pages = pages();
    for page in pages.keys().filter_map(|path| path.strip_prefix("docs/")) {
        let is_listed = page == "README.md" || pages["docs/README.md"].contains(&format!("]({page})"));
        assert!(is_listed, "docs/README.md lacks {page}");
    }
    for name in names_in("crates") {
        assert!(pages["docs/architecture.md"].contains(&format!("`{name}`")), "architecture.md lacks {name}");
    }
}

#[test]
fn every_command_shown_has_its_options() {
    let (host, mut helps) = (host(), BTreeMap::new());
    for (path, page) in pages() {
        let prose = prose(&page);
        for line in between(&page, "```").flat_map(str::lines).chain(between(&prose, "`")) {
            let mut words =
                line.split([' ', '\n', '[', ']']).take_while(|word| !["--", "#", "|"].contains(word));
            let (Some("farprof"), Some(command)) = (words.next(), words.next()) else { continue };
            // Not VTune's spelling, a diagram or a placeholder.
            if !command.starts_with(|letter: char| letter.is_ascii_lowercase()) {
                continue;
            }
            let help =
                helps.entry(command.to_owned()).or_insert_with(|| host.run(&[command, "--help"]).stdout);
            assert!(!help.is_empty(), "{path} shows `{line}`");
            for option in words.take_while(|word| !word.starts_with(['\'', '"'])) {
                let is_known = !option.starts_with('-')
                    || option == "-"
                    || help.split([' ', ',', '\n']).any(|word| Some(word) == option.split('=').next());
                assert!(is_known, "{path} shows `{line}`, but there is no {option}");
            }
        }
    }
    assert!(helps.contains_key("collect"));
}

#[test]
fn every_page_that_the_code_names_exists() {
    let pages = pages();
    let mut search = Command::new("grep");
    search.args(["-rohE", "--include=*.rs", r"\bdocs/[a-z/-]+\.md", "crates"]).current_dir(in_project(""));
    for path in Outcome::of(&mut search).success().stdout.lines() {
        assert!(pages.contains_key(path), "the code names {path}");
    }
}

#[test]
fn the_first_profile_goes_as_it_is_told() {
    let (host, target, page) = (host(), SshTarget::start(), &pages()["docs/guide/first-profile.md"]);
    let code = |language| between(page, "```").filter_map(move |block| block.strip_prefix(language));
    fs::write(host.directory().join("primes.c"), String::from_iter(code("c\n"))).unwrap();
    let script = String::from_iter(code("sh\n")).replace("user@host", SshTarget::HOST);
    let farprof = host.collect_command(&target, &[]);
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("farprof() {{ \"$0\" \"$@\"; }}\n{script}")]).arg(farprof.get_program());
    shell.envs(farprof.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let Outcome { stdout, stderr, .. } =
        Outcome::of(shell.env_remove("DEBUGINFOD_URLS").current_dir(host.directory())).success();
    assert_eq!(stdout.matches("9592 primes").count(), 3, "{stdout}");
    assert!(stdout.contains("if (n % divisor == 0)") && stdout.contains("cpu-time went from"), "{stdout}");
    assert!(stderr.contains("primes.c:"), "{stderr}");
}
