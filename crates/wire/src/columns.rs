//! A chunk's payload is a row of columns, each compressed alone so that like values share a code
//! and a reader can skip what it does not need.

use std::cell::RefCell;

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};
use postcard::de_flavors::{Flavor, Slice};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::FormatError;

const MAX_COLUMN_BYTES: u64 = 64 << 20;
/// Deflate cannot expand its input by more than this.
const MAX_EXPANSION: u64 = 1032;
/// Every record and every item of a list takes at least one byte that is not text.
const MAX_VALUE_ITEMS: usize = 1 << 21;
const MALFORMED: FormatError = FormatError::Malformed("columns");

thread_local! {
    // Their tables cost more to allocate than a small column costs to pack.
    static DEFLATE: RefCell<Compress> = RefCell::new(Compress::new(Compression::new(5), false));
    static INFLATE: RefCell<Decompress> = RefCell::new(Decompress::new(false));
}

pub fn put_number(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Writes `to - from`, short when it is near zero on either side.
pub fn put_step(out: &mut Vec<u8>, from: u64, to: u64) {
    let step = to.wrapping_sub(from) as i64;
    put_number(out, ((step << 1) ^ (step >> 63)) as u64);
}

pub fn put_column(out: &mut Vec<u8>, column: &[u8]) {
    let mut packed = Vec::with_capacity(column.len());
    let shrank = column.len() > 24
        && DEFLATE.with_borrow_mut(|deflate| {
            deflate.reset();
            let status = deflate.compress_vec(column, &mut packed, FlushCompress::Finish);
            matches!(status, Ok(flate2::Status::StreamEnd)) && packed.len() < column.len()
        });
    let stored = if shrank { &packed } else { column };
    put_number(out, column.len() as u64);
    put_number(out, stored.len() as u64);
    out.extend(stored);
}

pub fn put_value(out: &mut Vec<u8>, value: &impl Serialize) {
    put_column(out, &postcard::to_stdvec(value).expect("our types have no unsized sequences"));
}

/// Reads what the `put_` functions wrote.
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub fn number(&mut self) -> Result<u64, FormatError> {
        let mut number = 0;
        for (index, byte) in self.0.iter().take(10).enumerate() {
            number |= u64::from(byte & 0x7f) << (7 * index);
            if byte & 0x80 == 0 {
                self.0 = &self.0[index + 1..];
                return Ok(number);
            }
        }
        Err(MALFORMED)
    }

    #[inline]
    pub fn small_number(&mut self) -> Result<u32, FormatError> {
        self.number()?.try_into().map_err(|_| MALFORMED)
    }

    #[inline]
    pub fn step(&mut self, from: u64) -> Result<u64, FormatError> {
        let coded = self.number()?;
        Ok(from.wrapping_add((coded >> 1) ^ (coded & 1).wrapping_neg()))
    }

    pub fn bytes(&mut self, length: u64) -> Result<&'a [u8], FormatError> {
        self.0.split_off(..usize::try_from(length).map_err(|_| MALFORMED)?).ok_or(MALFORMED)
    }

    pub fn packed_column(&mut self) -> Result<PackedColumn<'a>, FormatError> {
        let (length, stored) = (self.number()?, self.number()?);
        if length > MAX_COLUMN_BYTES.min(stored.saturating_mul(MAX_EXPANSION)) {
            return Err(MALFORMED);
        }
        Ok(PackedColumn { length: length as usize, stored: self.bytes(stored)? })
    }

    pub fn column(&mut self) -> Result<Vec<u8>, FormatError> {
        self.packed_column()?.unpack()
    }

    /// Also gives the most items that it can hold.
    pub fn value<T: DeserializeOwned>(&mut self) -> Result<(T, usize), FormatError> {
        let column = self.column()?;
        let mut reader =
            postcard::Deserializer::from_flavor(Counted { bytes: Slice::new(&column), items: 0 });
        match (T::deserialize(&mut reader), reader.finalize()) {
            (_, Ok(MAX_VALUE_ITEMS..)) => Err(FormatError::OverLimit("the records in a chunk")),
            (Ok(value), Ok(items)) => Ok((value, items)),
            _ => Err(FormatError::Malformed("records")),
        }
    }
}

/// Counts the bytes that are not text, since each of those can become a hundred in memory.
struct Counted<'a> {
    bytes: Slice<'a>,
    items: usize,
}

impl<'a> Flavor<'a> for Counted<'a> {
    type Remainder = usize;
    type Source = &'a [u8];

    fn pop(&mut self) -> postcard::Result<u8> {
        self.items += 1;
        if self.items < MAX_VALUE_ITEMS { self.bytes.pop() } else { Err(postcard::Error::SerdeDeCustom) }
    }

    fn try_take_n(&mut self, length: usize) -> postcard::Result<&'a [u8]> {
        self.bytes.try_take_n(length)
    }

    fn size_hint(&self) -> Option<usize> {
        self.bytes.size_hint()
    }

    fn finalize(self) -> postcard::Result<usize> {
        Ok(self.items)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct PackedColumn<'a> {
    length: usize,
    stored: &'a [u8],
}

impl PackedColumn<'_> {
    pub fn unpack(self) -> Result<Vec<u8>, FormatError> {
        if self.stored.len() == self.length {
            return Ok(self.stored.to_vec());
        }
        let mut column = Vec::with_capacity(self.length);
        let status = INFLATE.with_borrow_mut(|inflate| {
            inflate.reset(false);
            inflate.decompress_vec(self.stored, &mut column, FlushDecompress::Finish)
        });
        (status.is_ok() && column.len() == self.length).then_some(column).ok_or(MALFORMED)
    }
}

/// Packs a series of columns as one deflate stream, so that each can refer to those before it.
pub struct ColumnPacker(Compress);

impl Default for ColumnPacker {
    fn default() -> Self {
        Self(Compress::new(Compression::new(6), false))
    }
}

impl ColumnPacker {
    pub fn put(&mut self, out: &mut Vec<u8>, column: &[u8]) {
        // More than deflate can ever need.
        let mut packed = Vec::with_capacity(column.len() + column.len() / 4 + 64);
        if !column.is_empty() {
            self.0.compress_vec(column, &mut packed, FlushCompress::Sync).expect("the stream never ends");
        }
        put_number(out, column.len() as u64);
        put_number(out, packed.len() as u64);
        out.extend(packed);
    }
}

#[derive(Debug)]
pub struct ColumnUnpacker(Decompress);

impl Default for ColumnUnpacker {
    fn default() -> Self {
        Self(Decompress::new(false))
    }
}

impl ColumnUnpacker {
    pub fn take(&mut self, packed: PackedColumn<'_>) -> Result<Vec<u8>, FormatError> {
        // With room to spare, the inflater goes on through the empty block that ends a flush.
        let mut column = Vec::with_capacity(packed.length + 1);
        let status = self.0.decompress_vec(packed.stored, &mut column, FlushDecompress::Sync);
        (status.is_ok() && column.len() == packed.length).then_some(column).ok_or(MALFORMED)
    }
}
