//! A batch as the words that kernels read: rows, picks, cache lines, attention's tasks and block tables.
//!
//! Lengths and positions live in those words. All that a launch itself depends on is in the [`GraphKey`], so one
//! graph serves every batch of that key. The structs mirror those in `cuda/metadata.cuh`.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use paceline_core::LayerGroups;

use crate::batch::Segment;
use crate::kernels::pieces;
use crate::{Batch, Setup, Token};

const ROW_WORDS: usize = 2;
const TASK_WORDS: usize = size_of::<Task>() / 4;
/// As in `cuda/merge.cuh` and `cuda/flash.cuh`: the most queries of a task and of a narrow one, and keys of a stage.
pub const TASK_QUERIES: usize = 64;
const NARROW_QUERIES: usize = 16;
const STAGE_KEYS: usize = 64;
/// More would make the merge take longer than splitting saves.
const MAX_PARTS: usize = 32;
/// Contexts are split for at most this many blocks on each multiprocessor.
const MAX_RESIDENT_BLOCKS: usize = 4;
/// With this many keys for each query, a part's queries and result are under 5% of what it reads.
const KEYS_PER_QUERY: usize = 32;
const SHORTEST_PART: usize = 128;

/// The groups of layers that see the whole context, and those with a window. Each kind shares its tasks.
pub fn alike_groups(groups: LayerGroups) -> [Range<usize>; 2] {
    [0..groups.full, groups.full..groups.count()]
}

/// Offsets count words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct GraphKey {
    pub rows: usize,
    pub picks: Span,
    /// For each group, the cache line of each row.
    pub lines_at: usize,
    /// For each of [`alike_groups`].
    pub tasks: [Span; 2],
    pub most_queries: usize,
    /// Each row is its sequence's only one and has one task, and no other row sees its key.
    pub rows_are_independent: bool,
    pub tables_at: usize,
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
    first_partial: u16,
    part: u8,
    parts: u8,
}

#[derive(Clone, Copy)]
pub struct MetadataBuilder {
    pub setup: Setup,
    pub multiprocessors: usize,
}

impl MetadataBuilder {
    /// The most parts that contexts are ever cut into.
    pub fn most_parts(&self) -> usize {
        self.spare_tasks(MAX_RESIDENT_BLOCKS)
    }

    /// With one block for each KV head, as many tasks as run at once.
    fn spare_tasks(&self, resident_blocks: usize) -> usize {
        resident_blocks.min(MAX_RESIDENT_BLOCKS) * self.multiprocessors / self.setup.heads.kv
    }

    pub fn max_words(&self) -> usize {
        let Setup { max_rows, max_table_entries, heads, groups, .. } = self.setup;
        let kinds = alike_groups(groups).iter().filter(|alike| !alike.is_empty()).count();
        let tasks = kinds * (max_rows * heads.sharing().div_ceil(TASK_QUERIES) + self.most_parts());
        (ROW_WORDS + 1) * max_rows + (tasks + 1) * TASK_WORDS + groups.count() * (max_rows + max_table_entries)
    }

    /// A multiprocessor holds `resident_blocks` of attention; with 0, contexts stay whole. With `as_if_split`, the key
    /// is that of a batch with a long context.
    pub fn plan(&self, batch: &Batch, resident_blocks: usize, as_if_split: bool) -> (GraphKey, Vec<u32>) {
        let mut words = rows(batch);
        let picks = Span { at: words.len(), count: batch.picks().len() };
        words.extend(batch.picks().iter().map(|&row| row as u32));
        let lines_at = words.len();
        (0..self.setup.groups.count()).for_each(|group| self.append_lines(&mut words, batch, group));
        words.resize(words.len().next_multiple_of(TASK_WORDS), 0);

        let mut tables = Vec::new();
        let wholes = alike_groups(self.setup.groups).map(|alike| self.whole_tasks(batch, alike, &mut tables));
        let spare = self.spare_tasks(resident_blocks);
        let cut = wholes.each_ref().map(|(whole, _)| split(whole, spare));
        let is_split = |kind: usize| cut[kind].len() > wholes[kind].0.len();
        // One key serves all batches with any split, so that two graphs are enough.
        let any_split = as_if_split || is_split(0) || is_split(1);
        let can_split = [true, self.setup.groups.window >= 2 * SHORTEST_PART];
        let tasks = [0, 1].map(|kind| {
            let whole = wholes[kind].0.len();
            let count = if any_split && can_split[kind] && whole > 0 { whole + spare } else { cut[kind].len() };
            let at = words.len();
            words.extend(bytemuck::cast_slice::<Task, u32>(&cut[kind]));
            words.resize(at + count * TASK_WORDS, 0);
            Span { at, count }
        });
        let key = GraphKey {
            rows: batch.rows(),
            picks,
            lines_at,
            tasks,
            most_queries: wholes[0].1.max(wholes[1].1),
            rows_are_independent: self.rows_are_independent(batch, &tables),
            tables_at: words.len(),
        };
        words.append(&mut tables);
        (key, words)
    }

