//! OpenMP regions and MPI ranks, against what each fixture measured of itself.

use std::process::Command;

use farprof_testkit::{
    DEBIAN_PYTHON, Host, Outcome, Program, SshTarget, measured, open_mpi_prefix, wait_until,
};
use serde_json::Value;

use crate::running::Running;
use crate::threading::{assert_within, report};
use crate::{fixture, host};

const MILLISECOND: f64 = 1e6;
/// Threads that spin would take a loaded machine's CPUs from those that they wait for.
const PASSIVE: &str = "--env=OMP_WAIT_POLICY=passive";
/// On a loaded machine the thread with less work can be nearly as late as the other.
const LEAST_SAVING: f64 = 20.0 * MILLISECOND;

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

fn regions(compiler: &str) -> Program {
    fixture("hpc/regions.c").compiler(compiler).flags("-fopenmp -fno-optimize-sibling-calls")
}

fn check_regions(target: &SshTarget, compiler: &str) {
    let (host, program) = (host(), regions(compiler).build_on(target));
    let outcome = host.collect(target, &["hpc-performance", PASSIVE, "--", &program]).success();
    let (own, summary) = (measured(&outcome.stdout), report(&host, "summary"));
    assert_eq!(own["sum"], 96150.0);
    let openmp = &summary["hpc"]["openmp"];
    let region = |function: &str| {
        let mut all = openmp["regions"].as_array().unwrap().iter();
        let found = all
            .find(|region| region["region"].as_str().unwrap().starts_with(&format!("{function}@regions.c:")));
        found.unwrap_or_else(|| panic!("no {function} in {openmp}"))
    };
    assert_within(0.2, "skewed's elapsed time", number(&region("skewed")["elapsed"]), own["skewed"] * 1e9);
    assert_within(0.25, "skewed's work", number(&region("skewed")["work"]), 260.0 * MILLISECOND);
    for (function, most) in [("skewed", 125.0), ("in_turn", 135.0)] {
        let saving = number(&region(function)["saving"]);
        assert!((LEAST_SAVING..most * MILLISECOND).contains(&saving), "{function} in {openmp}");
    }
    assert!(number(&region("even")["saving"]) < 10.0 * MILLISECOND, "{openmp}");
    assert!(region("tasks")["has-tasks"] == true && region("tasks")["saving"] == 0, "{openmp}");
    assert!(region("shared")["count"] == 100 && region("shared")["threads"] == 2, "{openmp}");
    assert_eq!(region("inner")["count"], 2);
    assert!(2.0 * number(&region("outer")["elapsed"]) >= number(&region("inner")["elapsed"]), "{openmp}");
    assert!(!outcome.stderr.contains("ITT functions"), "{}", outcome.stderr);
    assert_eq!(openmp["serial-functions"][0]["function"], "set_up");
    assert!(outcome.stderr.contains("skewed@regions.c"), "{}", outcome.stderr);

    let stacks = host.folded(&["--metric", "effective-time"]);
    let under = |caller: &str, callee: &str| -> f64 {
        let has = |stack: &str, name: &str| stack.split(';').any(|frame| frame == name);
        let found = stacks.0.iter().filter(|(stack, _)| has(stack, caller) && has(stack, callee));
        found.map(|(_, weight)| *weight as f64).sum()
    };
    assert_within(0.25, &format!("skewed in {stacks:?}"), under("main", "skewed"), 260.0 * MILLISECOND);
    assert_within(0.3, "both threads' short work", under("first_caller", "short_work"), 100.0 * MILLISECOND);
    assert_eq!(under("first_caller", "other_work") + under("second_caller", "short_work"), 0.0, "{stacks:?}");
    assert_within(0.3, "the nested teams", under("main", "inner"), 120.0 * MILLISECOND);
    assert_within(0.3, "the tasks", under("main", "tasks"), 80.0 * MILLISECOND);
}

#[test]
fn gnu_regions_have_their_callers_times_and_imbalance() {
    check_regions(&SshTarget::start(), "gcc");
}

