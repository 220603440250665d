//! Every way to ship debug data gives the same answer, and another build's gives none.

use farprof_wire::SymbolLevel;

use super::*;

const SPLIT: &str = "objcopy --only-keep-debug app app.debug; strip app";

#[test]
fn reads_each_version_and_compression() {
    let bench = Bench::new();
    for (flags, then) in [
        ("-gdwarf-4", ""),
        ("-gdwarf-5 -no-pie", ""),
        ("-gdwarf64", ""),
        ("-flto", ""),
        ("", "objcopy -R .debug_aranges app"),
        ("", "objcopy --compress-debug-sections=zlib app"),
        ("", "objcopy --compress-debug-sections=zlib-gnu app"),
        ("", "objcopy --compress-debug-sections=zstd app"),
    ] {
        let probe = bench.build(flags);
        bench.sh(then);
        assert_eq!(chain(&mut bench.open("app", &bench.as_root()), probe), CHAIN, "{flags} {then}");
    }
}

#[test]
fn finds_a_debug_file_by_build_id_through_an_absolute_link() {
    let bench = Bench::new();
    let probe = bench.build("-Wl,--build-id=0x1234abcd");
    bench.sh(SPLIT);
    bench.sh("mkdir -p usr/lib/debug/.build-id/12; ln -s /app.debug usr/lib/debug/.build-id/12/34abcd.debug");
    let mut symbolizer = bench.open("app", &bench.as_root());
    assert_eq!(chain(&mut symbolizer, probe), CHAIN);
    assert_eq!(symbolizer.status().found, ["/usr/lib/debug/.build-id/12/34abcd.debug"]);
}

#[test]
fn follows_a_debug_link_and_checks_its_crc() {
    let bench = Bench::new();
    let probe = bench.build("-Wl,--build-id=none");
    bench.sh(&format!("{SPLIT}; objcopy --add-gnu-debuglink=app.debug app; mkdir -p .debug usr/lib/debug"));
    for step in ["", "mv app.debug .debug", "mv .debug/app.debug usr/lib/debug"] {
        bench.sh(step);
        assert_eq!(chain(&mut bench.open("app", &bench.as_root()), probe), CHAIN, "{step}");
    }
    bench.sh("echo >> usr/lib/debug/app.debug");
    let mut symbolizer = bench.open("app", &bench.as_root());
    assert_eq!(chain(&mut symbolizer, probe), "?");
    assert!(symbolizer.status().advice.unwrap().contains("/usr/lib/debug/app.debug is of another build"));
}

#[test]
fn a_search_directory_matches_by_build_and_not_by_name() {
    for build_id in ["sha1", "none"] {
        let bench = Bench::new();
        bench.build(&format!("-Wl,--build-id={build_id} -USEED -DSEED=2"));
        bench.sh("mkdir -p store/deep/er; mv app store/app; ln -s .. store/deep/loop");
        let probe = bench.build(&format!("-Wl,--build-id={build_id}"));
        bench.sh("cp app whole; strip app");
        assert_eq!(chain(&mut bench.open("app", &bench.search_dir("store")), probe), "?");
        bench.sh("mv whole store/deep/er/anything.bin");
        assert_eq!(chain(&mut bench.open("app", &bench.search_dir("store")), probe), CHAIN);
    }
}

#[test]
fn a_sysroot_is_checked_by_a_hash_of_the_code() {
    let bench = Bench::new();
    let probe = bench.build("-Wl,--build-id=none");
    bench.sh("mkdir -p image/bin; cp app image/bin; strip app");
    let identity = identify(&bench.elf("app"), true);
    let places = Places::on_host(vec![Root::sysroot(&bench.path("image"))], Vec::new(), Vec::new());
    let named = |path: &str| {
        chain(&mut ModuleSymbols::of_build(identity.clone(), &[path.to_owned()], &places), probe)
    };
    assert_eq!(named("/bin/app"), CHAIN);
    bench.sh("mv image/bin/app outside");
    assert_eq!(named("/bin/../../outside"), "?");
    bench.build("-Wl,--build-id=none -USEED -DSEED=2");
    bench.sh("mv app image/bin");
    assert_eq!(named("/bin/app"), "?");
}

#[test]
fn reads_the_file_that_dwz_shares() {
    for form in ["", "--dwarf-5"] {
        let bench = Bench::new();
        let probe = bench.build("");
        bench.sh(&format!("cp app twin; mkdir dwz; dwz {form} -m dwz/common -M dwz/common app twin"));
        assert_eq!(chain(&mut bench.open("app", &bench.as_root()), probe), CHAIN);
        assert_eq!(chain(&mut bench.open("app", &bench.search_dir("dwz")), probe), CHAIN);
        bench.sh("rm dwz/common");
        assert!(bench.open("app", &bench.as_root()).status().advice.unwrap().contains("dwz/common"));
    }
}

