//! Keeps track of the processes that run an interpreter.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use farprof_capture::{LoadedModule, TaskEvent};
use farprof_log::info;
use farprof_wire::ModuleId;
use rustc_hash::FxHashMap;

use crate::{Context, new_program};

/// How to tell an interpreter's module, whose layout is an `L`.
pub struct Language<L> {
    pub name: &'static str,
    /// An error says which unknown version it is.
    pub recognise: fn(&LoadedModule) -> Option<Result<L, String>>,
    /// Says which versions can be read.
    pub known: &'static str,
    /// Whether a child goes on interpreting before it calls exec.
    pub survives_fork: bool,
}

pub struct Programs<L, P> {
    language: Language<L>,
    /// Every module that has been mapped. `None` if it holds no interpreter that can be read.
    pub modules: FxHashMap<ModuleId, Option<Rc<L>>>,
    /// Each with the module of its interpreter.
    pub processes: FxHashMap<u32, (ModuleId, P)>,
}

impl<L, P> Programs<L, P> {
    pub fn new(language: Language<L>) -> Self {
        Self { language, modules: FxHashMap::default(), processes: FxHashMap::default() }
    }

    /// Calls `start` if the event shows a new process of the language.
    pub fn observe(
        &mut self,
        event: &TaskEvent,
        module: Option<&LoadedModule>,
        context: &mut Context,
        start: impl FnOnce(u32, &Rc<L>, &mut Context) -> P,
    ) {
        if let Some(pid) = new_program(event) {
            self.processes.remove(&pid);
        }
        let Language { name, recognise, known, survives_fork } = self.language;
        let (pid, module) = match (*event, module) {
            (TaskEvent::Map { pid, .. }, Some(module)) => {
                self.modules.entry(module.id).or_insert_with(|| {
                    recognise(module)?
                        .map(Rc::new)
                        .map_err(|what| context.unknown_version(module, &what, known))
                        .ok()
                });
                (pid, module.id)
            }
            (TaskEvent::Fork { pid, parent_pid, .. }, _) if survives_fork => {
                match self.processes.get(&parent_pid) {
                    Some(&(module, _)) => (pid, module),
                    None => return,
                }
            }
            _ => return,
        };
        if let (Some(Some(layout)), Entry::Vacant(entry)) =
            (self.modules.get(&module), self.processes.entry(pid))
        {
            info!("pid {pid} runs {name}");
            context.schedule.expect();
            entry.insert((module, start(pid, layout, context)));
        }
    }
}