#[test]
fn llvm_regions_have_their_callers_times_and_imbalance() {
    check_regions(&SshTarget::builder().root().start(), "clang-14");
}

#[test]
fn a_stripped_program_has_regions_and_its_spinning_fills_vtunes_columns() {
    let host = host();
    let program = regions("gcc").flags("-s -fno-plt -Wl,-z,now").build_in(host.directory());
    let mut collect = host.command(&["-collect", "hpc-performance", "--", program.to_str().unwrap()]);
    let summary = Outcome::of(collect.env("GOMP_SPINCOUNT", "100000")).success().stdout;
    assert!(summary.contains("Spin Time: ") && summary.contains("Top OpenMP Regions"), "{summary}");

    let table = host.run(&["-R", "hotspots", "-group-by", "module", "-format", "csv"]).success().stdout;
    assert!(table.starts_with("Module\tCPU Time\tCPU Time:Effective Time\tCPU Time:Spin Time\t"), "{table}");
    let times = |module| -> Vec<f64> {
        let row = table.lines().find(|row| row.starts_with(module)).unwrap_or_else(|| panic!("{table}"));
        row.split('\t').skip(1).take(3).map(|time| time.parse().unwrap()).collect()
    };
    let (own, runtime) = (times("regions"), times("libgomp"));
    assert!(own[0] > 0.5 && own[1] == own[0] && runtime[0] > 0.0 && runtime[2] == runtime[0], "{table}");
    let regions = report(&host, "summary")["hpc"]["openmp"]["regions"].take();
    assert_eq!(regions.as_array().unwrap().len(), 9, "{regions}");
}

#[test]
fn two_runtimes_that_python_loads_each_keep_their_own_regions() {
    let host = host();
    for compiler in ["gcc", "clang-14"] {
        regions(compiler).name(compiler).flags("-shared -fPIC").build_in(host.directory());
    }
    let script = "import ctypes\nfor name in 'gcc', 'clang-14': print(name, ctypes.CDLL('./' + name).many_arguments(1))";
    let outcome =
        host.run(&["collect", "hpc-performance", PASSIVE, "--", DEBIAN_PYTHON, "-c", script]).success();
    assert!(measured(&outcome.stdout).values().all(|sum| *sum == 96150.0), "{}", outcome.stdout);
    assert_eq!(host.folded(&["--metric", "region-count"]).total(), 4);
}

#[test]
fn a_runtime_that_is_linked_in_gets_a_warning() {
    let host = host();
    let program = regions("gcc").flags("-static").build_in(host.directory());
    let outcome =
        host.run(&["collect", "hpc-performance", PASSIVE, "--", program.to_str().unwrap()]).success();
    assert!(outcome.stderr.contains("No OpenMP region"), "{}", outcome.stderr);
}

#[test]
fn a_sanitizer_build_still_runs() {
    let host = host();
    let program = fixture("hpc/fine.c").flags("-fopenmp -fsanitize=address").build_in(host.directory());
    let options = ["collect", "hpc-performance", "--return-app-exitcode", "--env=OMP_THREAD_LIMIT=1", "--"];
    host.run(&[&options[..], &[program.to_str().unwrap(), "1"]].concat()).success();
    assert_eq!(host.folded(&["--metric", "region-count"]).total(), 20_000);
}

#[test]
fn an_attached_program_has_spin_time_and_a_word_on_its_regions() {
    let host = host();
    let mut command = Command::new(regions("gcc").build_in(host.directory()));
    command.arg("forever").env("OMP_WAIT_POLICY", "active");
    let program = Running::start(command);
    let tasks = format!("/proc/{}/task", program.pid());
    wait_until("a worker", || std::fs::read_dir(&tasks).unwrap().count() > 1);
    let summary =
        host.run(&["collect", "hpc-performance", "-d", "1", "-p", &program.pid().to_string()]).success();
    assert!(summary.stderr.contains("regions are not recorded"), "{}", summary.stderr);
    assert!(host.folded(&["--metric", "spin-time"]).total() > 0);
}

