//! Finds the files that hold a module's debug data, and checks that they are of its build.

use std::io::{self, Read};
use std::sync::Arc;

use farprof_elf::{Elf, ElfError};
use farprof_log::{Logged, info};
use farprof_wire::Identity;
use object::{Object, ObjectSection, SectionKind};

use crate::hex;
use crate::places::{DEBUG_DIRECTORY, Located, Places, file_name};

const CHEAP_CODE_BYTES: u64 = 8 << 20;

/// A file that has been opened.
#[derive(Clone)]
pub struct Found {
    pub elf: Arc<Elf>,
    pub place: Located,
}

impl Found {
    pub fn open(place: Located, places: &Places) -> Option<Self> {
        let file = place.open()?;
        let limit = unpacked_limit(file.metadata().ok()?.len(), places);
        let elf = match place.file.extension().and_then(|extension| extension.to_str()) {
            Some("xz") => unpack_xz(io::BufReader::new(file), limit),
            Some("gz") => unpack(flate2::read::GzDecoder::new(file), limit),
            Some("zst") => unpack(
                ruzstd::decoding::StreamingDecoder::new(file)
                    .ok_or_log(format_args!("unpack {}", place.shown))?,
                limit,
            ),
            _ => Elf::open(&file),
        };
        Some(Self { elf: Arc::new(elf.ok_or_log(format_args!("read {} as ELF", place.shown))?), place })
    }

    pub fn has_dwarf(&self) -> bool {
        self.elf.section(".debug_info").is_some()
    }
}

/// Real files shrink about five times, and the rest leaves room for xz's largest dictionary.
fn unpacked_limit(packed_bytes: u64, places: &Places) -> u64 {
    packed_bytes.saturating_mul(100).saturating_add(80 << 20).min(places.memory_left())
}

fn unpack(from: impl Read, limit: u64) -> Result<Elf, ElfError> {
    let mut bytes = Vec::new();
    if from.take(limit).read_to_end(&mut bytes)? as u64 == limit {
        return Err(ElfError::TooLarge(limit));
    }
    Elf::from_bytes(bytes)
}

fn unpack_xz(from: impl Read, limit: u64) -> Result<Elf, ElfError> {
    let limit_kb = (limit >> 10).try_into().unwrap_or(u32::MAX);
    unpack(lzma_rust2::XzReader::new_mem_limit(from, true, limit_kb), limit)
}

/// The symbols that Fedora and its kin leave in a stripped file.
pub fn mini_debug_info(elf: &Elf, places: &Places) -> Option<Arc<Elf>> {
    let packed = &elf.bytes()[elf.section(".gnu_debugdata")?.stored];
    unpack_xz(packed, unpacked_limit(packed.len() as u64, places))
        .ok_or_log("unpack .gnu_debugdata")
        .map(Arc::new)
}

/// What other files must agree with, to be taken for the same build as `elf`.
///
/// Hashing reads all the code, so a large file that has symbols of its own is hashed only if
/// it `needs_others` for its names.
pub fn identify(elf: &Elf, needs_others: bool) -> Identity {
    let is_cheap =
        || elf.segments.iter().all(|segment| !segment.executable || segment.file_size <= CHEAP_CODE_BYTES);
    let is_hashed =
        elf.build_id.is_empty() && (needs_others || is_cheap() || elf.section(".symtab").is_none());
    let link = elf.object().ok().and_then(|file| file.gnu_debuglink().ok()?);
    Identity {
        owner: None,
        build_id: elf.build_id.clone(),
        debug_link: link.map(|(name, crc)| (String::from_utf8_lossy(name).into_owned(), crc)),
        code_crc: is_hashed.then(|| code_crc(elf)).flatten(),
    }
}

/// Covers the code and its addresses, but not the ELF header, which stripping changes.
fn code_crc(elf: &Elf) -> Option<u32> {
    let (file, mut crc, mut length) = (elf.object().ok()?, crc32fast::Hasher::new(), 0);
    for section in file.sections().filter(|section| section.kind() == SectionKind::Text) {
        let code = section.data().ok()?;
        length += code.len();
        // Only sections that overlap can add up to more than the file.
        (length <= elf.bytes().len()).then_some(())?;
        crc.update(&section.address().to_le_bytes());
        for piece in code.chunks(CHEAP_CODE_BYTES as usize) {
            crc.update(piece);
            elf.release_pages();
        }
    }
    (length > 0).then(|| crc.finalize())
}

