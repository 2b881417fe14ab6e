//! A batch's metadata, as the 32-bit words that kernels read: rows, picks, slots, attention's tasks and block tables.
//!
//! Lengths and positions are in those words. All that a launch itself depends on is in the [`GraphKey`], so one CUDA
//! graph serves every batch with that key. The structs mirror those in `cuda/metadata.cuh`.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use candle_core::Result;
use paceline_core::LayerGroups;

use super::sample::first_guess;
use crate::batch::Segment;
use crate::kernels::pieces;
use crate::{AttentionLayer, Batch, Budget, Heads, LatentHeads, Setup, Token};

const ROW_WORDS: usize = 4;
const TASK_WORDS: usize = size_of::<Task>() / 4;
/// As in `cuda/flash.cuh`: the most queries of a narrow task, and keys of a stage.
const NARROW_QUERIES: usize = 16;
const STAGE_KEYS: usize = 64;
/// More would make the merge take longer than splitting saves.
const MAX_PARTS: usize = 32;
/// Contexts are split for at most this many blocks on each multiprocessor.
const MAX_RESIDENT_BLOCKS: usize = 4;
/// With this many keys for each query, a part's queries and result are under 5% of what it reads.
const KEYS_PER_QUERY: usize = 32;
const SHORTEST_PART: usize = 128;
/// The same for a task with many queries.
const SHORTEST_WIDE_PART: usize = 512;

/// The most queries of a task, as in `cuda/merge.cuh`.
pub fn task_queries(heads: Heads) -> usize {
    if heads.size <= 256 { 64 } else { 32 }
}

/// How a candidate wants a batch cut into tasks.
#[derive(Clone, Copy, Default)]
pub struct TaskRules {
    /// How many blocks a multiprocessor holds, which contexts are split to fill; 0 if they must stay whole.
    pub resident_blocks: usize,
    /// The most queries of a task, if prompts have a kernel of their own.
    pub prompt_queries: Option<usize>,
}

impl TaskRules {
    pub fn splitting_for(resident_blocks: usize) -> Self {
        Self { resident_blocks, prompt_queries: None }
    }
}

/// What a layer's tasks depend on. Layers that agree in it share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskShape {
    pub heads: Heads,
    /// Whether the layer has a sliding window.
    pub slides: bool,
    pub is_two_way: bool,
    pub kind: TaskKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TaskKind {
    /// A task has some queries of one sequence.
    Grouped,
    /// The same of one row. Its keys count the selected positions, and it stands at the last of those.
    Selected(Budget),
    /// A task has one row. Its keys count the selected positions, where there are more than `top_k`.
    Latent(LatentHeads),
    /// Task `i` has row `i` and no keys. It tells a kernel that row's position and block table.
    Rows,
}

impl TaskShape {
    pub fn of(layer: AttentionLayer, groups: LayerGroups) -> Self {
        Self {
            heads: layer.heads,
            slides: layer.group >= groups.full,
            is_two_way: layer.is_two_way,
            kind: layer.budget.map_or(TaskKind::Grouped, TaskKind::Selected),
        }
    }
}

/// The groups with a window, or those without. They see the same positions, so their block tables are interleaved.
pub fn alike_groups(groups: LayerGroups, slides: bool) -> Range<usize> {
    if slides { groups.full..groups.count() } else { 0..groups.full }
}

/// Offsets count words.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GraphKey {
    pub program: u8,
    pub has_adapters: bool,
    pub rows: usize,
    pub picks: Span,
    /// The slot mapping: for each group of layers, where in the pool each row's key and value go.
    pub slots_at: usize,
    pub task_lists: Vec<TaskList>,
    pub tables_at: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskList {
    pub shape: TaskShape,
    pub tasks: Span,
    /// Those for the kernel of [`TaskRules::prompt_queries`], which are not among the others.
    pub prompt_tasks: Span,
    pub most_queries: usize,
    /// Each row is its sequence's only one and has one task, and no other row sees its key.
    pub rows_are_independent: bool,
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
    queries: u16,
    sees_ahead: u16,
    table: i32,
    start: u32,
    end: u32,
    first_partial: u16,
    part: u8,
    parts: u8,
}

/// A batch's tasks for one shape.
#[derive(Default)]
struct Tasks {
    general: Vec<Task>,
    prompts: Vec<Task>,
    most_queries: usize,
}

pub struct MetadataBuilder {
    setup: Setup,
    multiprocessors: usize,
    shapes: Vec<TaskShape>,
}

