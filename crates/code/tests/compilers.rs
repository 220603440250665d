//! Loops and their widths, against what the compilers say that they did.

use std::process::Command;

use farprof_code::{Function, InstructionSet};
use object::{Object, ObjectSection};

const X86: InstructionSet = InstructionSet::X86_64;
const GCC: &str = "-O3 -fopt-info-vec-optimized";
const CLANG: &str = "-O2 -Rpass=loop-vectorize -fno-caret-diagnostics";

/// The bits in a vector, as one line of a report gives them. LLVM's counts elements.
fn reported_bits(remark: &str, function: &str, scalable_bits: u32) -> Option<u32> {
    let number_after =
        |words: &str| remark.split_once(words)?.1.split([' ', ',']).next()?.parse::<u32>().ok();
    let element = match function {
        "axpy" | "in_order" => 64,
        "mask" => 8,
        _ => 32,
    };
    let bytes = number_after("loop vectorized using ").map(|bytes| 8 * bytes);
    let scalable = remark.contains("variable length vectors").then_some(scalable_bits);
    bytes.or(scalable).or(number_after("vectorization width: ").map(|elements| elements * element))
}

fn check(file: &str, compiler: &str, set: InstructionSet) {
    let source = format!("{}/tests/fixtures/{file}", env!("CARGO_MANIFEST_DIR"));
    let object = tempfile::NamedTempFile::new().unwrap();
    let mut words = compiler.split(' ');
    let mut command = Command::new(words.next().unwrap());
    let output = command
        .args(words)
        .args(["-ffunction-sections", "-c", &source, "-o"])
        .arg(object.path())
        .output()
        .unwrap();
    let report = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{report}");
    let bytes = std::fs::read(object.path()).unwrap();
    let object = object::File::parse(&*bytes).unwrap();

    let mut vectorized = 0;
    for (line, text) in std::fs::read_to_string(&source).unwrap().lines().enumerate().skip(1) {
        let name = text.split([' ', '(']).nth(1).unwrap();
        let code = object.section_by_name(&format!(".text.{name}")).unwrap().data().unwrap();
        let function = Function::decode(set, 0x1000, code, |_| Default::default()).unwrap();
        let bodies: Vec<_> = (0..function.loops.len()).map(|index| function.body_of(index)).collect();
        let remarks = report.lines().filter(|remark| remark.contains(&format!("{file}:{}:", line + 1)));
        let reported = remarks.filter_map(|remark| reported_bits(remark, name, 256)).max().unwrap_or(0);
        let context = format!("{name} by {compiler}: {bodies:?}\n{report}");

        let widest = bodies.iter().map(|body| body.vector_bits).max().unwrap_or(0);
        assert_eq!(widest, if name == "in_order" { 0 } else { reported }, "{context}");
        vectorized += u32::from(widest > 0);
        let depth = function.loops.iter().map(|found| found.depth).max().unwrap_or(0);
        let expected = [("straight", 0), ("nested", 2)].into_iter().find(|known| known.0 == name);
        // A compiler may turn one case of a switch into a loop of its own.
        assert_eq!(
            if name == "machine" { depth.min(1) } else { depth },
            expected.map_or(1, |known| known.1),
            "{context}"
        );
        if name != "carried" {
            assert_eq!(bodies.iter().any(|body| body.sums_in_order), name == "in_order", "{context}");
        }
        assert_eq!(bodies.iter().any(|body| body.mix.divisions > 0), name == "ratio", "{context}");
        assert!(name != "chase" || bodies[0].chases_pointers, "{context}");
        assert!(
            name != "machine" || bodies.iter().map(|body| body.mix.calls).sum::<usize>() >= 6,
            "{context}"
        );
    }
    // This GCC has no vectors for RISC-V.
    assert!(
        vectorized >= 2 || compiler.starts_with("riscv"),
        "{compiler} vectorized too little to check\n{report}"
    );
}

#[test]
fn gcc_and_gfortran_on_x86() {
    for machine in ["x86-64", "haswell", "skylake-avx512 -mprefer-vector-width=512"] {
        check("kernels.c", &format!("gcc {GCC} -march={machine}"), X86);
        check("kernels.f90", &format!("gfortran {GCC} -march={machine}"), X86);
    }
}

#[test]
fn clang_on_x86() {
    for machine in ["x86-64", "haswell"] {
        check("kernels.c", &format!("clang-14 {CLANG} -march={machine}"), X86);
    }
}

#[test]
fn neon_and_sve() {
    let set = InstructionSet::Aarch64 { scalable_bits: 256 };
    check("kernels.c", &format!("aarch64-linux-gnu-gcc {GCC}"), set);
    check("kernels.c", &format!("aarch64-linux-gnu-gcc {GCC} -march=armv8.2-a+sve"), set);
    check("kernels.c", &format!("clang-14 {CLANG} --target=aarch64-linux-gnu"), set);
}

#[test]
fn thumb_and_arm_with_neon() {
    for mode in ["thumb", "arm"] {
        check(
            "kernels.c",
            &format!("arm-linux-gnueabihf-gcc {GCC} -m{mode} -mcpu=cortex-a7 -mfpu=neon"),
            InstructionSet::Arm,
        );
    }
}

#[test]
fn riscv() {
    check(
        "kernels.c",
        &format!("riscv64-linux-gnu-gcc {GCC} -fno-tree-vectorize"),
        InstructionSet::Riscv64 { scalable_bits: 128 },
    );
}
