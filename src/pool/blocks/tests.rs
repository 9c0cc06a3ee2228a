//! The sub-allocator against a plain model: a map of the taken ranges of each span.

use std::collections::BTreeMap;

use super::{
    Blocks, Fit, Id,
    bins::{LAST_RESORT, bin_of},
};
use crate::backend::{ALIGN, Addr};

struct Span {
    first: Id,
    size: usize,
    taken: BTreeMap<usize, usize>,
}

impl Span {
    fn gaps(&self) -> Vec<usize> {
        let mut end = 0;
        let edges = self.taken.iter().map(|(&start, &size)| (start, size)).chain([(self.size, 0)]);
        let gaps = edges.map(|(start, size)| {
            let gap = start.checked_sub(end).expect("blocks overlap or pass the span's end");
            end = start + size;
            gap
        });
        gaps.filter(|&gap| gap > 0).collect()
    }
}

fn size_up_to(rng: &mut fastrand::Rng, bits: u32) -> usize {
    let most = 1 << rng.u32(0..=bits);
    rng.usize(1..=most) * ALIGN
}

#[test]
fn random_use_never_overlaps_serves_what_fits_and_merges_back() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let bits = [4, 12, 40][seed as usize % 3];
        let mut blocks = Blocks::new([Fit::Good, Fit::Best][seed as usize % 2]);
        let mut spans: Vec<Span> = Vec::new();
        let (mut live, mut frontier) = (Vec::new(), None);
        for _ in 0..1000 {
            if live.is_empty() || rng.u8(0..100) < 55 {
                let size = size_up_to(&mut rng, bits);
                let largest = blocks.largest_free();
                if let Some(id) = blocks.take(size) {
                    let addr = blocks.addr(id);
                    assert_eq!((addr.offset % ALIGN, blocks.size(id)), (0, size), "seed {seed}");
                    assert_eq!(spans[addr.buffer].taken.insert(addr.offset, size), None);
                    live.push((id, addr));
                } else {
                    assert!(largest < size, "seed {seed}: {size} refused with {largest} free");
                    let size = size_up_to(&mut rng, bits + 2);
                    let first = blocks.add_span(Addr { buffer: spans.len(), offset: 0 }, size);
                    blocks.free(first);
                    spans.push(Span { first, size, taken: BTreeMap::new() });
                }
            } else if rng.u8(0..10) == 0 {
                frontier = rng.choice(&live).map(|&(id, _)| id);
                blocks.set_frontier(frontier);
            } else {
                let (id, addr) = live.swap_remove(rng.usize(..live.len()));
                if frontier == Some(id) {
                    blocks.set_frontier(None);
                }
                blocks.free(id);
                spans[addr.buffer].taken.remove(&addr.offset);
            }
            let expected: Vec<usize> = spans.iter().flat_map(Span::gaps).collect();
            let free = spans.iter().flat_map(|span| blocks.free_in_span(span.first));
            let found: Vec<usize> = free.map(|id| blocks.size(id)).collect();
            assert_eq!(found, expected, "seed {seed}");
            assert_eq!(blocks.largest_free(), expected.into_iter().max().unwrap_or(0));
        }
        blocks.set_frontier(None);
        for (id, _) in live {
            blocks.free(id);
        }
        for span in spans {
            assert!(blocks.is_free_span(span.first), "seed {seed}");
            assert_eq!(blocks.size(span.first), span.size);
        }
    }
}

#[test]
fn best_fit_takes_the_smallest_then_the_lowest_and_the_frontiers_neighbour_last() {
    // All in one bin, with a taken block after each.
    let sizes = [1003, 1001, 1002, 1001, 1000].map(|units| units * ALIGN);
    for seed in 0..20 {
        let mut blocks = Blocks::new(Fit::Best);
        let span = blocks.add_span(Addr::default(), 1 << 30);
        blocks.free(span);
        let pairs = sizes.map(|size| (blocks.take(size).unwrap(), blocks.take(ALIGN).unwrap()));
        blocks.take(blocks.largest_free()).unwrap();
        let mut order = pairs;
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        order.into_iter().for_each(|(id, _)| _ = blocks.free(id));
        blocks.set_frontier(Some(pairs[4].1));

        let taken = sizes.map(|_| blocks.take(1000 * ALIGN).unwrap());
        assert_eq!(taken, [1, 3, 2, 0, 4].map(|i| pairs[i].0), "seed {seed}");
    }
}

#[test]
fn unit_rounds_requests_but_a_span_of_the_exact_size_serves_too() {
    let mut blocks = Blocks::new(Fit::Best);
    blocks.set_unit(2 * ALIGN);
    for (span, taken) in [(3, 3), (9, 4)] {
        let span = blocks.add_span(Addr::default(), span * ALIGN);
        blocks.free(span);
        let id = blocks.take(3 * ALIGN).unwrap();
        assert_eq!(blocks.size(id), taken * ALIGN);
    }
}

#[test]
fn bins_rise_with_size() {
    let sizes =
        (0..55).flat_map(|shift| (64..128).map(move |n| ((n as u128) << shift >> 6) as usize));
    let bins: Vec<u16> = sizes.map(|units| bin_of(units * ALIGN)).collect();
    assert!(bins.is_sorted());
    assert_eq!(bins[0], LAST_RESORT + 1);
    assert!(bin_of(usize::MAX) < 2048);
}

#[test]
fn steady_use_adds_no_nodes() {
    let mut blocks = Blocks::new(Fit::Good);
    let span = blocks.add_span(Addr::default(), 1 << 20);
    blocks.free(span);
    for _ in 0..100 {
        let id = blocks.take(4096).unwrap();
        blocks.free(id);
    }
    assert_eq!(blocks.nodes.0.len(), 3);
}
