//! Each module's weight, and where its names came from.

use farprof_wire::{ModuleKind, SymbolLevel, SymbolStatus};
use serde::Serialize;

use crate::names::NO_STACK;
use crate::{CUT_STACK, Key, ModuleInfo, Profile, Query, Result, Table, Value};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Modules {
    /// By module first, then by the query's other keys.
    pub table: Table,
    /// For each row, the files of that name. A marker has none.
    pub files: Vec<Vec<ModuleFile>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct ModuleFile {
    pub path: String,
    pub kind: ModuleKind,
    /// In hexadecimal. Empty when there is none.
    pub build_id: String,
    /// `None` when nothing looked for its names.
    pub status: Option<SymbolStatus>,
}

impl ModuleInfo {
    pub fn build_id_hex(&self) -> String {
        self.module.build_id.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl Profile {
    pub fn module_table(&self, query: &Query) -> Result<Modules> {
        let mut keys = vec![Key::Module];
        keys.extend(query.keys_or(&[]).into_iter().filter(|key| *key != Key::Module));
        let table = self.table_by(query, keys)?;
        let mut by_name = rustc_hash::FxHashMap::<Value, Vec<ModuleFile>>::default();
        for info in self.modules.iter().filter(|info| info.module.kind != ModuleKind::Marker) {
            let (path, kind, status) = (info.module.path.clone(), info.module.kind, info.status.clone());
            let file = ModuleFile { path, kind, build_id: info.build_id_hex(), status };
            let files = by_name.entry(info.name.as_str().into()).or_default();
            if !files.contains(&file) {
                files.push(file);
            }
        }
        for row in &table.rows {
            if let Value::Text(name) = &row.keys[0]
                && !by_name.contains_key(&row.keys[0])
            {
                by_name.insert(row.keys[0].clone(), self.kernel_part(name).into_iter().collect());
            }
        }
        let files =
            table.rows.iter().map(|row| by_name.get(&row.keys[0]).cloned().unwrap_or_default()).collect();
        Ok(Modules { table, files })
    }

    /// A loadable module, or BPF. A result holds them as parts of the kernel.
    fn kernel_part(&self, name: &str) -> Option<ModuleFile> {
        let is_marker = [CUT_STACK, NO_STACK, "[unknown]"].contains(&name)
            || self.modules.iter().any(|info| info.name == name);
        let kernel = self.modules.iter().find(|info| info.module.kind == ModuleKind::Kernel && !is_marker)?;
        let own_file = format!("/{}.ko", name.trim_matches(['[', ']']));
        let is_own = |path: &str| path.replace('-', "_").contains(&own_file);
        let mut found = kernel.status.as_ref()?.found.clone();
        found.retain(|path| path.ends_with("/kallsyms") || is_own(path));
        let level =
            if found.iter().any(|path| is_own(path)) { SymbolLevel::Lines } else { SymbolLevel::Symbols };
        let status = Some(SymbolStatus { level, found, ..SymbolStatus::default() });
        Some(ModuleFile { path: name.to_owned(), kind: ModuleKind::Kernel, build_id: String::new(), status })
    }
}
