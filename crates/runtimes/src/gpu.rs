//! Frames for the kernels and copies that run on a GPU. Their source puts them in stacks itself.

use farprof_capture::{LoadedModule, TaskEvent, Walked};
use farprof_wire::{Frame, ModuleKind};

use crate::names::{FrameNames, Name};
use crate::{Context, Rewritten, Runtime, Runtimes, Setup};

pub(crate) struct Gpu(FrameNames);

impl Gpu {
    pub fn new(setup: &mut Setup) -> Self {
        Self(FrameNames::new(ModuleKind::Named, farprof_wire::gpu::MODULE, "[unknown kernel]", setup))
    }
}

impl Runtime for Gpu {
    fn observe(&mut self, _: &TaskEvent, _: Option<&LoadedModule>, _: &mut Context) {}

    fn is_in_use(&self) -> bool {
        false
    }

    fn rewrite(&mut self, _: &mut Walked, _: &mut Vec<Frame>, _: &mut Context) -> Rewritten {
        Rewritten::No
    }

    fn names(&mut self) -> Option<&mut FrameNames> {
        Some(&mut self.0)
    }
}

impl Runtimes {
    /// A new frame with this name, which may be mangled.
    pub fn add_gpu_frame(&mut self, name: &str) -> Option<Frame> {
        Some(self.get::<Gpu>()?.0.add(Some(Name::plain(name))))
    }
}
