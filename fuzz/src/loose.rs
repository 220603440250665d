//! A result without lengths, checksums or compression, so that a changed byte reaches its parser.
//!
//! Marks part the chunks. Each is its kind, source and segment in a byte each, then pieces that
//! are in turn plain bytes and a column.

use std::io::Read;

use farprof_wire::{ChunkKind, chunks, file_header};

const NEXT_CHUNK: &[u8; 3] = b"\xf5\xc4\xf6";
const NEXT_PIECE: &[u8; 3] = b"\xf5\xc0\xf6";

fn split<'a>(bytes: &'a [u8], mark: &[u8; 3]) -> impl Iterator<Item = &'a [u8]> {
    let mut rest = Some(bytes);
    std::iter::from_fn(move || {
        let all = rest?;
        let end = all.array_windows().position(|window| window == mark);
        rest = end.map(|end| &all[end + mark.len()..]);
        Some(&all[..end.unwrap_or(all.len())])
    })
}

fn take_number(bytes: &mut &[u8]) -> usize {
    let (number, rest) = postcard::take_from_bytes(bytes).unwrap();
    *bytes = rest;
    number
}

fn number(number: usize) -> Vec<u8> {
    postcard::to_stdvec(&number).unwrap()
}

/// A chunk, from all that follows its length.
pub fn sealed(body: &[u8]) -> Vec<u8> {
    let covered = [&(body.len().saturating_sub(7) as u32).to_le_bytes(), body].concat();
    [&crc32fast::hash(&covered).to_le_bytes()[..], &covered].concat()
}

pub fn loosen(result: &[u8]) -> Vec<u8> {
    let (mut loose, mut texts) = (Vec::new(), Vec::new());
    for chunk in chunks(result).unwrap().flatten() {
        loose.extend([chunk.kind as u8, chunk.source as u8, chunk.segment as u8]);
        // How many numbers come before the first column, and before each later one.
        let (first, later) = match chunk.kind {
            ChunkKind::Records => (0, 0),
            ChunkKind::Stacks => (1, 0),
            ChunkKind::Samples => (4, 1),
            ChunkKind::Names => (2, 0),
        };
        let (mut rest, mut numbers) = (chunk.payload().unwrap(), first);
        while !rest.is_empty() {
            let is_texts = chunk.kind == ChunkKind::Names && numbers == first;
            let leading: Vec<_> = (0..numbers).map(|_| take_number(&mut rest)).collect();
            let (length, stored) = (take_number(&mut rest), take_number(&mut rest));
            let mut column = rest.split_off(..stored).unwrap().to_vec();
            if is_texts {
                // They continue the stream of the chunks before, unless no text is known yet.
                texts.truncate(if leading[1] == 0 { 0 } else { texts.len() });
                texts.extend(column);
                column = inflate(&texts);
                column.drain(..column.len().saturating_sub(length));
            } else if length != stored {
                column = inflate(&column);
            }
            loose.extend(leading.into_iter().flat_map(number));
            loose.extend([NEXT_PIECE, &column[..], NEXT_PIECE].concat());
            numbers = later;
        }
        loose.extend(NEXT_CHUNK);
    }
    loose
}

fn inflate(packed: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    // The stream of texts never ends.
    let _ = flate2::read::DeflateDecoder::new(packed).read_to_end(&mut plain);
    plain
}

pub fn tighten(loose: &[u8]) -> Vec<u8> {
    let mut result = file_header().to_vec();
    for chunk in split(loose, NEXT_CHUNK) {
        let [kind, source, segment, ref pieces @ ..] = *chunk else { continue };
        let mut body = vec![kind, source, 0, segment, 0, 0, 0];
        for (index, piece) in split(pieces, NEXT_PIECE).enumerate() {
            // The texts of names are always deflated, so they go in a block of its uncompressed kind.
            let [low, high] = (piece.len() as u16).to_le_bytes();
            let is_texts = kind == ChunkKind::Names as u8 && index == 1;
            let block = if is_texts { &[0, low, high, !low, !high][..] } else { &[] };
            if index % 2 == 1 {
                body.extend([piece.len(), block.len() + piece.len()].into_iter().flat_map(number));
            }
            body.extend(block);
            body.extend(piece);
        }
        result.extend(sealed(&body));
    }
    result
}
