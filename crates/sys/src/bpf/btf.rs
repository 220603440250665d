//! The layouts of the running kernel's structures, from its BPF Type Format.

use std::io;

use farprof_log::Logged;

use super::code::Cast;

const MAGIC: u32 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const FUNCTION: u32 = 12;
/// `typedef`, `volatile`, `const`, `restrict`, and a tag: each only names another type.
const ALIASES: [u32; 5] = [8, 9, 10, 11, 18];
/// Deeper than any real nesting of aliases or of members with no name.
const MAX_DEPTH: usize = 16;

pub struct Btf {
    bytes: Vec<u8>,
    names: usize,
    /// Where each type starts. Their ids count from one.
    types: Vec<usize>,
}

impl Btf {
    pub fn of_kernel() -> io::Result<Self> {
        let bytes = std::fs::read("/sys/kernel/btf/vmlinux").logged("read the kernel's BTF")?;
        Self::parse(bytes).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn parse(bytes: Vec<u8>) -> Option<Self> {
        let mut btf = Self { bytes, names: 0, types: Vec::new() };
        btf.word(0).filter(|start| start & 0xffff == MAGIC)?;
        let [header, first, length, names] = [4, 8, 12, 16].map(|at| btf.word(at).map(|word| word as usize));
        btf.names = header? + names?;
        let (mut at, end) = (header? + first?, header? + first? + length?);
        while at < end {
            btf.types.push(at);
            let (kind, items) = btf.kind(at)?;
            at += 12
                + match kind {
                    // An integer, a variable or a declaration's tag.
                    1 | 14 | 17 => 4,
                    // An array.
                    3 => 12,
                    // Members, a section's variables, or 64-bit enumerators.
                    STRUCT | UNION | 15 | 19 => 12 * items,
                    // Enumerators or parameters.
                    6 | 13 => 8 * items,
                    ..=18 => 0,
                    _ => return None,
                };
        }
        Some(btf)
    }

    fn word(&self, at: usize) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.bytes.get(at..)?.first_chunk()?))
    }

    /// Also gives the number of its members.
    fn kind(&self, at: usize) -> Option<(u32, usize)> {
        self.word(at + 4).map(|info| (info >> 24 & 0x7f, (info & 0xff_ffff) as usize))
    }

    fn is_named(&self, at: usize, name: &str) -> bool {
        let text = self.word(at).and_then(|offset| self.bytes.get(self.names + offset as usize..));
        text.and_then(|text| text.strip_prefix(name.as_bytes())).is_some_and(|rest| rest.first() == Some(&0))
    }

    fn id_of(&self, kind: u32, name: &str) -> Option<i32> {
        let is_wanted =
            |at: &usize| self.kind(*at).is_some_and(|own| own.0 == kind) && self.is_named(*at, name);
        Some(self.types.iter().position(is_wanted)? as i32 + 1)
    }

    /// `None` before Linux 6.2.
    pub fn cast(&self) -> Option<Cast> {
        // Any structure will do that starts with a 64-bit integer.
        let structure = self.id_of(STRUCT, "__kernel_timespec")?;
        Some(Cast { function: self.id_of(FUNCTION, "bpf_rdonly_cast")?, structure })
    }

    /// The offset in bytes of a path such as `file.f_path.dentry`, which starts with a structure's tag.
    pub fn offset(&self, path: &str) -> Option<i64> {
        let (tag, members) = path.split_once('.')?;
        let is_wanted =
            |at: &&usize| matches!(self.kind(**at), Some((STRUCT, _))) && self.is_named(**at, tag);
        // Several drivers may have a structure of one name.
        self.types.iter().filter(is_wanted).find_map(|start| {
            let step = |(at, offset), name| self.member(at, name, 0).map(|(at, more)| (at, offset + more));
            members.split('.').try_fold((*start, 0), step).map(|(_, offset)| offset)
        })
    }

    /// The type and the offset of a member that is no bit field.
    fn member(&self, owner: usize, name: &str, depth: usize) -> Option<(usize, i64)> {
        let (STRUCT | UNION, members) = self.kind(owner).filter(|_| depth < MAX_DEPTH)? else { return None };
        (0..members).map(|index| owner + 12 + 12 * index).find_map(|at| {
            let bits = self.word(at + 8).filter(|bits| bits % 8 == 0 && bits >> 24 == 0)?;
            let (own, offset) = (self.without_aliases(self.word(at + 4)?)?, i64::from(bits / 8));
            if self.is_named(at, "") {
                return self.member(own, name, depth + 1).map(|(inner, more)| (inner, offset + more));
            }
            self.is_named(at, name).then_some((own, offset))
        })
    }

    fn without_aliases(&self, mut id: u32) -> Option<usize> {
        for _ in 0..MAX_DEPTH {
            let at = *self.types.get((id as usize).checked_sub(1)?)?;
            if !ALIASES.contains(&self.kind(at)?.0) {
                return Some(at);
            }
            id = self.word(at + 8)?;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `struct s { int a; union { const struct t b; }; int c: 3; }`, where `t` has `a` at 4.
    fn example() -> Vec<u8> {
        let (s, t, a, b, c) = (1, 3, 5, 7, 9);
        let types: [&[u32]; 5] = [
            &[0, 1 << 24, 4, 32],
            &[t, 4 << 24 | 1, 8, a, 1, 32],
            &[0, 10 << 24, 2],
            &[0, 5 << 24 | 1, 8, b, 3, 0],
            &[s, 1 << 31 | 4 << 24 | 3, 20, a, 1, 0, 0, 4, 64, c, 1, 3 << 24 | 128],
        ];
        let (types, names) = (types.concat(), b"\0s\0t\0a\0b\0c\0");
        let length = 4 * types.len() as u32;
        let header = [MAGIC | 1 << 16, 24, 0, length, length, names.len() as u32];
        header.iter().chain(&types).flat_map(|word| word.to_ne_bytes()).chain(*names).collect()
    }

    #[test]
    fn members_are_found_through_aliases_and_unions_with_no_name() {
        let btf = Btf::parse(example()).unwrap();
        let found = ["s.a", "s.b", "s.b.a", "s.c", "s.d", "u.a"].map(|path| btf.offset(path));
        assert_eq!(found, [Some(0), Some(8), Some(12), None, None, None]);
    }

    #[test]
    fn damage_ends_in_no_answer_and_no_panic() {
        for (place, byte) in (0..example().len()).flat_map(|place| [0, 3, 4, 0xff].map(|byte| (place, byte)))
        {
            let mut bytes = example();
            bytes[place] = byte;
            assert!(Btf::parse(bytes).and_then(|btf| btf.offset("s.b.a")).is_none_or(|offset| offset >= 0));
        }
    }
}