#[derive(Clone, Copy)]
enum Mpi {
    Mpich,
    Open,
}

impl Mpi {
    fn build(self, source: &str, host: &Host) -> String {
        let (is_fortran, prefix) = (source.ends_with("f90"), open_mpi_prefix().display().to_string());
        let flags = match self {
            Self::Mpich => "-I/usr/include/x86_64-linux-gnu/mpich -lmpichfort -lmpich".to_owned(),
            Self::Open => {
                format!("-I{prefix}/include -L{prefix}/lib -Wl,-rpath,{prefix}/lib -lmpi_mpifh -lmpi")
            }
        };
        let program = fixture(source).compiler(if is_fortran { "gfortran" } else { "gcc" }).flags(&flags);
        program.flags("-fno-inline").build_in(host.directory()).display().to_string()
    }

    fn launcher(self) -> Vec<String> {
        let words = match self {
            Self::Mpich => "mpiexec.hydra -launcher fork -hosts localhost".to_owned(),
            Self::Open => format!(
                "{}/bin/mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,sm",
                open_mpi_prefix().display()
            ),
        };
        words.split(' ').chain(["-n", "2"]).map(String::from).collect()
    }
}

fn check_ranks(mpi: Mpi, source: &str, is_inside: bool) {
    let host = host();
    let (program, launcher) = (mpi.build(source, &host), mpi.launcher());
    let collect = ["collect", "hpc-performance", "--return-app-exitcode", "--"];
    let mut command = host.command(&collect);
    if is_inside {
        command = Command::new(&launcher[0]);
        command
            .args(&launcher[1..])
            .arg(env!("CARGO_BIN_EXE_farprof"))
            .args(collect)
            .current_dir(host.directory());
        command.envs(host.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
    } else {
        command.args(&launcher);
    }
    let own = measured(&Outcome::of(command.arg(program)).success().stdout);
    for rank in ["0", "1"] {
        let filter = format!("rank={rank}");
        let of =
            |metric| host.folded(&["--metric", metric, "--filter", &filter, "--function", "MPI_Allreduce"]);
        let (times, counts) = (of("mpi-time"), of("mpi-count"));
        // A rank can be preempted between its own clock and the call.
        let error = (times.weight("exchange") as f64 - own[rank] * 1e9).abs();
        assert!(error < 0.05 * own["0"] * 1e9 + 30.0 * MILLISECOND, "{own:?} against {times:?}");
        assert_eq!(counts.weight("exchange"), 10, "{counts:?}");
    }
    let found = report(&host, "summary")["hpc"]["mpi"].take();
    let call = found["calls"].as_array().unwrap().iter().find(|call| call["call"] == "MPI_Allreduce");
    assert!(
        call.is_some_and(|call| call["caller"]["function"] == "exchange" && call["count"] == 20),
        "{found}"
    );
    let work = |rank: usize| number(&found["ranks"][rank]["work"]);
    assert!(work(1) > 1.5 * work(0), "{found}");
    // On a loaded machine, starting up can take longer than the work.
    if own["0"] - own["1"] > 0.15 * number(&found["ranks"][0]["elapsed"]) / 1e9 {
        assert!(
            found["waited-for"]["rank"] == 1 && found["waited-for"]["functions"][0]["function"] == "work",
            "{found}"
        );
    }
}

#[test]
fn mpich_from_c_with_farprof_outside_the_launcher() {
    check_ranks(Mpi::Mpich, "hpc/ranks.c", false);
}

#[test]
fn mpich_from_fortran_with_farprof_inside_the_launcher() {
    check_ranks(Mpi::Mpich, "hpc/ranks.f90", true);
}

#[test]
fn open_mpi_from_c_with_farprof_inside_the_launcher() {
    check_ranks(Mpi::Open, "hpc/ranks.c", true);
}

#[test]
fn open_mpi_from_fortran_with_farprof_outside_the_launcher() {
    check_ranks(Mpi::Open, "hpc/ranks.f90", false);
}