fn is_same_build(wanted: &Identity, elf: &Elf) -> bool {
    if !wanted.build_id.is_empty() {
        return elf.build_id == wanted.build_id;
    }
    wanted.code_crc.is_some_and(|crc| code_crc(elf) == Some(crc))
        || wanted.debug_link.as_ref().is_some_and(|(_, crc)| crc32fast::hash(elf.bytes()) == *crc)
}

/// The file with a build's code, which a debug file lacks. It was at `path`.
pub fn binary(build_id: &[u8], path: &str, places: &Places) -> Option<Arc<Elf>> {
    if build_id.is_empty() {
        return None;
    }
    let renamed = std::iter::once(()).flat_map(|()| places.search.with_build_id(build_id));
    let candidates = places.candidates(path).chain(renamed.map(|file| Located::at(file)));
    let has_code = |elf: &Elf| elf.section(".text").is_some() || elf.section(".shstrtab").is_none();
    let mut files = candidates.filter_map(|place| Some(Found::open(place, places)?.elf));
    files.find(|elf| elf.build_id == build_id && has_code(elf))
}

fn directory_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(directory, _)| directory)
}

/// One search, and the account of it.
pub struct Search<'a> {
    places: &'a Places,
    wanted: &'a Identity,
    /// Files of the right build. The last has DWARF, if any has.
    pub found: Vec<Found>,
    pub searched: Vec<String>,
    /// A file that had the right name, but was of another build.
    pub other_build: Option<String>,
}

impl<'a> Search<'a> {
    pub fn new(places: &'a Places, wanted: &'a Identity) -> Self {
        Self { places, wanted, found: Vec::new(), searched: Vec::new(), other_build: None }
    }

    /// Looks by build-id, at `paths` and for the debug link beside them, in the user's
    /// directories, and last on a server. Stops at the first file with DWARF.
    pub fn run(mut self, paths: &[String]) -> Self {
        let (places, wanted) = (self.places, self.wanted);
        let id = hex(&wanted.build_id);
        let mut usual = Vec::new();
        if let Some((first, rest)) = id.split_at_checked(2) {
            usual.push(format!("{DEBUG_DIRECTORY}/.build-id/{first}/{rest}.debug"));
        }
        for path in paths.iter().filter(|path| path.starts_with('/')) {
            if let Some((link, _)) = &wanted.debug_link {
                let (directory, link) = (directory_of(path), file_name(link));
                usual.push(format!("{directory}/{link}"));
                usual.push(format!("{directory}/.debug/{link}"));
                usual.push(format!("{DEBUG_DIRECTORY}{directory}/{link}"));
            }
            usual.extend([
                path.clone(),
                format!("{DEBUG_DIRECTORY}{path}"),
                format!("{DEBUG_DIRECTORY}{path}.debug"),
            ]);
        }
        for root in &places.roots {
            for path in usual.iter().filter(|path| root.may_hold(path)) {
                self.note(root.show(path));
                if root.locate(path).is_some_and(|place| self.consider(place)) {
                    return self;
                }
            }
        }

        places.search.paths.iter().for_each(|directory| self.note(directory.display().to_string()));
        let names = paths.iter().chain(wanted.debug_link.iter().map(|(link, _)| link));
        let named = names.flat_map(|name| places.search.named(name));
        let renamed = std::iter::once(()).flat_map(|()| match id.is_empty() {
            true => places.search.files().collect::<Vec<_>>(),
            false => places.search.with_build_id(&wanted.build_id).iter().collect(),
        });
        if named.into_iter().any(|file| self.consider(Located::at(file)))
            || renamed.into_iter().any(|file| self.take(Located::at(file)) == Some(true) && self.is_done())
        {
            return self;
        }

        if let Some(fetch) = places.fetch.as_ref().filter(|_| !id.is_empty()) {
            self.note("debuginfod".to_owned());
            if let Some((file, shown)) = fetch(&wanted.build_id) {
                self.consider(Located { file, shown, inside: None });
            }
        }
        self
    }

