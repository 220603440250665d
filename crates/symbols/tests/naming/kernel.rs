//! Lines for kernel code, from files that stand in for vmlinux and a loadable module.

use farprof_wire::*;

use super::*;

const RUNNING: u64 = 0xffff_ffff_c012_3000;

/// The lines that a search of `bench` gives to `probe`, had `hidden` run at [`RUNNING`].
fn lines(bench: &Bench, owner: Option<&str>, build_id: &[u8], offset: u64) -> Vec<u32> {
    let mut renamer = Renamer::new(bench.search_dir(""));
    let module = Module { kind: ModuleKind::Kernel, path: "[kernel]".to_owned(), build_id: Vec::new() };
    let identity =
        Identity { owner: owner.map(str::to_owned), build_id: build_id.to_vec(), ..Identity::default() };
    renamer.perform(Task::Open { module, identities: vec![identity], release: "6.1".to_owned() });
    let symbol =
        Symbol { start: RUNNING, size: 64, name: Some("hidden".into()), owner: owner.map(Into::into) };
    let sampled = Sampled { addresses: vec![RUNNING + offset], symbols: vec![symbol], hot: Vec::new() };
    let answer = renamer.perform(Task::Name { id: ModuleId(0), segment: 1, sampled });
    let Ok(Decoded::Names(names)) = SegmentDecoder::default().decode(&answer.chunks[0].parse().unwrap())
    else {
        panic!("no names")
    };
    names[0].lines.iter().flat_map(|entry| &entry.frames).map(|frame| frame.line).collect()
}

#[test]
fn a_randomised_kernel_gets_lines_from_its_own_build_only() {
    let bench = Bench::new();
    let offset = bench.build("-no-pie -Wl,--build-id=0x1234abcd") - bench.address("app", "hidden");
    assert_eq!(lines(&bench, None, &[0x12, 0x34, 0xab, 0xcd], offset), [19, 10, 5]);
    assert_eq!(lines(&bench, None, &[0x12, 0x34, 0xab, 0xce], offset), [0; 0]);
}

#[test]
fn a_module_is_relocated_and_may_be_compressed() {
    for (tools, pack) in [("", "true"), ("", "xz"), ("", "gzip"), ("aarch64-linux-gnu-", "zstd -q --rm")] {
        let bench = Bench::new();
        bench.sh(&format!("{tools}gcc -O2 -g -DSEED=1 -ffunction-sections -r -Wl,--build-id=0x1234abcd app.c -o my-driver.ko"));
        let offset = bench.address("my-driver.ko", "probe") - bench.address("my-driver.ko", "hidden");
        bench.sh(&format!("{pack} my-driver.ko"));
        assert_eq!(
            lines(&bench, Some("[my_driver]"), &[0x12, 0x34, 0xab, 0xcd], offset),
            [19, 10, 5],
            "{pack}"
        );
    }
}
