//! A batch as the words that kernels read: rows, picks, cache lines, attention's tasks and block tables.
//!
//! Lengths and positions live in those words. All that a launch itself depends on is in the [`Form`], so one
//! graph serves every batch of that form. The records mirror those in `cuda/plan.cuh`.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use paceline_core::LayerGroups;

use crate::batch::Segment;
use crate::kernels::pieces;
use crate::{Batch, Setup, Token};

const ROW_WORDS: usize = 2;
const TASK_WORDS: usize = size_of::<Task>() / 4;
/// More would make the merge take longer than splitting saves.
const MAX_PARTS: usize = 64;
/// With this many keys for each query, a part's queries and result are under 5% of what it reads.
const KEYS_PER_QUERY: usize = 32;
const SHORTEST_PART: usize = 128;

/// A kind of attention block.
#[derive(Clone, Copy)]
pub struct Width {
    pub name: &'static str,
    pub warps: usize,
    /// The most keys in a stage of shared memory.
    pub keys: usize,
    /// How many blocks keep a multiprocessor busy.
    blocks_per_multiprocessor: usize,
}

/// A sequence with few queries takes the first; any other, the second.
pub const WIDTHS: [Width; 2] = [
    Width { name: "narrow", warps: 1, keys: 32, blocks_per_multiprocessor: 8 },
    Width { name: "wide", warps: 4, keys: 64, blocks_per_multiprocessor: 2 },
];

impl Width {
    pub fn queries(self) -> usize {
        16 * self.warps
    }
}

/// The groups of layers that see the whole context, and those with a window. Each kind shares its tasks.
pub fn alike_groups(groups: LayerGroups) -> [Range<usize>; 2] {
    [0..groups.full, groups.full..groups.count()]
}

