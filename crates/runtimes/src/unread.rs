//! Names the runtimes that are not read because of their architecture.

use farprof_capture::LoadedModule;
use farprof_elf::Machine;
use farprof_wire::{Doubt, Note};

/// What each one's file is called, between any `lib` and its version.
const FILES: [(&str, &str); 5] =
    [("jvm", "Java"), ("node", "JavaScript"), ("python", "Python"), ("ruby", "Ruby"), ("php", "PHP")];

pub fn is_unread(module: &LoadedModule) -> bool {
    module.elf().is_some_and(|elf| !matches!(elf.machine, Machine::X86_64 | Machine::Aarch64))
}

pub fn note(module: &LoadedModule) -> Option<Note> {
    let path = is_unread(module).then_some(&module.definition.path)?;
    let file = path.rsplit('/').next()?.trim_start_matches("lib");
    let stem = file.split(|letter: char| letter.is_ascii_digit() || ".-".contains(letter)).next()?;
    let (_, language) = FILES.iter().find(|(own, _)| *own == stem)?;
    let text = format!("{path} runs {language}, whose frames farprof reads only on x86-64 and aarch64.");
    Some(Note { doubt: Doubt::Nothing, text })
}
