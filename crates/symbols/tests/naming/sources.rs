//! Which source is embedded, and when it is doubted.

use farprof_wire::{Record, SourceSpan, SourceText};

use super::*;

fn read(spans: &[SourceSpan], places: &Places) -> Vec<SourceText> {
    let records = SourceLog::default().read(spans.to_vec(), places).into_iter();
    records.filter_map(|record| if let Record::Source(text) = record { Some(text) } else { None }).collect()
}

fn spans(bench: &Bench, address: u64) -> Vec<SourceSpan> {
    let mut places = this_machine();
    places.built = seconds(bench.path("app").metadata());
    let mut symbolizer = bench.open("app", &places);
    let function = symbolizer.function(address).unwrap();
    farprof_symbols::SegmentNames::new(1, 0).add_lines(
        Default::default(),
        &mut symbolizer,
        function,
        &[address],
    )
}

fn source_dir(bench: &Bench) -> Places {
    Places::on_host(Vec::new(), Vec::new(), vec![bench.path("copy")])
}

#[test]
fn embeds_a_function_and_what_it_inlines_but_not_its_neighbours() {
    let bench = Bench::new();
    let spans = spans(&bench, bench.build(""));
    let texts = read(&spans, &this_machine());
    let all: String = texts.iter().map(|text| text.text.as_str()).collect();
    assert!(["line 5", "line 10", "line 19", "long hidden("].iter().all(|line| all.contains(line)), "{all}");
    assert!(!all.contains("getenv") && !all.contains("int main"), "{all}");
    assert!(texts.iter().all(|text| text.doubt.is_none()));

    bench.sh("touch -d tomorrow app.c");
    assert!(read(&spans, &this_machine())[0].doubt.as_ref().unwrap().contains("may have changed"));
    assert_eq!(
        read(&spans, &Places::on_host(vec![Root::installed_debug_files()], Vec::new(), Vec::new())),
        []
    );
}

#[test]
fn the_longest_suffix_wins() {
    let bench = Bench::new();
    bench.sh("mkdir -p copy/a/net copy/disk; echo net > copy/a/net/io.c; echo disk > copy/disk/io.c; echo top > copy/io.c");
    let text = |path: &str| {
        let span = SourceSpan { path: path.to_owned(), first_line: 1, last_line: 1, md5: None, built: None };
        read(&[span], &source_dir(&bench)).pop().map(|text| (text.text, text.doubt.is_some()))
    };
    assert_eq!(text("/build/src/net/io.c"), Some(("net\n".to_owned(), false)));
    assert_eq!(text("/build/src/io.c"), Some(("top\n".to_owned(), true)));
    assert_eq!(text("/usr/include/io.c"), None);
}

#[test]
fn a_checksum_refuses_an_edit_but_not_other_line_ends() {
    let bench = Bench::new();
    // GCC writes no checksums, so this is the assembly that Clang would write.
    let sum = bench
        .sh("mkdir copy; printf 'long triple(long x) {\\n    return x * 3;\\n}\\n' | tee lib.c | md5sum");
    let file = format!("\"/build\" \"lib.c\" md5 0x{}", &sum[..32]);
    let code = ".type triple, @function\ntriple:\n.loc 1 2\nnop\n.size triple, .-triple";
    fs::write(bench.path("lib.s"), format!(".file 0 {file}\n.file 1 {file}\n.text\n{code}\n")).unwrap();
    bench.sh("as --gdwarf-5 lib.s -o lib.o; ld -shared lib.o -o app");
    let spans = spans(&bench, bench.address("app", "triple"));
    bench
        .sh("{ printf '\\357\\273\\277'; sed 's/$/\\r/' lib.c; } > copy/lib.c; touch -d tomorrow copy/lib.c");
    let text = read(&spans, &source_dir(&bench)).remove(0);
    assert!(text.text.contains("return x * 3;\n") && text.doubt.is_none(), "{text:?}");
    bench.sh("sed s/3/4/ lib.c > copy/lib.c");
    let text = read(&spans, &source_dir(&bench)).remove(0);
    assert!(text.text.is_empty() && text.doubt.unwrap().contains("checksum differs"));
}
