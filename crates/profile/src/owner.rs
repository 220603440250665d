//! Whose code a frame is, so that the time of the kernel and of libraries can be charged to the program's
//! own function that called them.

use farprof_wire::ModuleKind;

use crate::{Error, Place, Profile, Result};

/// Where packages put shared libraries, and interpreters their modules. Programs there are still programs.
const LIBRARY_DIRECTORIES: [&str; 5] = ["/lib", "/usr/lib", "/nix/store/", "/opt/intel/", "/usr/local/cuda"];
const PACKAGE_DIRECTORIES: [&str; 6] =
    ["/site-packages/", "/dist-packages/", "/node_modules/", "/lib/python", "/gems/", "/lib/ruby/"];
/// The runtimes of compilers and the like, wherever they are installed.
const LIBRARY_MODULES: [&str; 29] = [
    "libfarprof-",
    "libOpenCL",
    "ld-",
    "libc.so",
    "libc-2.",
    "libm.so",
    "libm-2.",
    "libmvec",
    "libpthread",
    "libgcc_s",
    "libstdc++",
    "libc++",
    "libgfortran",
    "libgomp",
    "libomp",
    "libiomp",
    "libmpi",
    "libopenblas",
    "libmkl_",
    "libjvm.",
    "libpython",
    "libcuda",
    "libjemalloc",
    "libtcmalloc",
    "[vdso]",
    "libnode.",
    "libruby",
    "node:",
    "<internal:",
];
/// Standard libraries that are compiled into the program.
const LIBRARY_FILES: [&str; 4] = ["/usr/include/", "/include/c++/", "/rustc/", "/rust/deps/"];
const LIBRARY_FUNCTIONS: [&str; 13] = [
    "std::",
    "alloc::",
    "core::",
    "hashbrown::",
    "__gnu_cxx::",
    "operator new",
    "__rust",
    "__rdl_",
    "__libc_",
    "runtime.",
    "v8::",
    "node::",
    "[unknown ",
];

/// Which frames of a stack are shown. A hidden frame's weight goes to its nearest caller that is shown,
/// and a stack with no frame to show stays as it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum StackMode {
    #[default]
    All,
    NoKernel,
    /// The program's own code.
    Own,
    /// That, and each function of a library that it calls.
    OwnPlusOne,
}

impl StackMode {
    const NAMES: [(&str, Self); 4] = [
        ("all", Self::All),
        ("no-kernel", Self::NoKernel),
        ("own", Self::Own),
        ("own-plus-one", Self::OwnPlusOne),
    ];

    pub fn named(name: &str) -> Result<Self> {
        let known = Self::NAMES.into_iter().find(|known| known.0 == name);
        known
            .map(|known| known.1)
            .ok_or_else(|| Error::unknown("stack mode", name, Self::NAMES.map(|known| known.0)))
    }

    pub fn name(self) -> &'static str {
        Self::NAMES.into_iter().find(|known| known.1 == self).map_or("", |known| known.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    Program,
    Library,
    Kernel,
    /// A marker, such as `[unsampled]`.
    Nobody,
}

/// Whether the function is from a language's standard library, by its name and its source file.
pub(crate) fn is_standard(place: &Place) -> bool {
    let function = place.function.trim_start_matches('<');
    LIBRARY_FUNCTIONS.iter().any(|start| function.starts_with(start))
        || place.file.is_some_and(|file| LIBRARY_FILES.iter().any(|part| file.contains(part)))
}

fn is_library_module(name: &str) -> bool {
    LIBRARY_MODULES.iter().any(|start| name.starts_with(start))
}

fn is_packaged(path: &str) -> bool {
    LIBRARY_DIRECTORIES.iter().any(|start| path.starts_with(start))
        || PACKAGE_DIRECTORIES.iter().any(|part| path.contains(part))
}

impl Profile {
    pub(crate) fn owner_of(&self, place: &Place) -> Owner {
        let is_packaged_library = || {
            let info = match place.address {
                Some((index, _)) => self.modules.get(index as usize),
                None => self.modules.iter().find(|info| info.name == place.module),
            };
            info.is_some_and(|info| is_packaged(&info.module.path))
        };
        let is_library = match place.kind {
            Some(ModuleKind::Kernel) => return Owner::Kernel,
            None | Some(ModuleKind::Marker) => return Owner::Nobody,
            Some(ModuleKind::Jit | ModuleKind::Named) if place.file.is_some_and(is_packaged) => true,
            Some(_) => {
                place.module.contains(".so") && is_packaged_library() || is_library_module(place.module)
            }
        };
        let is_glue = place.function == "_start" || place.function.ends_with("@plt");
        if is_library || is_glue || is_standard(place) { Owner::Library } else { Owner::Program }
    }
}

/// What a walk from a stack's outermost frame has met so far.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Met {
    NothingShown,
    ShownLast,
    HiddenLast,
}

/// What to do with the next frame of that walk.
pub(crate) enum Step {
    Keep,
    Skip,
    /// Keep it, and drop those before it, which were kept in case there was nothing else.
    Restart,
}

impl StackMode {
    pub(crate) fn step(self, met: &mut Met, owner: Owner) -> Step {
        let is_hidden = match owner {
            Owner::Nobody => return Step::Keep,
            Owner::Program => false,
            Owner::Library => matches!(self, Self::Own | Self::OwnPlusOne),
            Owner::Kernel => self != Self::All,
        };
        let step;
        (step, *met) = match (*met, is_hidden) {
            (Met::NothingShown, true) => (Step::Keep, Met::NothingShown),
            (Met::NothingShown, false) => (Step::Restart, Met::ShownLast),
            (Met::ShownLast, true) if self == Self::OwnPlusOne => (Step::Keep, Met::HiddenLast),
            (_, true) => (Step::Skip, Met::HiddenLast),
            (_, false) => (Step::Keep, Met::ShownLast),
        };
        step
    }
}