/// Offsets count words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Form {
    pub rows: usize,
    pub picks: Span,
    /// For each group, the cache line of each row.
    pub lines_at: usize,
    /// For each of [`alike_groups`] and of [`WIDTHS`].
    pub attention: [[Launches; 2]; 2],
    pub tables_at: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Launches {
    pub tasks: Span,
    pub merges: Span,
    pub most_queries: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    pub at: usize,
    pub count: usize,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Task {
    first_row: u32,
    first_position: u32,
    first_query: u32,
    queries: u32,
    table: i32,
    start: u32,
    end: u32,
    partial: i32,
}

#[derive(Clone, Copy)]
pub struct Planner {
    pub setup: Setup,
    pub multiprocessors: usize,
}

impl Planner {
    /// The most parts that contexts are cut into: with one block for each KV head, enough to fill the GPU.
    pub fn spare_tasks(&self, width: Width) -> usize {
        (width.blocks_per_multiprocessor * self.multiprocessors).div_ceil(self.setup.heads.kv)
    }

    pub fn max_words(&self) -> usize {
        let Setup { max_rows, max_table_entries, heads, groups, .. } = self.setup;
        let spare: usize = WIDTHS.iter().map(|&width| self.spare_tasks(width)).sum();
        let kinds = alike_groups(groups).iter().filter(|alike| !alike.is_empty()).count();
        let tasks = kinds * (max_rows * heads.sharing().div_ceil(WIDTHS[1].queries()) + 2 * spare);
        (ROW_WORDS + 1) * max_rows + (tasks + 1) * TASK_WORDS + groups.count() * (max_rows + max_table_entries)
    }

    /// With `as_if_split`, the form is that of a batch with a long context.
    pub fn plan(&self, batch: &Batch, as_if_split: bool) -> (Form, Vec<u32>) {
        let mut words = rows(batch);
        let picks = Span { at: words.len(), count: batch.picks().len() };
        words.extend(batch.picks().iter().map(|&row| row as u32));
        let lines_at = words.len();
        (0..self.setup.groups.count()).for_each(|group| self.append_lines(&mut words, batch, group));
        words.resize(words.len().next_multiple_of(TASK_WORDS), 0);

        let mut tables = Vec::new();
        let wholes = alike_groups(self.setup.groups).map(|alike| self.whole_tasks(batch, alike, &mut tables));
        let mut attention = [[Launches::default(); 2]; 2];
        for (index, width) in WIDTHS.into_iter().enumerate() {
            let spare = self.spare_tasks(width);
            let cut = wholes.each_ref().map(|lists| split(&lists[index].0, width, spare));
            // One form serves all batches with any split, so that two graphs are enough.
            let any_split = as_if_split || cut.iter().any(|(_, merges)| !merges.is_empty());
            for (kind, (mut tasks, mut merges)) in cut.into_iter().enumerate() {
                let (whole, most_queries) = (wholes[kind][index].0.len(), wholes[kind][index].1);
                let can_split = kind == 0 || self.setup.groups.window >= 2 * SHORTEST_PART || !merges.is_empty();
                // The longest first, so that the short ones fill the gaps at the end.
                tasks.sort_by_key(|task| Reverse(task.end - task.start));
                if any_split && can_split && whole > 0 {
                    tasks.resize(whole + spare, Task::default());
                    merges.resize(whole.min(spare / 2), Task::default());
                }
                let mut append = |tasks: &[Task]| {
                    words.extend(bytemuck::cast_slice::<Task, u32>(tasks));
                    Span { at: words.len() - tasks.len() * TASK_WORDS, count: tasks.len() }
                };
                attention[kind][index] = Launches { tasks: append(&tasks), merges: append(&merges), most_queries };
            }
        }
        let tables_at = words.len();
        words.append(&mut tables);
        (Form { rows: batch.rows(), picks, lines_at, attention, tables_at }, words)
    }

    fn append_lines(&self, words: &mut Vec<u32>, batch: &Batch, group: usize) {
        let (Setup { heads, block_size, .. }, first) = (self.setup, words.len());
        words.resize(first + batch.rows(), u32::MAX);
        for segment in batch.segments() {
            let table = batch.table(segment, group);
            for (row, position) in segment.rows_and_positions() {
                let block = table.block(position / block_size).index();
                words[first + row] = (block * heads.kv * 2 * block_size + position % block_size) as u32;
            }
        }
    }

    /// Appends the blocks that a segment sees, with the groups interleaved. Returns where its block 0 would be.
    fn append_table(&self, tables: &mut Vec<u32>, batch: &Batch, segment: &Segment, alike: Range<usize>) -> i32 {
        let Setup { groups, block_size, .. } = self.setup;
        let first = groups.first_seen(alike.start, segment.position) / block_size;
        let (count, start) = ((segment.position + segment.rows.len()).div_ceil(block_size) - first, tables.len());
        tables.resize(start + count * alike.len(), 0);
        for (offset, group) in alike.clone().enumerate() {
            let table = batch.table(segment, group);
            let entries = tables[start..].iter_mut().skip(offset).step_by(alike.len());
            entries.zip(first..).for_each(|(entry, index)| *entry = table.block(index).0);
        }
        start as i32 - (first * alike.len()) as i32
    }

    /// For each width, tasks over whole contexts and the most queries of any. Padding counts as decoding rows do.
    fn whole_tasks(&self, batch: &Batch, alike: Range<usize>, tables: &mut Vec<u32>) -> [(Vec<Task>, usize); 2] {
        let (sharing, groups) = (self.setup.heads.sharing(), self.setup.groups);
        let real_rows = batch.segments().last().map_or(0, |segment| segment.rows.end);
        let mut lists = [(Vec::new(), 0), (Vec::new(), 0)];
        if alike.is_empty() {
            return lists;
        }
        for segment in batch.segments().iter().map(Some).chain((real_rows..batch.rows()).map(|_| None)) {
            let table = segment.map_or(0, |segment| self.append_table(tables, batch, segment, alike.clone()));
            let all_queries = segment.map_or(1, |segment| segment.rows.len()) * sharing;
            let index = usize::from(all_queries > WIDTHS[0].queries());
            let (tasks, most_queries) = &mut lists[index];
            for queries in pieces(all_queries, WIDTHS[index].queries()) {
                *most_queries = queries.len().max(*most_queries);
                tasks.push(segment.map_or_else(Task::default, |segment| Task {
                    first_row: segment.rows.start as u32,
                    first_position: segment.position as u32,
                    first_query: queries.start as u32,
                    queries: queries.len() as u32,
                    table,
                    start: groups.first_seen(alike.start, segment.position + queries.start / sharing) as u32,
                    end: (segment.position + queries.end.div_ceil(sharing)) as u32,
                    partial: -1,
                }));
            }
        }
        lists
    }
}

fn rows(batch: &Batch) -> Vec<u32> {
    let at_start = |token: &Token| match *token {
        Token::Known(token) => [token.0, 0],
        Token::Chosen(choice) => [!(choice as u32), 0],
    };
    let mut rows: Vec<[u32; ROW_WORDS]> = batch.tokens().iter().map(at_start).collect();
    for (row, position) in batch.segments().iter().flat_map(Segment::rows_and_positions) {
        rows[row][1] = position as u32;
    }
    rows.into_flattened()
}

/// Cuts the contexts that are longer than a block's fair share, into at most `spare` parts in all. That fills the
/// GPU for a small batch, and keeps one long context from holding up a large one. Returns tasks and merges.
fn split(whole: &[Task], width: Width, spare: usize) -> (Vec<Task>, Vec<Task>) {
    let fair_share = whole.iter().map(|task| (task.end - task.start) as usize).sum::<usize>().div_ceil(spare);
    let (mut tasks, mut merges, mut partials) = (Vec::new(), Vec::new(), 0);
    for &task in whole {
        let shortest = (KEYS_PER_QUERY * task.queries as usize).clamp(SHORTEST_PART, 512).max(fair_share);
        let (keys, first_partial) = ((task.end - task.start) as usize, partials);
        if keys < 2 * shortest {
            tasks.push(task);
            continue;
        }
        let part_len = keys.div_ceil(MAX_PARTS.min(keys / shortest)).next_multiple_of(width.keys);
        for part in pieces(keys, part_len) {
            let (start, end) = (task.start + part.start as u32, task.start + part.end as u32);
            tasks.push(Task { start, end, partial: partials as i32, ..task });
            partials += 1;
        }
        merges.push(Task { start: first_partial, end: partials, ..task });
    }
    (tasks, merges)
}