#[test]
fn reads_split_units_alone_and_in_packages() {
    for version in [4, 5] {
        let bench = Bench::new();
        let probe = bench.build(&format!("-gsplit-dwarf -gdwarf-{version}"));
        assert_eq!(chain(&mut bench.open("app", &this_machine()), probe), CHAIN);
        bench.sh("mkdir objects; mv *.dwo objects");
        assert_eq!(chain(&mut bench.open("app", &bench.search_dir("objects")), probe), CHAIN);
        let mut alone = bench.open("app", &bench.as_root());
        assert_eq!(chain(&mut alone, probe), "hidden app.c:5");
        assert!(alone.status().advice.unwrap().contains("app.dwo was not found"));
        // GNU dwp packs only version 4.
        if version == 4 {
            bench.sh("dwp objects/*.dwo -o app.dwp");
            assert_eq!(chain(&mut bench.open("app", &bench.as_root()), probe), CHAIN);
        }
    }
}

#[test]
fn reads_a_version_5_package_from_rustc() {
    let bench = Bench::new();
    let source = "#[inline(always)] fn mix() { unsafe { std::arch::asm!(\".globl probe; probe: nop\") } }
                  #[no_mangle] pub fn outer() { mix() }";
    fs::write(bench.path("lib.rs"), source).unwrap();
    bench.sh("rustc -O -g -Cdwarf-version=5 -Csplit-debuginfo=packed -Anamed_asm_labels --crate-type cdylib lib.rs -o app");
    let chain = chain(&mut bench.open("app", &bench.as_root()), bench.address("app", "probe"));
    assert!(
        chain.starts_with("outer lib.rs:2 > ") && chain.contains("3mix") && chain.ends_with(" lib.rs:1"),
        "{chain}"
    );
}

#[test]
fn merges_mini_debug_info_with_the_exports() {
    let bench = Bench::new();
    let (probe, exported) = (bench.build("-rdynamic"), bench.address("app", "exported"));
    bench.sh("objcopy --only-keep-debug app mini; objcopy -S -K hidden mini; xz mini; strip app");
    bench.sh("objcopy --add-section .gnu_debugdata=mini.xz app");
    let mut symbolizer = bench.open("app", &bench.as_root());
    assert_eq!([chain(&mut symbolizer, probe), chain(&mut symbolizer, exported)], ["hidden", "exported"]);
}

#[test]
fn a_stripped_function_has_bounds_and_not_its_neighbours_name() {
    let bench = Bench::new();
    let (probe, hidden) = (bench.build("-rdynamic"), bench.address("app", "hidden"));
    bench.sh("strip app");
    let symbolizer = bench.open("app", &bench.as_root());
    let symbol = symbolizer.symbol(probe).unwrap();
    assert_eq!((symbol.start, symbol.name, symbolizer.status().level), (hidden, None, SymbolLevel::Exports));
}

#[test]
fn a_file_with_no_section_headers_has_its_exports() {
    for linker in ["bfd", "lld"] {
        let bench = Bench::new();
        let probe = bench.build(&format!("-shared -fPIC -fuse-ld={linker}"));
        let exported = bench.address("app", "exported");
        bench.sh("llvm-objcopy --strip-sections app");
        let mut symbolizer = bench.open("app", &bench.as_root());
        assert_eq!([chain(&mut symbolizer, exported), chain(&mut symbolizer, probe)], ["exported", "?"]);
    }
}

#[test]
fn debug_data_past_the_memory_limit_leaves_the_symbols() {
    let bench = Bench::new();
    let probe = bench.build("-gz");
    let mut symbolizer = bench.open("app", &Places::on_target(&Default::default(), 100));
    assert_eq!(chain(&mut symbolizer, probe), "hidden");
    assert!(symbolizer.status().advice.unwrap().contains("memory limit"));
}

#[test]
fn packed_debug_data_that_grows_a_hundredfold_is_left_out() {
    let bench = Bench::new();
    let probe = bench.build("");
    bench.sh("objcopy --only-keep-debug app mini; truncate -s 100M mini; xz -0 mini; strip app");
    bench.sh("objcopy --add-section .gnu_debugdata=mini.xz app");
    assert_eq!(chain(&mut bench.open("app", &bench.as_root()), probe), "?");
}
