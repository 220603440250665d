//! Names the runtimes that are not read because of their architecture.

use farprof_capture::LoadedModule;
use farprof_elf::Machine;
use farprof_wire::{Doubt, Note};

/// An export of each.
const EXPORTS: [(&str, &str); 5] = [
    ("JNI_CreateJavaVM", "Java"),
    ("v8dbg_SmiTag", "JavaScript"),
    ("PyCode_Type", "Python"),
    ("ruby_api_version", "Ruby"),
    ("zend_call_function", "PHP"),
];

pub fn is_unread(module: &LoadedModule) -> bool {
    module.elf().is_some_and(|elf| !matches!(elf.machine, Machine::X86_64 | Machine::Aarch64))
}

pub fn note(module: &LoadedModule) -> Option<Note> {
    let elf = module.elf().filter(|_| is_unread(module))?;
    let (_, language) = EXPORTS.iter().find(|(export, _)| elf.export(export).is_some())?;
    let path = &module.definition.path;
    let text = format!("{path} runs {language}, whose frames farprof reads only on x86-64 and aarch64.");
    Some(Note { doubt: Doubt::Nothing, text })
}
