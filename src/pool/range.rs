//! The address range of a `Mapped` arena: one span, in which unmapped holes are taken blocks.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::{
    blocks::{Blocks, Id},
    pages::Pages,
    supply::Supply,
};
use crate::error::{Error, Result};

/// With 2 MiB pages, growth takes an eighth of the calls, and a trim strands under 16 MiB a side.
const PAGES_A_PIECE: usize = 8;

/// What is assumed of a device that does not say how much memory it has.
const UNKNOWN_MEMORY: usize = 64 << 30;

pub(super) struct AddressRange {
    pub pages: Pages,
    /// The first block of its span.
    first: Id,
    /// By offset. No two are neighbours.
    holes: BTreeMap<usize, Id>,
    /// The mapped bytes that are not on their way out.
    held: usize,
}

impl AddressRange {
    /// Reserves twice what could ever be mapped, to leave room for holes, or else what can be had.
    pub(super) fn reserve(supply: &Arc<Supply>, at_least: usize) -> Result<Pages> {
        let total = supply.driver.memory_info()?.total.unwrap_or(UNKNOWN_MEMORY);
        let mut size = total.min(supply.options.limit.unwrap_or(total)).saturating_mul(2);
        loop {
            match Pages::new(supply, size, PAGES_A_PIECE) {
                Err(Error::OutOfMemory { .. }) if size / 2 >= at_least => size /= 2,
                result => return result,
            }
        }
    }

    pub(super) fn new(pages: Pages, blocks: &mut Blocks) -> Self {
        let hole = blocks.add_span(pages.base(), pages.size());
        blocks.set_frontier(Some(hole));
        Self { pages, first: hole, holes: BTreeMap::from([(0, hole)]), held: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held == 0
    }

    /// The fewest pages, at the start of some hole, that would make a free block of `size`.
    pub(super) fn plan(&self, blocks: &Blocks, size: usize) -> Option<Range<usize>> {
        let size = blocks.rounded(size);
        let plans = self.holes.iter().filter_map(|(&start, &hole)| {
            let ((before, after), gap) = (blocks.free_around(hole), blocks.size(hole));
            let missing =
                size.saturating_sub(before).max(1).next_multiple_of(self.pages.page_size());
            (before + gap + after >= size).then(|| start..start + missing.min(gap))
        });
        plans.min_by_key(Range::len)
    }

    /// Turns the start of a hole, which has been mapped, into free memory.
    pub(super) fn fill(&mut self, blocks: &mut Blocks, mapped: Range<usize>) {
        let hole = self.holes.remove(&mapped.start).expect("a plan starts at a hole");
        if blocks.size(hole) > mapped.len() {
            self.holes.insert(mapped.end, blocks.split(hole, mapped.len()));
        }
        self.move_frontier(blocks);
        self.restore(blocks, hole);
    }

    fn move_frontier(&self, blocks: &mut Blocks) {
        blocks.set_frontier(self.holes.last_key_value().map(|(_, &hole)| hole));
    }

    /// Takes pieces that are wholly free, until they add up to `wanted` bytes. Each is one block.
    pub(super) fn withdraw(&mut self, blocks: &mut Blocks, wanted: &mut usize) -> Vec<Id> {
        let mut withdrawn = Vec::new();
        let page = self.pages.page_size();
        let large: Vec<Id> =
            blocks.free_in_span(self.first).filter(|&id| blocks.size(id) >= page).collect();
        for mut id in large.into_iter().rev() {
            let offsets = self.offsets(blocks, id);
            for piece in self.pages.pieces_within(offsets.clone()).into_iter().rev() {
                if *wanted == 0 {
                    return withdrawn;
                }
                blocks.claim(id);
                blocks.shrink(id, piece.end - offsets.start);
                if piece.start == offsets.start {
                    withdrawn.push(id);
                } else {
                    withdrawn.push(blocks.split(id, piece.start - offsets.start));
                    id = blocks.free(id);
                }
                self.held -= piece.len();
                *wanted = wanted.saturating_sub(piece.len());
            }
        }
        withdrawn
    }

    /// Makes a taken block of mapped pages free.
    pub(super) fn restore(&mut self, blocks: &mut Blocks, id: Id) {
        self.held += blocks.size(id);
        blocks.free(id);
    }

    /// Makes a hole of a withdrawn block, whose `offsets` have been unmapped.
    pub(super) fn punch(&mut self, blocks: &mut Blocks, id: Id, offsets: Range<usize>) {
        if self.holes.remove(&offsets.end).is_some() {
            blocks.join(id);
        }
        match self.holes.range(..offsets.start).next_back() {
            Some((&start, &hole)) if start + blocks.size(hole) == offsets.start => {
                blocks.join(hole)
            }
            _ => _ = self.holes.insert(offsets.start, id),
        }
        self.move_frontier(blocks);
    }

    /// Where a block of this range is.
    pub(super) fn offsets(&self, blocks: &Blocks, id: Id) -> Range<usize> {
        let start = blocks.addr(id).offset - self.pages.base().offset;
        start..start + blocks.size(id)
    }
}
