//! Compiles fixture programs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{SshTarget, output};

/// One C, C++ or Rust source file: optimised, with debug data and without frame pointers, unless
/// its flags say otherwise.
#[derive(Clone)]
pub struct Program {
    source: PathBuf,
    name: String,
    compiler: Option<String>,
    flags: Vec<String>,
}

impl Program {
    pub fn new(source: impl Into<PathBuf>) -> Self {
        let source = source.into();
        let name = source.file_stem().expect("a source file").to_string_lossy().into();
        Self { source, name, compiler: None, flags: Vec::new() }
    }

    /// The output's file name. The default is the source's, without its extension.
    pub fn name(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// `musl-gcc`, say. The default follows the source's extension.
    pub fn compiler(self, compiler: &str) -> Self {
        Self { compiler: Some(compiler.into()), ..self }
    }

    /// Takes the GNU cross compiler whose name starts with `triple`, unless one has been named.
    pub fn cross(self, triple: &str) -> Self {
        let driver =
            if self.source.extension().is_some_and(|extension| extension == "c") { "gcc" } else { "g++" };
        Self { compiler: self.compiler.or(Some(format!("{triple}-{driver}"))), ..self }
    }

    /// Flags, split at spaces, that follow the defaults and the source.
    pub fn flags(mut self, flags: &str) -> Self {
        self.flags.extend(flags.split_whitespace().map(String::from));
        self
    }

    /// Builds on the host, and returns the program's path.
    #[track_caller]
    pub fn build_in(&self, directory: &Path) -> PathBuf {
        let program = directory.join(&self.name);
        output(Command::new("env").args(self.arguments(&self.source, &program)));
        program
    }

    /// Builds a copy of the source in the target's home, so that the paths of both the program and
    /// its source exist only there. Returns the program's absolute path.
    #[track_caller]
    pub fn build_on(&self, target: &SshTarget) -> String {
        let file_name = self.source.file_name().unwrap().to_string_lossy();
        let source = target.write(&file_name, fs::read(&self.source).expect("the fixture's source"));
        for header in fs::read_dir(self.source.parent().unwrap()).unwrap().flatten() {
            if header.path().extension().is_some_and(|extension| extension == "h") {
                fs::copy(header.path(), target.path(&header.file_name().to_string_lossy())).unwrap();
            }
        }
        let program = target.absolute(&self.name);
        // Root, with our environment, can reach a toolchain under our home.
        let mut compiler = target.root_command("env");
        compiler.envs(std::env::vars_os()).env("TMPDIR", "/tmp");
        output(compiler.args(self.arguments(source.as_ref(), program.as_ref())));
        std::os::unix::fs::chown(target.path(&program), Some(target.uid()), Some(target.uid())).unwrap();
        program
    }

    fn arguments(&self, source: &Path, program: &Path) -> Vec<String> {
        let (compiler, defaults) = match self.source.extension().and_then(|extension| extension.to_str()) {
            Some("rs") => ("rustc", "-Copt-level=2 -g --edition=2024"),
            Some("cc" | "cpp") => ("g++", "-O2 -g -pthread -fomit-frame-pointer"),
            _ => ("gcc", "-O2 -g -pthread -fomit-frame-pointer"),
        };
        let (source, program) = (source.to_string_lossy(), program.to_string_lossy());
        let words = [self.compiler.as_deref().unwrap_or(compiler)].into_iter().chain(defaults.split(' '));
        words.chain([&*source, "-o", &*program]).map(String::from).chain(self.flags.clone()).collect()
    }
}

/// The lines of `name number` that a fixture prints.
pub fn measured(stdout: &str) -> std::collections::HashMap<String, f64> {
    stdout
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(name, value)| (name.into(), value.parse().unwrap()))
        .collect()
}
