//! Names the hexadecimal addresses on stdin, as `llvm-symbolizer --no-demangle` would. The
//! benchmark times it: `cargo run --release -p farprof-symbols --example name FILE`.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufWriter, Write};

use farprof_elf::Elf;
use farprof_symbols::{Depth, Lookup, ModuleSymbols, Places};

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("usage: name FILE < ADDRESSES")?;
    let text = io::read_to_string(io::stdin())?;
    let addresses =
        text.split_whitespace().map(|word| u64::from_str_radix(word.trim_start_matches("0x"), 16));
    let mut addresses = addresses.collect::<Result<Vec<_>, _>>()?;
    addresses.sort_unstable();
    addresses.dedup();

    let places = Places::on_target(&Default::default(), u64::MAX);
    let mut symbolizer =
        ModuleSymbols::of_file(Elf::open(&File::open(&path)?)?, &path, &places, Depth::Lines);
    let mut lines = symbolizer.lines(&addresses).into_iter().peekable();
    let mut out = BufWriter::new(io::stdout().lock());
    for address in addresses {
        let symbol = symbolizer.symbol(address).and_then(|symbol| symbol.name);
        let frames = lines
            .next_if(|entry| entry.address == address)
            .map_or(vec![Default::default()], |entry| entry.frames);
        writeln!(out, "{address:#x}")?;
        for frame in frames.iter().rev() {
            let function = frame.function.as_deref().or(symbol.as_deref()).unwrap_or("??");
            writeln!(out, "{function}\n{}:{}", frame.file.as_deref().unwrap_or("??"), frame.line)?;
        }
    }
    Ok(out.flush()?)
}