impl MetadataBuilder {
    pub fn new(setup: Setup, multiprocessors: usize) -> Self {
        Self { setup, multiprocessors, shapes: Vec::new() }
    }

    /// From now on, batches get tasks for this shape too. Returns whether it is new.
    pub fn add_shape(&mut self, shape: TaskShape) -> bool {
        let is_new = !self.shapes.contains(&shape);
        self.shapes.extend(is_new.then_some(shape));
        is_new
    }

    /// The most parts that a batch's contexts are ever cut into.
    pub fn most_parts(&self, heads: Heads) -> usize {
        self.spare_tasks(heads, MAX_RESIDENT_BLOCKS)
    }

    /// With one block for each KV head, as many tasks as run at once.
    fn spare_tasks(&self, heads: Heads, resident_blocks: usize) -> usize {
        resident_blocks.min(MAX_RESIDENT_BLOCKS) * self.multiprocessors / heads.kv
    }

    pub fn max_words(&self) -> usize {
        let Setup { max_rows, max_table_entries, groups, .. } = self.setup;
        let most_tasks =
            |heads: Heads| max_rows * heads.sharing().div_ceil(task_queries(heads)) + self.most_parts(heads);
        let tasks: usize = self.shapes.iter().map(|shape| most_tasks(shape.heads)).sum();
        (ROW_WORDS + 1) * max_rows + (tasks + 1) * TASK_WORDS + groups.count() * (max_rows + max_table_entries)
    }

    /// With `as_if_split`, the key is that of a batch with a long context.
    pub fn build(
        &self,
        batch: &Batch,
        rules: impl Fn(TaskShape) -> Result<TaskRules>,
        as_if_split: bool,
    ) -> Result<(GraphKey, Vec<u32>)> {
        let groups = self.setup.groups;
        let mut words = rows(batch, first_guess(&self.setup));
        let picks = Span { at: words.len(), count: batch.picks().len() };
        words.extend(batch.picks().iter().map(|&row| row as u32));
        let slots_at = words.len();
        (0..groups.count()).for_each(|group| self.append_slots(&mut words, batch, group));
        words.resize(words.len().next_multiple_of(TASK_WORDS), 0);

        let mut tables = Vec::new();
        let table_starts = [false, true].map(|slides| self.append_tables(&mut tables, batch, slides));
        let keys_are_private = !batch.is_short && self.keys_are_private(batch, &tables);

        let mut lists = Vec::with_capacity(self.shapes.len());
        // One key serves all batches with any split, so that two graphs are enough.
        let mut any_split = as_if_split;
        for &shape in &self.shapes {
            let table_starts = &table_starts[usize::from(shape.slides)];
            let TaskRules { resident_blocks, prompt_queries } = rules(shape)?;
            let mut tasks = match shape.kind {
                TaskKind::Grouped if batch.is_short => {
                    // As many as there would be if each row were a sequence of its own.
                    let mut tasks = self.whole_tasks(batch, shape, table_starts, None);
                    tasks.most_queries = task_queries(shape.heads);
                    let count = batch.rows() * shape.heads.sharing().div_ceil(tasks.most_queries);
                    tasks.general.resize(count, Task::default());
                    tasks
                }
                TaskKind::Grouped => self.whole_tasks(batch, shape, table_starts, prompt_queries),
                TaskKind::Selected(budget) => selected_tasks(batch, shape, budget, table_starts),
                TaskKind::Latent(heads) => row_tasks(batch, shape, heads.top_k.unwrap_or(usize::MAX), table_starts),
                TaskKind::Rows => row_tasks(batch, shape, 0, table_starts),
            };
            let spare = self.spare_tasks(shape.heads, resident_blocks);
            // A latent's partial results are so large that a part needs twice the keys where those take half the bytes.
            let stretch = if self.setup.fp8_cache && matches!(shape.kind, TaskKind::Latent(_)) { 2 } else { 1 };
            let whole = tasks.general.len();
            tasks.general = split(&tasks.general, spare, stretch);
            any_split |= tasks.general.len() > whole;
            let can_split = whole > 0 && (!shape.slides || groups.window >= 2 * SHORTEST_PART);
            let count_if_split = if can_split { whole + spare } else { tasks.general.len() };
            lists.push((shape, tasks, count_if_split));
        }
        let append = |(shape, Tasks { general, prompts, most_queries }, count_if_split): (TaskShape, Tasks, usize)| {
            let prompt_tasks = Span { at: words.len(), count: prompts.len() };
            words.extend(bytemuck::cast_slice::<Task, u32>(&prompts));
            let tasks = Span { at: words.len(), count: if any_split { count_if_split } else { general.len() } };
            words.extend(bytemuck::cast_slice::<Task, u32>(&general));
            words.resize(tasks.at + tasks.count * TASK_WORDS, 0);
            let rows_are_independent =
                keys_are_private && shape.kind == TaskKind::Grouped && shape.heads.sharing() <= NARROW_QUERIES;
            TaskList { shape, tasks, prompt_tasks, most_queries, rows_are_independent }
        };
        let task_lists = lists.into_iter().map(append).collect();
        let key = GraphKey {
            program: batch.program,
            has_adapters: batch.has_adapters,
            rows: batch.rows(),
            picks,
            slots_at,
            task_lists,
            tables_at: words.len(),
        };
        words.append(&mut tables);
        Ok((key, words))
    }

