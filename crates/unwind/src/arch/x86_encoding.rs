//! Splits an x86 instruction into its fields. A full decoder would make the agent a third larger, and
//! those who read code here need only lengths, branches and operands.

const MAX_LENGTH: usize = 15;

/// One x86 instruction.
#[derive(Debug, Clone, Copy, Default)]
pub struct X86Encoding {
    pub length: usize,
    /// 0 for one-byte opcodes, 1 for those after 0F, and so on as VEX numbers them.
    pub map: u8,
    pub opcode: u8,
    /// The REX prefix, or its bits from a VEX or EVEX one.
    pub rex: u8,
    /// The extra register of a VEX or EVEX instruction.
    pub vex_register: Option<u8>,
    /// The prefixes 66, 67, and F2 or F3.
    pub is_narrow: bool,
    pub has_short_address: bool,
    pub repeats: bool,
    pub modrm: Option<u8>,
    pub sib: Option<u8>,
    pub displacement_at: usize,
    pub displacement: i64,
    /// Zero unless it has one or four bytes.
    pub immediate: i64,
}

fn signed(bytes: &[u8]) -> i64 {
    match *bytes {
        [byte] => (byte as i8).into(),
        [a, b, c, d] => i32::from_le_bytes([a, b, c, d]).into(),
        _ => 0,
    }
}

impl X86Encoding {
    #[inline]
    pub fn decode(code: &[u8], is_64_bit: bool) -> Option<Self> {
        let code = &code[..code.len().min(MAX_LENGTH)];
        let mut this = Self::up_to_opcode(code, is_64_bit)?;
        let next = code.get(this.length).copied().unwrap_or(0);
        let (has_modrm, immediate_bytes) = this.shape(next, is_64_bit)?;
        this.modrm = has_modrm.then_some(next);
        if this.has_memory() && next & 7 == 4 {
            this.sib = Some(*code.get(this.length + 1)?);
        }
        let displacement_bytes = match next >> 6 {
            _ if !this.has_memory() => 0,
            // Compilers never write 16-bit addresses.
            _ if this.has_short_address && !is_64_bit => return None,
            0 if this.sib.unwrap_or(next) & 7 != 5 => 0,
            1 => 1,
            _ => 4,
        };
        this.displacement_at = this.length + usize::from(has_modrm) + usize::from(this.sib.is_some());
        let immediate_at = this.displacement_at + displacement_bytes;
        this.length = immediate_at + immediate_bytes;
        this.immediate = signed(code.get(immediate_at..this.length)?);
        this.displacement = signed(&code[this.displacement_at..immediate_at]);
        Some(this)
    }

    #[inline]
    fn up_to_opcode(code: &[u8], is_64_bit: bool) -> Option<Self> {
        let mut this = Self::default();
        let mut at = 0;
        loop {
            let byte = *code.get(at)?;
            match byte {
                0x66 => this.is_narrow = true,
                0x67 => this.has_short_address = true,
                0xf2 | 0xf3 => this.repeats = true,
                0x26 | 0x2e | 0x36 | 0x3e | 0x64 | 0x65 | 0xf0 => {}
                0x40..=0x4f if is_64_bit => {}
                _ => break,
            }
            // REX counts only as the last prefix.
            this.rex = if byte & 0xf0 == 0x40 { byte } else { 0 };
            at += 1;
        }
        // A vector prefix has REX's bits inverted in its first byte, and its register in its last.
        let (map, escape_bytes, vex) = match code[at..] {
            [0x0f, 0x38, ..] => (2, 2, None),
            [0x0f, 0x3a, ..] => (3, 2, None),
            [0x0f, ..] => (1, 1, None),
            [0x62 | 0xc4 | 0xc5, ..0xc0, ..] if !is_64_bit => (0, 0, None),
            [0xc5, only, ..] => (1, 2, Some((only | 0x60, only & 0x7f))),
            [0xc4, first, last, ..] if first & 31 != 0 => (first & 31, 3, Some((first, last))),
            [0x8f, first, last, ..] if first & 31 >= 8 => (first & 31, 3, Some((first, last))),
            [0x62, first, last, ..] if first & 7 != 0 => (first & 7, 4, Some((first, last))),
            _ => (0, 0, None),
        };
        if let Some((first, last)) = vex {
            this.rex = if is_64_bit { !first >> 5 | last >> 7 << 3 } else { 0 };
            this.vex_register = Some(!last >> 3 & if is_64_bit { 15 } else { 7 });
            this.repeats = last & 2 != 0;
        }
        Some(Self { map, opcode: *code.get(at + escape_bytes)?, length: at + escape_bytes + 1, ..this })
    }