    /// Sequences that share a prefix may read a block in the very pass that writes it.
    fn rows_are_independent(&self, batch: &Batch, tables: &[u32]) -> bool {
        let Setup { heads, groups, block_size, .. } = self.setup;
        if heads.sharing() > NARROW_QUERIES || batch.segments().iter().any(|segment| segment.rows.len() > 1) {
            return false;
        }
        let mut written = Vec::new();
        for (segment, group) in
            batch.segments().iter().flat_map(|segment| (0..groups.count()).map(move |group| (segment, group)))
        {
            let block = batch.table(segment, group).block(segment.position / block_size).index();
            written.resize(written.len().max(block / 64 + 1), 0u64);
            written[block / 64] |= 1 << (block % 64);
        }
        let is_written =
            |block: u32| written.get(block as usize / 64).is_some_and(|bits| bits >> (block % 64) & 1 == 1);
        tables.iter().filter(|&&block| is_written(block)).count() == batch.segments().len() * groups.count()
    }

    fn append_lines(&self, words: &mut Vec<u32>, batch: &Batch, group: usize) {
        let Setup { heads, block_size, .. } = self.setup;
        let first = words.len();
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
        let count = (segment.position + segment.rows.len()).div_ceil(block_size) - first;
        let start = tables.len();
        tables.resize(start + count * alike.len(), 0);
        for (offset, group) in alike.clone().enumerate() {
            let table = batch.table(segment, group);
            let entries = tables[start..].iter_mut().skip(offset).step_by(alike.len());
            entries.zip(first..).for_each(|(entry, index)| *entry = table.block(index).0);
        }
        start as i32 - (first * alike.len()) as i32
    }

    /// Tasks over whole contexts, and the most queries of any. Padding counts as decoding rows do.
    fn whole_tasks(&self, batch: &Batch, alike: Range<usize>, tables: &mut Vec<u32>) -> (Vec<Task>, usize) {
        let sharing = self.setup.heads.sharing();
        let groups = self.setup.groups;
        let real_rows = batch.segments().last().map_or(0, |segment| segment.rows.end);
        let mut tasks = Vec::new();
        let mut most_queries = 0;
        if alike.is_empty() {
            return (tasks, most_queries);
        }
        for segment in batch.segments().iter().map(Some).chain((real_rows..batch.rows()).map(|_| None)) {
            let table = segment.map_or(0, |segment| self.append_table(tables, batch, segment, alike.clone()));
            for queries in pieces(segment.map_or(1, |segment| segment.rows.len()) * sharing, TASK_QUERIES) {
                most_queries = queries.len().max(most_queries);
                tasks.push(segment.map_or_else(Task::default, |segment| Task {
                    first_row: segment.rows.start as u32,
                    first_position: segment.position as u32,
                    first_query: queries.start as u32,
                    queries: queries.len() as u32,
                    table,
                    start: groups.first_seen(alike.start, segment.position + queries.start / sharing) as u32,
                    end: (segment.position + queries.end.div_ceil(sharing)) as u32,
                    first_partial: 0,
                    part: 0,
                    parts: 1,
                }));
            }
        }
        (tasks, most_queries)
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
/// GPU for a small batch, and keeps one long context from holding up a large one.
/// The longest come first, so that the short ones fill the gaps at the end.
fn split(whole: &[Task], spare: usize) -> Vec<Task> {
    let length = |task: &Task| (task.end - task.start) as usize;
    let fair_share = whole.iter().map(length).sum::<usize>().div_ceil(spare.max(1));
    let mut tasks = Vec::with_capacity(whole.len());
    let mut first_partial = 0;
    for &task in whole {
        let shortest = (KEYS_PER_QUERY * task.queries as usize).clamp(SHORTEST_PART, 512).max(fair_share);
        let keys = length(&task);
        if keys < 2 * shortest {
            tasks.push(task);
            continue;
        }
        let part_len = keys.div_ceil(MAX_PARTS.min(keys / shortest)).next_multiple_of(STAGE_KEYS);
        let parts = keys.div_ceil(part_len) as u8;
        for (range, part) in pieces(keys, part_len).zip(0..) {
            let [start, end] = [range.start, range.end].map(|key| task.start + key as u32);
            tasks.push(Task { start, end, first_partial, part, parts, ..task });
        }
        first_partial += u16::from(parts);
    }
    tasks.sort_by_key(|task| Reverse(length(task)));
    tasks
}
