//! A map from the numbers of uses to items. Those numbers mostly come and go in long runs, so one node of its tree holds
//! many of them.

use std::collections::BTreeMap;
use std::collections::btree_map::{Entry, OccupiedEntry};

const RUN: u64 = u32::BITS as u64;

/// The items of consecutive uses. It is dropped with the last of them.
struct Run<T> {
    /// A bit for each item.
    present: u32,
    items: [T; RUN as usize],
}

pub struct UseOrder<T>(BTreeMap<u64, Run<T>>);

impl<T: Copy> UseOrder<T> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// `number` must be higher than any before.
    pub fn push(&mut self, number: u64, item: T) {
        let run = match self.0.last_entry() {
            Some(last) if *last.key() == number / RUN => last.into_mut(),
            _ => self.0.entry(number / RUN).or_insert(Run { present: 0, items: [item; _] }),
        };
        run.present |= 1 << (number % RUN);
        run.items[(number % RUN) as usize] = item;
    }

    pub fn remove(&mut self, number: u64) -> Option<T> {
        let Entry::Occupied(run) = self.0.entry(number / RUN) else { return None };
        take(run, (number % RUN) as u32)
    }

    pub fn first_number(&self) -> Option<u64> {
        self.0.first_key_value().map(|(key, run)| key * RUN + u64::from(run.present.trailing_zeros()))
    }

    pub fn pop_first(&mut self) -> Option<T> {
        let run = self.0.first_entry()?;
        let place = run.get().present.trailing_zeros();
        take(run, place)
    }
}

fn take<T: Copy>(mut entry: OccupiedEntry<u64, Run<T>>, place: u32) -> Option<T> {
    let run = entry.get_mut();
    let item = (run.present & 1 << place != 0).then_some(run.items[place as usize]);
    run.present &= !(1 << place);
    if run.present == 0 {
        entry.remove();
    }
    item
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_answers_as_a_plain_map_does() {
        let mut rng = StdRng::seed_from_u64(0);
        let mut order = UseOrder::new();
        let mut plain = BTreeMap::new();
        for number in 0..5000u64 {
            match rng.random_range(0..8) {
                0 | 1 => assert_eq!(order.pop_first(), plain.pop_first().map(|(_, item)| item)),
                2..5 => {
                    let earlier = number.saturating_sub(rng.random_range(0..50));
                    assert_eq!(order.remove(earlier), plain.remove(&earlier));
                }
                _ => {
                    order.push(number, !number);
                    plain.insert(number, !number);
                }
            }
            assert_eq!(order.first_number(), plain.keys().next().copied());
        }
    }
}