    /// Whether the opcode has a ModRM byte, and the size of its immediate.
    #[inline]
    fn shape(&self, next: u8, is_64_bit: bool) -> Option<(bool, usize)> {
        let word = if self.is_narrow && !self.is_wide() { 2 } else { 4 };
        Some(match (self.map, self.opcode) {
            (0, opcode @ 0..0x40) => match opcode & 7 {
                0..4 => (true, 0),
                4 => (false, 1),
                5 => (false, word),
                _ if is_64_bit => return None,
                _ => (false, 0),
            },
            (0, 0x60 | 0x61) if !is_64_bit => (false, 0),
            (0, 0x60..=0x62 | 0x82 | 0x9a | 0xc4 | 0xc5 | 0xce | 0xd4..=0xd6 | 0xea) => return None,
            (0, 0x69 | 0x81 | 0xc7) => (true, word),
            (0, 0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 | 0xc6) => (true, 1),
            (0, 0xf6) if next & 0x30 == 0 => (true, 1),
            (0, 0xf7) if next & 0x30 == 0 => (true, word),
            (0, 0x63 | 0x84..=0x8f | 0xd0..=0xd3 | 0xd8..=0xdf | 0xf6 | 0xf7 | 0xfe | 0xff) => (true, 0),
            (0, 0x6a | 0x70..=0x7f | 0xa8 | 0xb0..=0xb7 | 0xcd | 0xe0..=0xe7 | 0xeb) => (false, 1),
            (0, 0xb8..=0xbf) if self.is_wide() => (false, 8),
            (0, 0x68 | 0xa9 | 0xb8..=0xbf) => (false, word),
            (0, 0xa0..=0xa3) => (false, (if is_64_bit { 8 } else { 4 }) >> u8::from(self.has_short_address)),
            (0, 0xc2 | 0xca) => (false, 2),
            (0, 0xc8) => (false, 3),
            (0, 0xe8 | 0xe9) | (1, 0x80..=0x8f) => (false, 4),
            (0, _) => (false, 0),
            (1, 0x05..=0x09 | 0x0b | 0x0e | 0x30..=0x37 | 0x77 | 0xa0..=0xa2 | 0xa8..=0xaa | 0xc8..=0xcf) => {
                (false, 0)
            }
            (1, 0x0f | 0x70..=0x73 | 0xa4 | 0xac | 0xba | 0xc2 | 0xc4..=0xc6) | (3 | 8, _) => (true, 1),
            (10, _) => (true, 4),
            (1 | 2 | 5 | 6 | 9, _) => (true, 0),
            _ => return None,
        })
    }

    /// Whether its operands have 64 bits by REX.W.
    pub fn is_wide(&self) -> bool {
        self.rex & 8 != 0
    }

    pub fn has_memory(&self) -> bool {
        self.modrm.is_some_and(|modrm| modrm >> 6 != 3)
    }

    /// Whether its address is a bare displacement, which 64-bit code adds to the program counter.
    pub fn is_relative(&self) -> bool {
        self.modrm.is_some_and(|modrm| modrm & 0xc7 == 5)
    }

    /// ModRM's middle field, where that is a part of the opcode.
    pub fn extension(&self) -> u8 {
        self.modrm.unwrap_or(0) >> 3 & 7
    }

    /// The register that ModRM's middle field names.
    pub fn register(&self) -> usize {
        usize::from(self.extension() | (self.rex & 4) << 1)
    }

    /// The register that ModRM's last field names, or else the opcode's last bits. `None` for memory.
    pub fn other_register(&self) -> Option<usize> {
        (!self.has_memory()).then(|| usize::from(self.modrm.unwrap_or(self.opcode) & 7 | (self.rex & 1) << 3))
    }

    /// The register of an address that is one register and a displacement.
    pub(crate) fn base(&self) -> Option<usize> {
        let modrm = self.modrm.filter(|_| self.has_memory() && !self.has_short_address)?;
        let has_index = self.sib.is_some_and(|sib| sib >> 3 & 7 != 4 || self.rex & 2 != 0);
        let base = self.sib.unwrap_or(modrm) & 7;
        (!has_index && (base != 5 || modrm >> 6 != 0)).then(|| usize::from(base | (self.rex & 1) << 3))
    }
}