    /// Whether each row is the only one that sees its new key.
    /// Sequences that share a prefix may read a block in the very pass that writes it.
    fn keys_are_private(&self, batch: &Batch, tables: &[u32]) -> bool {
        let Setup { groups, block_size, .. } = self.setup;
        if batch.segments().iter().any(|segment| segment.rows.len() > 1 || segment.reach > 0) {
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

    fn append_slots(&self, words: &mut Vec<u32>, batch: &Batch, group: usize) {
        let block_size = self.setup.block_size;
        let first = words.len();
        words.resize(first + batch.rows(), u32::MAX);
        for segment in batch.segments() {
            let table = batch.table(segment, group);
            for (row, position) in segment.rows_and_positions() {
                let block = table.block(position / block_size).index();
                words[first + row] = (block * block_size + position % block_size) as u32;
            }
        }
    }

    /// Returns where each segment's table starts.
    fn append_tables(&self, tables: &mut Vec<u32>, batch: &Batch, slides: bool) -> Vec<i32> {
        let alike = alike_groups(self.setup.groups, slides);
        let segments = if alike.is_empty() { &[] } else { batch.segments() };
        segments.iter().map(|segment| self.append_table(tables, batch, segment, alike.clone())).collect()
    }

    /// Appends the blocks that a segment sees, with the groups interleaved. Returns where its block 0 would be.
    fn append_table(&self, tables: &mut Vec<u32>, batch: &Batch, segment: &Segment, alike: Range<usize>) -> i32 {
        let Setup { groups, block_size, .. } = self.setup;
        let first = groups.first_seen(alike.start, segment.position) / block_size;
        let count = segment.seen_end().div_ceil(block_size) - first;
        let start = tables.len();
        tables.resize(start + count * alike.len(), 0);
        for (offset, group) in alike.clone().enumerate() {
            let table = batch.table(segment, group);
            let entries = tables[start..].iter_mut().skip(offset).step_by(alike.len());
            entries.zip(first..).for_each(|(entry, index)| *entry = table.block(index).0);
        }
        start as i32 - (first * alike.len()) as i32
    }

    /// How many of a segment's first queries go to the kernel for prompts, whose tasks have `most`.
    fn queries_for_prompt_kernel(&self, segment: &Segment, shape: TaskShape, most: usize) -> usize {
        let queries = segment.rows.len() * shape.heads.sharing();
        let group = alike_groups(self.setup.groups, shape.slides).start;
        let keys = segment.seen_end() - self.setup.groups.first_seen(group, segment.position);
        // It splits no context, so a few tokens after a long one would leave most of the GPU idle.
        let fills_gpu = 2 * queries.div_ceil(most) * shape.heads.kv >= self.multiprocessors;
        if segment.rows.len() == 1 || !(fills_gpu || keys < 2 * SHORTEST_WIDE_PART) {
            return 0;
        }
        // What would be a narrow task stays one, since it would leave most rows of a product empty.
        let rest = queries % task_queries(shape.heads);
        if rest <= NARROW_QUERIES { queries - rest } else { queries }
    }

    /// Tasks over whole contexts. Padding counts as decoding rows do.
    fn whole_tasks(
        &self,
        batch: &Batch,
        shape: TaskShape,
        table_starts: &[i32],
        prompt_queries: Option<usize>,
    ) -> Tasks {
        let sharing = shape.heads.sharing();
        let groups = self.setup.groups;
        let group = alike_groups(groups, shape.slides).start;
        let real_rows = batch.segments().last().map_or(0, |segment| segment.rows.end);
        let mut tasks = Tasks::default();
        let padding = (real_rows..batch.rows()).map(|_| None);
        for (index, segment) in batch.segments().iter().map(Some).chain(padding).enumerate() {
            let all = segment.map_or(1, |segment| segment.rows.len()) * sharing;
            let of_prompt = segment
                .zip(prompt_queries)
                .map_or(0, |(segment, most)| self.queries_for_prompt_kernel(segment, shape, most));
            let others = pieces(all - of_prompt, task_queries(shape.heads));
            let others = others.map(|queries| of_prompt + queries.start..of_prompt + queries.end);
            for queries in pieces(of_prompt, prompt_queries.unwrap_or(1)).chain(others) {
                let list = if queries.start < of_prompt { &mut tasks.prompts } else { &mut tasks.general };
                tasks.most_queries = queries.len().max(tasks.most_queries);
                let reach = segment.filter(|_| shape.is_two_way).map_or(0, |segment| segment.reach);
                list.push(segment.map_or_else(Task::default, |segment| Task {
                    first_row: segment.rows.start as u32,
                    first_position: segment.position as u32,
                    first_query: queries.start as u32,
                    queries: queries.len() as u16,
                    sees_ahead: (reach > 0).into(),
                    table: table_starts[index],
                    start: groups.first_seen(group, segment.position + queries.start / sharing) as u32,
                    end: reach.max(segment.position + queries.end.div_ceil(sharing)) as u32,
                    first_partial: 0,
                    part: 0,
                    parts: 1,
                }));
            }
        }
        // The short ones fill the gaps at the end.
        tasks.prompts.sort_by_key(|task| Reverse(task.end - task.start));
        tasks
    }
}

/// One task for each row, with at most `most_keys`.
fn row_tasks(batch: &Batch, shape: TaskShape, most_keys: usize, table_starts: &[i32]) -> Tasks {
    let queries = shape.heads.sharing();
    let mut tasks = vec![Task::default(); batch.rows()];
    for (segment, &table) in batch.segments().iter().zip(table_starts) {
        for (row, position) in segment.rows_and_positions() {
            tasks[row] = Task {
                first_row: row as u32,
                first_position: position as u32,
                queries: queries as u16,
                table,
                end: most_keys.min(position + 1) as u32,
                parts: 1,
                ..Task::default()
            };
        }
    }
    Tasks { general: tasks, most_queries: queries, ..Tasks::default() }
}

fn selected_tasks(batch: &Batch, shape: TaskShape, budget: Budget, table_starts: &[i32]) -> Tasks {
    let Tasks { general: rows, most_queries: sharing, .. } = row_tasks(batch, shape, usize::MAX, table_starts);
    let most_queries = task_queries(shape.heads).min(sharing);
    let of_row = |row: Task| {
        let keys = budget.positions(row.first_position as usize) as u32;
        pieces(sharing, most_queries).map(move |queries| match row.queries {
            0 => row,
            _ => Task {
                first_position: keys - 1,
                first_query: queries.start as u32,
                queries: queries.len() as u16,
                end: keys,
                ..row
            },
        })
    };
    Tasks { general: rows.into_iter().flat_map(of_row).collect(), most_queries, ..Tasks::default() }
}

fn rows(batch: &Batch, first_guess: usize) -> Vec<u32> {
    let at_start = |token: &Token| match *token {
        Token::Known(token) => [token.0, 0, 0, 0],
        Token::Chosen(choice) => [!(choice as u32), 0, 0, 0],
        Token::Guess(guess) => [!((first_guess + guess) as u32), 0, 0, 0],
    };
    let mut rows: Vec<[u32; ROW_WORDS]> = batch.tokens().iter().map(at_start).collect();
    for (row, place) in batch.segments().iter().flat_map(Segment::rows_and_places) {
        rows[row][1..].copy_from_slice(&place);
    }
    rows.into_flattened()
}

/// Cuts the contexts that are longer than a block's fair share, into at most `spare` parts in all. That fills the
/// GPU for a small batch, and keeps one long context from holding up a large one.
/// The longest come first, so that the short ones fill the gaps at the end.
fn split(whole: &[Task], spare: usize, stretch: usize) -> Vec<Task> {
    let length = |task: &Task| (task.end - task.start) as usize;
    let fair_share = whole.iter().map(length).sum::<usize>().div_ceil(spare.max(1));
    let mut tasks = Vec::with_capacity(whole.len());
    let mut first_partial = 0;
    for &task in whole {
        let worthwhile = (KEYS_PER_QUERY * task.queries as usize).clamp(SHORTEST_PART, SHORTEST_WIDE_PART);
        let shortest = (stretch * worthwhile).max(fair_share);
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
