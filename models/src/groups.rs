//! Sorts layers into groups of one size, so that one pool of blocks serves both those with a window and those without.

use paceline_core::LayerGroups;

use crate::config::LayerKind;

/// A place that a group leaves empty wastes more in a full group, whose blocks are never freed early.
const FULL_WEIGHT: usize = 4;
/// Each group costs a block table, which counts as much as one part in so many of the pool.
const GROUP_COST: usize = 50;

pub struct Grouping {
    pub groups: LayerGroups,
    /// The layers that a group has room for, and so the number of caches.
    pub size: usize,
    /// One for each layer.
    pub places: Vec<Place>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub group: usize,
    pub cache: usize,
}

impl Grouping {
    pub fn new(layers: &[LayerKind], window: usize, context_len: usize) -> Self {
        let slides = |layer: &LayerKind| layer.sliding && window < context_len;
        let sliding = layers.iter().filter(|layer| slides(layer)).count();
        let groups_of = |size: usize| LayerGroups {
            full: (layers.len() - sliding).div_ceil(size),
            sliding: sliding.div_ceil(size),
            window: if sliding > 0 { window } else { 0 },
        };
        let cost = |&size: &usize| {
            let groups = groups_of(size);
            size * (FULL_WEIGHT * groups.full + groups.sliding) * (GROUP_COST + groups.count())
        };
        let size = (1..=layers.len()).min_by_key(cost).unwrap_or(1);
        let groups = groups_of(size);
        let mut next = [0, groups.full * size];
        let place = |layer| {
            let next = &mut next[usize::from(slides(layer))];
            *next += 1;
            Place { group: (*next - 1) / size, cache: (*next - 1) % size }
        };
        Self { groups, size, places: layers.iter().map(place).collect() }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn gemma(layers: usize) -> Vec<LayerKind> {
        (1..=layers).map(|number| LayerKind { sliding: number % 6 != 0, sparse: false }).collect()
    }

    #[test]
    fn gemma_takes_few_groups_and_each_layer_has_its_own_place() {
        for (layers, size, sliding) in [(26, 4, 6), (34, 5, 6), (48, 8, 5), (62, 11, 5)] {
            let (layers, window) = (gemma(layers), 1024);
            let grouping = Grouping::new(&layers, window, 4096);
            assert_eq!((grouping.size, grouping.groups), (size, LayerGroups { full: 1, sliding, window }));
            assert_eq!(grouping.places.iter().collect::<HashSet<_>>().len(), layers.len());
            for (layer, place) in layers.iter().zip(&grouping.places) {
                assert!(layer.sliding == (place.group > 0) && place.group <= sliding && place.cache < size);
            }
        }
    }

    #[test]
    fn like_layers_are_one_group_and_a_window_over_the_whole_context_is_none() {
        let grouping = Grouping::new(&gemma(26), 1024, 1024);
        assert_eq!((grouping.size, grouping.groups), (26, LayerGroups::ONE));
        let grouping = Grouping::new(&gemma(5), 1024, 1025);
        assert_eq!((grouping.size, grouping.groups), (5, LayerGroups { full: 0, sliding: 1, window: 1024 }));
    }
}
