//! Names the static variable at an address, so that a lock shows as more than a number.

use farprof_capture::{AddressSpace, LoadedModule};
use farprof_wire::Frame;
use object::{Object, ObjectSymbol, SymbolKind};
use rustc_hash::FxHashMap;

/// Each takes a pass over a symbol table, which must not go on for a large array of locks.
const MAX_LOOK_UPS: usize = 1024;

#[derive(Default)]
pub struct Variables {
    /// Where each module's memory ends.
    ends: FxHashMap<farprof_wire::ModuleId, u64>,
    names: FxHashMap<Frame, Option<String>>,
}

impl Variables {
    /// Such as `mutex` or `queue+0x28`.
    pub fn name(&mut self, space: &AddressSpace, address: u64) -> Option<&str> {
        // Only code is mapped here, and a module's variables follow its code.
        let (start, module, first) = space.modules().take_while(|piece| piece.0.0 <= address).last()?;
        let frame = Frame { module: module.id, address: first.0.wrapping_add(address - start.0) };
        let end =
            *self.ends.entry(module.id).or_insert_with(|| module.elf().map_or(0, |elf| elf.extent().end));
        if frame.address < end && self.names.len() < MAX_LOOK_UPS {
            self.names.entry(frame).or_insert_with(|| look_up(module, frame.address));
        }
        self.names.get(&frame)?.as_deref()
    }
}

fn look_up(module: &LoadedModule, address: u64) -> Option<String> {
    let file = module.elf()?.object().ok()?;
    let symbol = file.symbols().chain(file.dynamic_symbols()).find(|symbol| {
        symbol.kind() == SymbolKind::Data && address.wrapping_sub(symbol.address()) < symbol.size()
    })?;
    let name = farprof_demangle::function_name(symbol.name().ok()?);
    Some(match address - symbol.address() {
        0 => name,
        offset => format!("{name}+{offset:#x}"),
    })
}
