//! What the instructions say of a frame, against the tables that a compiler wrote.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use farprof_elf::{Elf, ElfAddr};
use farprof_unwind::linked::Flow;
use farprof_unwind::sweep::{Item, sweep};
use farprof_unwind::{Arch, Binary, ElfTables, Followed, Placed, Rule, Way};

#[derive(Debug, Default)]
struct Tally {
    tried: usize,
    confirmed: usize,
    refuted: usize,
    /// Of the functions, those whose likely bounds start where their table does.
    functions: usize,
    found: usize,
}

fn open(path: &str) -> Arc<Elf> {
    Arc::new(Elf::open(&File::open(path).unwrap()).unwrap())
}

/// Compares the frame's size at one instruction in `stride`, and at as many of the calls.
fn compare(path: &str, debug_file: &str, stride: usize) -> Tally {
    let (plain, mut listed) = (ElfTables::new(open(path)).unwrap(), ElfTables::new(open(path)).unwrap());
    listed.set_debug_frame(ElfTables::debug_frame_of(&open(debug_file)).unwrap_or_default());
    let (arch, text) = (plain.tables().arch, plain.elf().section(".text").unwrap());
    let code = Placed { address: text.address.0, bytes: &plain.elf().bytes()[text.stored] };
    let (mut tally, mut count, mut faults) = (Tally::default(), 0, BTreeMap::<_, Vec<u64>>::new());
    let is_entry =
        |address| listed.function_bounds(ElfAddr(address)).is_some_and(|bounds| bounds.start.0 == address);
    sweep(
        arch,
        code,
        |address| arch == Arch::Arm && is_entry(address),
        |pc, item| {
            let (Item::Code(instruction, _), pc) = (item, pc & !1) else { return };
            if path != debug_file && is_entry(pc) {
                let last = listed.function_bounds(ElfAddr(pc)).unwrap();
                let middle = ElfAddr((last.start.0.midpoint(last.end.0) - 1) & !1).max(last.start);
                tally.functions += 1;
                let is_found = [last.start, middle]
                    .iter()
                    .all(|at| plain.likely_bounds(*at).is_none_or(|bounds| bounds.start.0 == pc));
                tally.found += usize::from(is_found);
                faults.entry("bounds").or_default().extend((!is_found).then_some(pc));
            }
            count += 1;
            if count % stride != 0 {
                return;
            }
            // An odd address is that of a call, where the table alone decides.
            let Rule::Simple { from_frame_pointer: false, cfa_offset: size, .. } =
                listed.rule(ElfAddr(pc + 1))
            else {
                return;
            };
            if instruction.is_padding || listed.function_bounds(ElfAddr(pc)).is_none() {
                return;
            }
            let is_call = matches!(instruction.flow, Flow::Call(_));
            let follow = |way| {
                plain.follow(ElfAddr(pc + if is_call { instruction.length.into() } else { 0 }), is_call, way)
            };
            let to_return = follow(Way::ToReturn);
            let followed =
                to_return.filter(Followed::is_sure).or_else(|| follow(Way::FromEntry)).or(to_return);
            tally.tried += 1;
            match followed.map(|followed| followed.rule(arch)) {
                Some(Some(Rule::Simple { from_frame_pointer: false, cfa_offset, .. }))
                    if cfa_offset != size =>
                {
                    tally.refuted += 1;
                    faults.entry(if is_call { "refuted calls" } else { "refuted" }).or_default().push(pc);
                }
                Some(_) => tally.confirmed += 1,
                None => faults.entry(if is_call { "unknown calls" } else { "unknown" }).or_default().push(pc),
            }
        },
    );
    for (kind, mut addresses) in faults {
        let count = addresses.len();
        addresses.dedup_by_key(|address| listed.function_bounds(ElfAddr(*address)));
        println!(
            "{count} {kind}, in {} functions: {:x?}",
            addresses.len(),
            Vec::from_iter(addresses.iter().step_by(addresses.len() / 24 + 1))
        );
    }
    tally
}

#[test]
#[ignore = "it measures FARPROF_COMPARED: a file, and the one that has its .debug_frame"]
fn any_file_agrees_with_its_tables() {
    let files = std::env::var("FARPROF_COMPARED").unwrap();
    let (path, debug_file) = files.split_once(' ').unwrap_or((&files, &files));
    let tally = compare(path, debug_file, 11);
    println!("{tally:?}");
    assert!(tally.refuted * 200 < tally.tried);
}

#[test]
fn instructions_agree_with_the_c_librarys_tables() {
    for triple in ["riscv64-linux-gnu", "aarch64-linux-gnu"] {
        let path = format!("/usr/{triple}/lib/libc.so.6");
        let tally = compare(&path, &path, 101);
        assert!(tally.tried > 500 && tally.confirmed * 100 > tally.tried * 97, "{triple}: {tally:?}");
        assert!(tally.refuted * 200 < tally.tried, "{triple}: {tally:?}");
    }
}
