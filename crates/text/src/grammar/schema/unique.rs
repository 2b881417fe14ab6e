//! `uniqueItems`. A grammar cannot remember an item, so the items are split into groups that share no value, and an
//! array is written as the orders in which it may take one item from each.

use std::collections::HashMap;

use indexmap::IndexSet;
use serde_json::Value;

use super::Rewriter;
use super::arrays::{Items, array};
use super::bounds::Bound;
use super::facts::Sizes;
use super::pattern::Pattern;
use super::rule::{Id, Kinds, Rule};

const MAX_ORDERS: usize = 256;
/// Five groups have 120 orders, and six 720.
const ANY_ORDER_ITEMS: usize = 5;
/// The subsets of this many constants take 233 orders.
const MAX_SUBSET_CONSTANTS: usize = 12;
const MAX_GROUPS: usize = 16;
/// The letters are in the order of how many English words start with them, so that groups come out alike in size.
const CHARACTERS: &str = "scpdrabmtiefhglwuonvjkqyzx0123456789";
/// Greek, Cyrillic in both cases, Hebrew, Arabic, Devanagari, kana, Han and Hangul. Each group gets a slice of each.
const SCRIPTS: [(usize, usize); 9] = [
    (0x3b1, 0x3ca),
    (0x410, 0x430),
    (0x430, 0x450),
    (0x5d0, 0x5eb),
    (0x627, 0x64b),
    (0x905, 0x93a),
    (0x3041, 0x30fb),
    (0x4e00, 0xa000),
    (0xac00, 0xd7a4),
];
const MAX_DIGITS: i32 = 12;
/// How far inside an item a part is sought that tells it from others.
const MAX_DEPTH: usize = 2;

/// For each place in the array, the groups that its item may be from.
type Order = Vec<Vec<usize>>;

