//! Every forward pass multiplies by its matrices in the same order, so the last pass tells which weights come next.

use std::collections::BTreeMap;

use crate::cpu::prefetch::Prefetch;

#[derive(Default)]
pub struct Order {
    /// Each matrix's weights, with the index of the one that last came after it.
    matrices: Vec<(Prefetch, usize)>,
    indexes: BTreeMap<Prefetch, usize>,
    latest: usize,
}

impl Order {
    /// Notes that `weights` are read now, and returns those that are likely to follow.
    pub fn follow(&mut self, weights: Prefetch) -> Prefetch {
        let expected = self.matrices.get(self.latest).map(|&(_, next)| next);
        let index = expected.filter(|&next| self.matrices[next].0 == weights).unwrap_or_else(|| {
            *self.indexes.entry(weights).or_insert_with(|| {
                self.matrices.push((weights, self.matrices.len()));
                self.matrices.len() - 1
            })
        });
        self.matrices[self.latest].1 = index;
        self.latest = index;
        self.matrices[self.matrices[index].1].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_pass_knows_what_follows_each_matrix() {
        let memory = [0u8; 3];
        let [first, second, third] = [0, 1, 2].map(|start| Prefetch::of(&memory, start..start + 1));
        let mut order = Order::default();
        [first, second, third].into_iter().for_each(|weights| _ = order.follow(weights));
        assert!([first, second, third].map(|weights| order.follow(weights)) == [second, third, first]);
    }
}
