//! Decodes the chunks of one segment, which need nothing from any other.

use crate::columns::Cursor;
use crate::names::NamesDecoder;
use crate::{Chunk, ChunkKind, FormatError, ModuleNames, Record, SampleBlock, StackTable, format1};

pub enum Decoded<'a> {
    Records(Vec<Record>),
    /// [`SegmentDecoder::stacks`] has grown.
    Stacks,
    Samples(SampleBlock<'a>),
    Names(Vec<ModuleNames>),
}

/// Takes each kind of chunk in the order stored. A kind that is not wanted can be skipped.
#[derive(Debug, Default)]
pub struct SegmentDecoder {
    pub stacks: StackTable,
    /// How many items the records and names of the last chunk unpacked to, at most.
    pub items: usize,
    names: NamesDecoder,
}

impl SegmentDecoder {
    pub fn decode<'a>(&mut self, chunk: &Chunk<'a>) -> Result<Decoded<'a>, FormatError> {
        let payload = chunk.payload()?;
        let decoded;
        (decoded, self.items) = match chunk.kind {
            ChunkKind::Records => {
                let (records, items): (Vec<Record>, _) = Cursor(payload).value()?;
                (Decoded::Records(records.into_iter().map(format1::upgrade).collect()), items)
            }
            ChunkKind::Stacks => self.stacks.extend(payload).map(|()| (Decoded::Stacks, 0))?,
            ChunkKind::Samples => (Decoded::Samples(SampleBlock::parse(payload)?), 0),
            ChunkKind::Names => {
                self.names.decode(payload).map(|(names, items)| (Decoded::Names(names), items))?
            }
        };
        Ok(decoded)
    }
}