impl Rewriter<'_> {
    pub(super) fn write_unique(&mut self, items: &Items, origin: Id) -> Result<Vec<Value>, String> {
        let least = items.sizes.least as usize;
        let most = items.sizes.most.map_or(usize::MAX, |most| most as usize);
        let goal = items.at(0);
        let (groups, orders) = match self.few_constants(goal)? {
            Some(constants) => {
                let orders = match order_count(constants.len(), most) <= MAX_ORDERS {
                    true => any_orders(&(0..constants.len()).collect::<Vec<_>>(), most),
                    false => listed_orders(0, constants.len()),
                };
                (constants.into_iter().map(|value| self.rules.add(Rule::values([value]), origin)).collect(), orders)
            }
            None => {
                let length = most.min(ANY_ORDER_ITEMS);
                let count = (1..=MAX_GROUPS).rfind(|&count| order_count(count, length) <= MAX_ORDERS).unwrap_or(1);
                let groups = self.groups(goal, count.max(least.min(CHARACTERS.len())), origin, 0)?;
                let indices: Vec<usize> = (0..groups.len()).collect();
                let orders = match least <= length {
                    true => any_orders(&indices, length),
                    false => vec![indices.chunks(1).map(Vec::from).collect()],
                };
                (groups, orders)
            }
        };

        let mut schemas = IndexSet::new();
        let mut unions = HashMap::new();
        for order in orders {
            let mut first = Vec::new();
            for (index, from) in order.into_iter().enumerate().take(most) {
                let rule = Rule::Any(from.iter().map(|&group| groups[group]).collect());
                let union = *unions.entry(from).or_insert_with(|| self.rules.add(rule, origin));
                let Some(item) = self.write(&[items.at(index), &[union][..]].concat())? else { break };
                first.push(item);
            }
            let sizes = Sizes { most: Some(first.len() as u64), ..items.sizes };
            schemas.extend(array(first, None, sizes));
        }
        match schemas.is_empty() && least > 1 {
            true => Err(self.refusal(origin, &format!("a grammar cannot tell {least} of these items apart"))),
            false => Ok(schemas.into_iter().collect()),
        }
    }

    fn few_constants(&mut self, goal: &[Id]) -> Result<Option<Vec<Value>>, String> {
        Ok(self.all_constants(goal)?.filter(|constants| constants.len() <= MAX_SUBSET_CONSTANTS))
    }

    fn all_constants(&mut self, goal: &[Id]) -> Result<Option<Vec<Value>>, String> {
        let mut all = IndexSet::new();
        for case in self.cases(goal)?.iter() {
            for kind in case.kinds.each() {
                match self.constants(case, kind, usize::MAX)? {
                    Some(constants) => all.extend(constants),
                    None if kind == Kinds::NUMBER => match self.listed_numbers(case)? {
                        Some(numbers) => all.extend(numbers),
                        None => return Ok(None),
                    },
                    None => return Ok(None),
                }
            }
        }
        Ok(Some(all.into_iter().collect()))
    }

    /// Up to `count` rules, no two of which hold for one value, and each of which leaves `goal` some value.
    fn groups(&mut self, goal: &[Id], count: usize, origin: Id, depth: usize) -> Result<Vec<Id>, String> {
        if let Some(constants) = self.all_constants(goal)? {
            let group = |index| Rule::values(constants.iter().skip(index).step_by(count).cloned());
            return Ok((0..count.min(constants.len())).map(|index| self.rules.add(group(index), origin)).collect());
        }
        let cases = self.cases(goal)?;
        let kinds = cases.iter().fold(Kinds::NONE, |kinds, case| kinds | case.kinds);
        let mut best = vec![Id::TRUE];
        if kinds.has(Kinds::STRING | Kinds::NUMBER) {
            // The first character is the model's freest choice, except in a date, an address or the like.
            let is_shaped = |id: &Id| matches!(*self.rules.get(*id), Rule::Format(..));
            let by_end = cases.iter().flat_map(|case| &case.facts).any(is_shaped);
            for by_end in [by_end, !by_end] {
                let groups = (0..count).map(|index| self.scalar_group(index, count, kinds, by_end, origin));
                let groups = groups.collect::<Result<_, _>>()?;
                if self.keep_better(&mut best, groups, goal)? >= count.min(ANY_ORDER_ITEMS) {
                    break;
                }
            }
        } else if let Some(case) = cases.first().filter(|_| depth < MAX_DEPTH) {
            let parts: Vec<_> = match case.kinds.has(Kinds::OBJECT) {
                true => self.required_goals(case)?.into_iter().map(|(name, goal)| (Some(name), goal)).collect(),
                false => vec![(None, self.first_item(case)?)],
            };
            for (name, part) in parts {
                let groups = self.groups(&part, count, origin, depth + 1)?.into_iter().map(|group| match &name {
                    // To break the opposite rule, a value must have the part.
                    Some(name) => !self.rules.add(Rule::Property(name.clone(), !group), origin),
                    None => !self.rules.add(Rule::Item(0, !group), origin),
                });
                let groups = groups.collect();
                if self.keep_better(&mut best, groups, goal)? == count {
                    break;
                }
            }
        }
        Ok(best)
    }

    /// Returns how many groups `best` has then.
    fn keep_better(&mut self, best: &mut Vec<Id>, groups: Vec<Id>, goal: &[Id]) -> Result<usize, String> {
        let mut filled = Vec::new();
        for group in groups {
            if self.write(&[goal, &[group]].concat())?.is_some() {
                filled.push(group);
            }
        }
        if filled.len() > best.len() {
            *best = filled;
        }
        Ok(best.len())
    }

    /// Strings by their first or last character, and numbers by their first digit. The last group has the other kinds.
    fn scalar_group(
        &mut self,
        index: usize,
        count: usize,
        kinds: Kinds,
        by_end: bool,
        origin: Id,
    ) -> Result<Id, String> {
        let own: String = CHARACTERS.chars().skip(index).step_by(count).collect();
        let mut class = format!("{own}{}", own.to_uppercase());
        for (first, end) in SCRIPTS {
            let border = |index: usize| first + (end - first) * index / count;
            if border(index) < border(index + 1) {
                class += &format!(r"\u{:04x}-\u{:04x}", border(index), border(index + 1) - 1);
            }
        }
        let is_last = index + 1 == count;
        if is_last {
            let scripts: String =
                SCRIPTS.iter().map(|(first, end)| format!(r"\u{first:04x}-\u{:04x}", end - 1)).collect();
            class = format!("{class}]|[^0-9A-Za-z{scripts}");
        }
        let pattern = if by_end { format!("(?:[{class}])$") } else { format!("^(?:[{class}])") };
        let mut options = Vec::new();
        let mut add_option = |this: &mut Self, rules: Vec<Rule>| {
            let parts = rules.into_iter().map(|rule| this.rules.add(rule, origin)).collect();
            options.push(this.rules.add(Rule::All(parts), origin));
        };
        if kinds.has(Kinds::STRING) {
            let pattern = Pattern::parse(&pattern, self.work)?.remove(0).0;
            add_option(self, vec![Rule::Kinds(Kinds::STRING), Rule::Pattern(pattern)]);
        }
        let bound = |value, is_upper| Rule::Bound(Bound { value, is_upper, is_exclusive: false });
        // The gap keeps a number with many decimals from being rounded into the next group.
        let below = |value: f64| bound(value - 0.001, true);
        if kinds.has(Kinds::NUMBER) {
            for digit in (1..10).skip(index).step_by(count).map(f64::from) {
                for unit in (0..MAX_DIGITS).map(|exponent| 10f64.powi(exponent)) {
                    add_option(
                        self,
                        vec![Rule::Kinds(Kinds::NUMBER), bound(digit * unit, false), below((digit + 1.0) * unit)],
                    );
                }
            }
        }
        if is_last {
            add_option(self, vec![Rule::Kinds(Kinds::NUMBER), below(1.0)]);
            add_option(self, vec![Rule::Kinds(Kinds::NUMBER), bound(10f64.powi(MAX_DIGITS), false)]);
            add_option(self, vec![Rule::Kinds(!(Kinds::STRING | Kinds::NUMBER))]);
        }
        Ok(self.rules.add(Rule::Any(options), origin))
    }
}

/// The last item may be from any group that is left, so it adds no orders.
fn order_count(groups: usize, length: usize) -> usize {
    (1..=groups).rev().take(length.min(groups).saturating_sub(1)).fold(1, usize::saturating_mul)
}

fn any_orders(groups: &[usize], length: usize) -> Vec<Order> {
    if length <= 1 || groups.len() <= 1 {
        return vec![vec![groups.into()]];
    }
    let starting_with = |&first: &usize| {
        let others: Vec<usize> = groups.iter().copied().filter(|&group| group != first).collect();
        any_orders(&others, length - 1).into_iter().map(move |rest| [vec![vec![first]], rest].concat())
    };
    groups.iter().flat_map(starting_with).collect()
}

/// Every subset of `start..end`, in rising order. Only every second item is fixed, which fences in the one before.
fn listed_orders(start: usize, end: usize) -> Vec<Order> {
    let mut orders = vec![vec![(start..end).collect()]];
    for second in start + 1..end {
        let head = vec![(start..second).collect(), vec![second]];
        orders.extend(listed_orders(second + 1, end).into_iter().map(|rest| [head.clone(), rest].concat()));
    }
    orders
}
