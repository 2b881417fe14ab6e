//! Paged attention over a ragged batch.
//!
//! A group is a few queries (tokens by the query heads of one KV head) that are multiplied together.
//! The context is cut into spans at fixed positions. Each span gets a softmax of its own, and the spans
//! are merged in order. Whether one task walks a group's spans or many share them out, the same
//! operations run in the same order, so decoding and prefill give the same bits.

mod partial;
mod reads;
mod run;
mod softmax;
mod span;
mod tasks;

use paceline_core::LayerGroups;

use self::run::Run;
use self::tasks::Task;
use super::Cpu;
use super::memory::THREAD_SCRATCH;
use super::paging::Paging;
use super::product::Multiplier;
use super::rotary::Projections;
use super::tile::Element;
use crate::{Batch, Budget};

pub struct Job<'a, W> {
    pub input: Projections<'a>,
    pub cache: &'a [W],
    pub paging: Paging,
    pub batch: &'a Batch,
    pub layer_groups: LayerGroups,
    pub layer_group: usize,
    pub is_two_way: bool,
    /// Each row's positions, in a sparse layer.
    pub selection: Option<(&'a [u32], Budget)>,
    /// The softmax scale, times the key scale of an FP8 cache.
    pub scale: f32,
    /// The value scale of an FP8 cache, and otherwise 1.
    pub value_scale: f32,
    /// Whether the model runs in bf16, so that queries and weights may be rounded to that.
    pub is_bf16: bool,
}

impl<W: Element> Job<'_, W> {
    pub fn run(&self, cpu: &Cpu, out: &mut [f32]) {
        let isa = cpu.isa;
        let multiplier = Multiplier::<W>::rounding_inputs(isa, self.is_bf16);
        let groups = self.groups(&multiplier);
        let page_bytes = self.paging.has_heads_side_by_side().then(|| self.paging.page_len() * size_of::<W>());
        let tasks = Task::all(&groups, cpu.pool.threads(), page_bytes);
        let mut scratch = cpu.scratch.borrow_mut();
        let run = Run::new(self, (isa, multiplier), &tasks, out, &mut scratch);
        cpu.pool.run_turns(tasks.len(), |turn| {
            THREAD_SCRATCH.with_borrow_mut(|scratch| {
                isa.vectorize(
                    #[inline(always)]
                    || run.attend(turn, scratch),
                );
            });
        });
        let is_first_part = |task: &Task| !task.is_whole() && task.spans.start == task.bundle_spans().start;
        let firsts: Vec<usize> = (0..tasks.len()).filter(|&task| is_first_part(&tasks[task])).collect();
        cpu.pool.run(firsts.len(), |index| {
            isa.vectorize(
                #[inline(always)]
                || run.join(firsts[index]),
            );
        });
    }
}
