//! Cuts or stalls the link, kills or starves a process, or fills a disk at seeded points of a run.
//! Each time, the result opens up to its cut, the program is not harmed, and nothing is left running.
//! After a fault that passes, no CPU time is missing.
//!
//! `FARPROF_FAULTS=0..396 cargo xtask test fault_points` takes those seeds, in place of the usual few.

mod point;

use std::fs;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use farprof_profile::{Flaw, Profile};
use farprof_testkit::{Host, Outcome, Process, SshTarget, fill_disk, wait_until};

use self::point::{FAULTS, Fault, Point, Stage, Subject};
use crate::ladder::without_perf;
use crate::running::Running;
use crate::{fixture, host};

/// The program's own directory, on a disk that is never filled.
const DESK: &str = "/run/witness";
const TARGET_DISKS: [&str; 4] = ["/srv", "/tmp", "/var/tmp", "/dev/shm"];
const RESULT: &str = "r000.farprof";
/// Most of a point's time is spent waiting.
const AT_ONCE: usize = 3;
/// Longer than the rings last, and than the time between two flushes.
const PASSING_FAULT: Duration = Duration::from_secs(2);

struct Scene {
    point: Point,
    host: Host,
    target: SshTarget,
}

impl Scene {
    fn new(point: Point) -> Self {
        let target = if point.refuses_perf { without_perf() } else { SshTarget::builder() }.start();
        let limits = TARGET_DISKS.map(|disk| format!("mount -o remount,size=64m {disk}")).join("\n");
        let sudoers = "echo 'tester ALL=(root) NOPASSWD: ALL' >/etc/sudoers.d/tester";
        target.run_as_root(&format!("install -d -o {} {DESK}\n{limits}\n{sudoers}", target.uid()));
        Self {
            host: if point.fault == Fault::FillHost { host().on_small_disk() } else { host() },
            point,
            target,
        }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.target.path(DESK).join("log")).unwrap_or_default()
    }

    fn finish_program(&self) {
        fs::write(self.target.path(DESK).join("finish"), "").unwrap();
    }

    fn result(&self) -> Option<Vec<u8>> {
        fs::read(self.host.directory().join(RESULT)).ok()
    }

    /// Gives farprof, and the program if it is not farprof's to launch.
    fn start(&self, witness: &[u8]) -> (Running, Option<Running>) {
        let program = self.target.write(&format!("{DESK}/witness"), witness);
        let mut attached = None;
        let subject = match self.point.subject {
            Subject::Launched => format!("-- {program} {DESK}"),
            Subject::Stubborn => format!("-- {program} {DESK} stubborn"),
            Subject::Detached => format!("--detach -d 1h -- {program} {DESK}"),
            Subject::Pushed => {
                fs::write(self.host.directory().join("witness"), witness).unwrap();
                format!("--push -- ./witness {DESK}")
            }
            Subject::Attached => {
                let mut command = self.target.command(program);
                command.arg(DESK);
                let pid = attached.insert(Running::start(command)).pid();
                wait_until("the program to start", || !self.log().is_empty());
                format!("--intrusive --pid {pid}")
            }
        };
        let sudo = if self.point.sudo { " --sudo" } else { "" };
        let keep = if self.point.keeps_last_second { " --keep-last 1s" } else { "" };
        let line = format!("{}{sudo}{keep} -r {RESULT} {subject}", self.point.analysis);
        (Running::start(self.host.collect_command(&self.target, &Vec::from_iter(line.split(' ')))), attached)
    }

    fn agents(&self, role: &str) -> Vec<Process> {
        Vec::from_iter(
            self.target
                .processes()
                .into_iter()
                .filter(|agent| agent.words.get(1).is_some_and(|own| own == role)),
        )
    }

    fn has_reached_stage(&self) -> bool {
        match (self.point.stage, self.point.subject) {
            (Stage::Uploaded(bytes), _) => self.target.link().uploaded() >= bytes,
            (Stage::SupervisorRuns, _) => !self.agents("supervise").is_empty(),
            // It lets go of the link once it records.
            (_, Subject::Detached) => self.host.processes().is_empty(),
            (_, Subject::Attached) => Profile::open(&[self.host.directory().join(RESULT)])
                .is_ok_and(|profile| profile.sources[0].method.is_some()),
            _ => !self.log().is_empty(),
        }
    }

    /// Says whether it could: a process may not be there yet, or any more.
    fn strike(&self, farprof: &Running) -> bool {
        let called = |processes: Vec<Process>, name: &str| {
            Vec::from_iter(processes.into_iter().filter(|process| process.name == name))
        };
        let victims = match self.point.fault {
            Fault::CutLink => {
                self.target.link().cut();
                return true;
            }
            Fault::StallLink => {
                self.target.link().hang();
                thread::sleep(PASSING_FAULT);
                self.target.link().recover();
                return true;
            }
            Fault::StarveCollector => {
                let collectors = self.agents("collect");
                for collector in &collectors {
                    collector.set_stopped(true);
                    thread::sleep(PASSING_FAULT);
                    collector.set_stopped(false);
                }
                return !collectors.is_empty();
            }
            Fault::FillHost => {
                fill_disk(self.host.directory(), self.point.spare_bytes);
                return true;
            }
            Fault::FillTarget => {
                TARGET_DISKS
                    .iter()
                    .for_each(|disk| fill_disk(&self.target.path(disk), self.point.spare_bytes));
                return true;
            }
            Fault::KillHost => {
                farprof.signal("KILL");
                return true;
            }
            Fault::KillClient => called(self.host.processes(), "ssh"),
            Fault::KillServer => called(self.target.processes(), "sshd"),
            Fault::KillSupervisor => self.agents("supervise"),
            Fault::KillCollector => self.agents("collect"),
            Fault::KillSymbolizer => self.agents("name"),
        };
        victims.iter().for_each(Process::kill);
        !victims.is_empty()
    }

    /// All that runs on either side, but for a program that farprof attached to.
    fn leftovers(&self) -> Vec<Process> {
        let is_spared =
            |process: &Process| self.point.subject == Subject::Attached && process.name == "witness";
        let all = self.host.processes().into_iter().chain(self.target.processes());
        all.filter(|process| !is_spared(process)).collect()
    }

    fn play(&self, witness: &[u8]) {
        let (farprof, attached) = self.start(witness);
        let has_ended = || self.leftovers().is_empty() && !farprof.is_running();
        // Says whether it happened before the run was over.
        let wait_for = |what: &str, happens: &dyn Fn() -> bool| {
            let mut has_happened = false;
            wait_until(what, || {
                has_happened = happens();
                has_happened || has_ended()
            });
            has_happened
        };
        if !wait_for("the stage of the fault", &|| self.has_reached_stage()) {
            panic!("the run ended before its fault: {:?}", farprof.finish());
        }
        if let Stage::Ending(recorded) = self.point.stage {
            thread::sleep(recorded);
            self.finish_program();
        }
        thread::sleep(self.point.delay);
        let (arrived, was_recording) = (self.result(), self.point.stage >= Stage::Recording);
        let has_struck = wait_for("a process to kill", &|| self.strike(&farprof));
        assert!(has_struck || matches!(self.point.stage, Stage::Ending(_)), "there was nothing to kill");
        if !self.point.ends_the_run() {
            if self.point.passes() {
                wait_for("the program to start", &|| !self.log().is_empty());
            }
            // Long enough for the next data to meet the fault.
            thread::sleep(Duration::from_millis(1200));
            self.finish_program();
        }
        wait_until("nothing to be left running", has_ended);

        self.finish_program();
        attached.into_iter().for_each(|program| drop(program.finish().success()));
        let (log, mut outcome) = (self.log(), farprof.finish());
        let fates = match self.point.spares_the_program() {
            true => &["", "started\nfinished\n"][..],
            false => &["", "started\n", "started\nfinished\n", "started\nfinished without its child\n"],
        };
        assert!(fates.contains(&&*log) && !(was_recording && log.is_empty()), "{log:?}, {outcome:?}");
        if self.point.subject == Subject::Detached {
            outcome.success();
            let ssh = self.target.ssh_command();
            outcome = self.host.run(&[
                "control",
                "stop",
                "-t",
                SshTarget::HOST,
                "--ssh-command",
                &ssh,
                "-r",
                RESULT,
            ]);
        }
        println!("{:?}: {:?}, {log:?}", self.point, outcome.code);
        self.check_result(arrived.filter(|_| was_recording), &outcome);
    }

    /// `arrived` is what the result held before the fault, if recording had begun.
    fn check_result(&self, arrived: Option<Vec<u8>>, outcome: &Outcome) {
        let is_explained = outcome.code == Some(1) && outcome.stderr.contains("error: ");
        let was_killed = outcome.code.is_none() && self.point.fault == Fault::KillHost;
        assert!(outcome.code == Some(0) || is_explained || was_killed, "{outcome:?}");
        assert!(!outcome.stderr.contains("panicked"), "{outcome:?}");
        assert!(
            outcome.code == Some(0) || self.point.fault != Fault::KillSymbolizer && !self.point.passes(),
            "{outcome:?}"
        );
        let Some(result) = self.result() else {
            let was_due =
                arrived.is_some() || outcome.code == Some(0) || self.point.subject == Subject::Detached;
            return assert!(!was_due, "there is no result: {outcome:?}");
        };
        let is_kept = result.starts_with(&arrived.unwrap_or_default());
        assert!(is_kept || self.point.keeps_last_second, "data that had arrived is gone");

        let profile = Profile::open(&[self.host.directory().join(RESULT)]).unwrap();
        assert!(!matches!(profile.files[0].flaw, Some(Flaw::Damaged { .. })), "{:?}", profile.warnings());
        let summary = self.host.run(&["report", "summary", "-r", RESULT]).success();
        self.host.folded(&["-r", RESULT]);
        if self.point.has_all_cpu_time() {
            let account = fs::read_to_string(self.target.path(DESK).join("account")).unwrap();
            let found = self.host.folded(&["-r", RESULT, "--metric", "cpu-time"]).total() as f64;
            // The account also has the launcher's time, and lacks the exit's.
            let (account, slack): (f64, f64) = (account.parse().unwrap(), 20e6);
            assert!(
                (0.97 * account - slack..1.25 * account + slack).contains(&found),
                "{found} for {account}"
            );
        }
        if profile.sources[0].end.is_none() {
            assert!(summary.stdout.contains("Warning"), "a cut result passes for whole: {summary:?}");
            assert!(outcome.code != Some(0) || self.point.subject == Subject::Detached, "{outcome:?}");
        }
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        for process in self.leftovers() {
            eprintln!("left running: {process:?}");
            process.kill();
        }
        self.finish_program();
    }
}

#[test]
fn every_result_opens_no_program_is_harmed_and_nothing_is_left_running() {
    let seeds = std::env::var("FARPROF_FAULTS").map_or(0..FAULTS.len(), |seeds| {
        let (first, end) = seeds.split_once("..").expect("a range of seeds, such as 0..396");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let witness = fs::read(fixture("witness.c").build_in(host().directory())).unwrap();
    let (seeds, failed) = (Mutex::new(seeds), Mutex::new(Vec::new()));
    let next_seed = || seeds.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..AT_ONCE {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    if std::panic::catch_unwind(|| Scene::new(Point::of(seed)).play(&witness)).is_err() {
                        eprintln!("That was seed {seed}: {:?}", Point::of(seed));
                        failed.lock().unwrap().push(seed);
                    }
                }
            });
        }
    });
    assert_eq!(*failed.lock().unwrap(), [0; 0], "these seeds failed");
}
