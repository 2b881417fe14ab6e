//! A batch as the words that kernels read: rows, picks, attention's tasks and block tables.
//!
//! Lengths and positions live in those words. All that a launch itself depends on is in the [`Form`], so one
//! graph serves every batch of that form. The records mirror those in `cuda/plan.cuh`.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};

use crate::kernels::pieces;
use crate::{Batch, Setup, Token};

const ROW_WORDS: usize = 4;
const TASK_WORDS: usize = size_of::<Task>() / 4;
/// More would make the merge take longer than splitting saves.
const MAX_PARTS: usize = 64;
/// With this many keys for each query, a part's queries and result are under 5% of what it reads.
const KEYS_PER_QUERY: usize = 32;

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

/// Offsets count words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Form {
    pub rows: usize,
    pub picks: Span,
    pub attention: [Launches; 2],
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
    table: u32,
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
        let Setup { max_rows, max_table_entries, heads, .. } = self.setup;
        let spare: usize = WIDTHS.iter().map(|&width| self.spare_tasks(width)).sum();
        let tasks = max_rows * heads.sharing().div_ceil(WIDTHS[1].queries()) + 2 * spare;
        (ROW_WORDS + 1) * max_rows + (tasks + 1) * TASK_WORDS + max_table_entries
    }

    /// With `as_if_split`, the form is that of a batch with a long context.
    pub fn plan(&self, batch: &Batch, as_if_split: bool) -> (Form, Vec<u32>) {
        let mut words = self.rows(batch);
        let picks = Span { at: words.len(), count: batch.picks().len() };
        words.extend(batch.picks().iter().map(|&row| row as u32));
        words.resize(words.len().next_multiple_of(TASK_WORDS), 0);

        let mut attention = [Launches::default(); 2];
        for ((launches, width), (whole, most_queries)) in attention.iter_mut().zip(WIDTHS).zip(self.whole_tasks(batch))
        {
            let spare = self.spare_tasks(width);
            let (mut tasks, mut merges) = split(&whole, width, spare);
            // The longest first, so that the short ones fill the gaps at the end.
            tasks.sort_by_key(|task| Reverse(task.end - task.start));
            if !merges.is_empty() || (as_if_split && !whole.is_empty()) {
                tasks.resize(whole.len() + spare, Task::default());
                merges.resize(whole.len().min(spare / 2), Task::default());
            }
            let mut append = |tasks: &[Task]| {
                words.extend(bytemuck::cast_slice::<Task, u32>(tasks));
                Span { at: words.len() - tasks.len() * TASK_WORDS, count: tasks.len() }
            };
            *launches = Launches { tasks: append(&tasks), merges: append(&merges), most_queries };
        }
        let tables_at = words.len();
        words.extend(batch.block_tables().iter().map(|block| block.0));
        (Form { rows: batch.rows(), picks, attention, tables_at }, words)
    }

    fn rows(&self, batch: &Batch) -> Vec<u32> {
        let Setup { heads, block_size, .. } = self.setup;
        let padding = |token: &Token| match *token {
            Token::Known(token) => [token.0, 0, u32::MAX, 0],
            Token::Chosen(choice) => [!(choice as u32), 0, u32::MAX, 0],
        };
        let mut rows: Vec<[u32; ROW_WORDS]> = batch.tokens().iter().map(padding).collect();
        for segment in batch.segments() {
            for (row, position) in segment.rows_and_positions() {
                let block = batch.block_table(segment)[position / block_size].index();
                let line = block * heads.kv * 2 * block_size + position % block_size;
                (rows[row][1], rows[row][2]) = (position as u32, line as u32);
            }
        }
        rows.into_flattened()
    }

    /// For each width, tasks over whole contexts and the most queries of any. Padding counts as decoding rows do.
    fn whole_tasks(&self, batch: &Batch) -> [(Vec<Task>, usize); 2] {
        let sharing = self.setup.heads.sharing();
        let real_rows = batch.segments().last().map_or(0, |segment| segment.rows.end);
        let mut lists = [(Vec::new(), 0), (Vec::new(), 0)];
        for segment in batch.segments().iter().map(Some).chain((real_rows..batch.rows()).map(|_| None)) {
            let all_queries = segment.map_or(1, |segment| segment.rows.len()) * sharing;
            let kind = usize::from(all_queries > WIDTHS[0].queries());
            let (tasks, most_queries) = &mut lists[kind];
            for queries in pieces(all_queries, WIDTHS[kind].queries()) {
                *most_queries = queries.len().max(*most_queries);
                tasks.push(segment.map_or_else(Task::default, |segment| Task {
                    first_row: segment.rows.start as u32,
                    first_position: segment.position as u32,
                    first_query: queries.start as u32,
                    queries: queries.len() as u32,
                    table: segment.blocks.start as u32,
                    start: 0,
                    end: (segment.position + queries.end.div_ceil(sharing)) as u32,
                    partial: -1,
                }));
            }
        }
        lists
    }
}

/// Cuts the contexts that are longer than a block's fair share, into at most `spare` parts in all. That fills the
/// GPU for a small batch, and keeps one long context from holding up a large one. Returns tasks and merges.
fn split(whole: &[Task], width: Width, spare: usize) -> (Vec<Task>, Vec<Task>) {
    let fair_share = whole.iter().map(|task| task.end as usize).sum::<usize>().div_ceil(spare);
    let (mut tasks, mut merges, mut partials) = (Vec::new(), Vec::new(), 0);
    for &task in whole {
        let shortest = (KEYS_PER_QUERY * task.queries as usize).clamp(128, 512).max(fair_share);
        let (keys, first_partial) = (task.end as usize, partials);
        if keys < 2 * shortest {
            tasks.push(task);
            continue;
        }
        let part_len = keys.div_ceil(MAX_PARTS.min(keys / shortest)).next_multiple_of(width.keys);
        for part in pieces(keys, part_len) {
            tasks.push(Task { start: part.start as u32, end: part.end as u32, partial: partials as i32, ..task });
            partials += 1;
        }
        merges.push(Task { start: first_partial, end: partials, ..task });
    }
    (tasks, merges)
}