    fn note(&mut self, place: String) {
        let place = format!("{}{place}", self.places.side);
        if !self.searched.contains(&place) {
            self.searched.push(place);
        }
    }

    pub fn is_done(&self) -> bool {
        self.found.last().is_some_and(Found::has_dwarf)
    }

    /// Keeps a file that adds something if it is of the right build, and says whether it was.
    fn take(&mut self, place: Located) -> Option<bool> {
        let found = Found::open(place, self.places)?;
        // Most often this is the module's own file again, which is slow to check without a build-id.
        let has_symbols = |file: &Found| file.elf.section(".symtab").is_some();
        let has_more = found.has_dwarf() || has_symbols(&found) && !self.found.iter().any(has_symbols);
        (has_more || self.found.iter().all(|known| known.elf.section(".text").is_none())).then_some(())?;
        let is_right = is_same_build(self.wanted, &found.elf);
        self.found.extend(is_right.then_some(found));
        Some(is_right)
    }

    /// Tries a file that should be the right one. True ends the search.
    fn consider(&mut self, place: Located) -> bool {
        let shown = format!("{}{}", self.places.side, place.shown);
        if self.take(place) == Some(false) {
            info!("{shown} is of another build");
            self.other_build = Some(shown);
        }
        self.is_done()
    }
}

/// The file into which dwz moved what `debug` shares with others. The error is its path.
pub fn shared_file(debug: &Found, places: &Places) -> Result<Option<Found>, String> {
    let Some((path, id)) = shared_link(&debug.elf) else { return Ok(None) };
    let path = String::from_utf8_lossy(path).into_owned();
    let full = match &debug.place.inside {
        Some((_, real)) if !path.starts_with('/') => format!("{}/{path}", directory_of(real)),
        _ => path.clone(),
    };
    // DWARF 5's form has a checksum of its own in place of a build-id.
    let is_right =
        |found: &Found| found.elf.build_id == id || shared_link(&found.elf).is_some_and(|link| link.1 == id);
    let by_path = places.candidates(&full).filter_map(|place| Found::open(place, places)).find(is_right);
    let wanted = Identity { build_id: id.to_vec(), ..Identity::default() };
    by_path.or_else(|| Search::new(places, &wanted).run(&[]).found.pop()).map(Some).ok_or(path)
}

fn shared_link(elf: &Elf) -> Option<(&[u8], &[u8])> {
    let Some(section) = elf.section(".debug_sup") else { return elf.object().ok()?.gnu_debugaltlink().ok()? };
    // A version, a flag, the path, and a checksum after its length.
    let rest = elf.bytes()[section.stored].get(3..)?;
    let path = std::ffi::CStr::from_bytes_until_nul(rest).ok()?.to_bytes();
    let (length, checksum) = rest[path.len() + 1..].split_first()?;
    Some((path, checksum.get(..usize::from(*length))?))
}

/// The packages that may hold the split units of the module at `path`. Each unit has an id, so
/// a package of another build gives nothing.
pub fn packages(path: &str, debug: &Found, places: &Places) -> Vec<Found> {
    let beside_debug = debug.place.inside.as_ref().map_or(&debug.place.shown, |(_, real)| real);
    let paths = [path, beside_debug.trim_end_matches(".debug"), &format!("{DEBUG_DIRECTORY}{path}")]
        .map(|path| format!("{path}.dwp"));
    let others =
        places.search.files().filter(|file| file.extension().is_some_and(|extension| extension == "dwp"));
    let mut all: Vec<_> = paths
        .iter()
        .flat_map(|path| places.candidates(path))
        .chain(others.map(|file| Located::at(file)))
        .collect();
    let mut seen = rustc_hash::FxHashSet::default();
    all.retain(|place| seen.insert(place.shown.clone()));
    all.into_iter().filter_map(|place| Found::open(place, places)).collect()
}

/// The files that may be the `.dwo` that a unit of the module at `path` names.
pub fn split_files(dwo: &str, path: &str, places: &Places) -> Vec<Located> {
    let beside = format!("{}/{}", directory_of(path), file_name(dwo));
    places.candidates(dwo).chain(places.roots.iter().filter_map(|root| root.locate(&beside))).collect()
}
