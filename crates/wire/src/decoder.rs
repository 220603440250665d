//! Decodes the chunks of one segment, which need nothing from any other.

use crate::columns::Cursor;
use crate::names::NamesDecoder;
use crate::{Chunk, ChunkKind, FormatError, ModuleNames, Record, SampleBlock, StackTable};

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
    names: NamesDecoder,
}

impl SegmentDecoder {
    pub fn decode<'a>(&mut self, chunk: &Chunk<'a>) -> Result<Decoded<'a>, FormatError> {
        let payload = chunk.payload()?;
        match chunk.kind {
            ChunkKind::Records => Cursor(payload).value().map(Decoded::Records),
            ChunkKind::Stacks => self.stacks.extend(payload).map(|()| Decoded::Stacks),
            ChunkKind::Samples => SampleBlock::parse(payload).map(Decoded::Samples),
            ChunkKind::Names => self.names.decode(payload).map(Decoded::Names),
        }
    }
}
