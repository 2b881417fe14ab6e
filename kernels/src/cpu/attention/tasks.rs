//! Cuts a batch into groups of queries, and those into tasks.

use std::ops::Range;

use super::Job;
use crate::batch::Segment;
use crate::cpu::product::Multiplier;
use crate::cpu::tile::{Element, LANES};
use crate::kernels::even_size;

/// A span's scores and weights should stay in L1.
pub const SPAN_PAGES: usize = 16;
/// With fewer bundles than this for each thread, every span is a task.
const BUNDLES_PER_THREAD: usize = 4;
/// A prompt's groups share each read of the cache, as far as this many bundles are left for each thread.
const PROMPT_BUNDLES_PER_THREAD: usize = 6;
const MAX_PROMPT_GROUPS: usize = 16;
/// In decoding, a task takes neighbouring heads whose pages make a run of up to this size. Memory delivers those up
/// to a tenth sooner than pages that lie apart.
const RUN_BYTES: usize = 24 << 10;

pub struct Group<'a> {
    pub segment: &'a Segment,
    pub kv_head: usize,
    /// Which of the segment's queries for this KV head it has, counted token by token.
    pub queries: Range<usize>,
    /// Query heads for each KV head.
    sharing: usize,
    /// The pages that any of its queries sees.
    pub pages: Range<usize>,
    /// Those of which every query sees every slot.
    pub open_pages: Range<usize>,
    /// Of a token that attends to selected positions: the pages that hold any, each with a bit for each such slot. The
    /// group's pages then count along this list.
    pub selected: Option<Vec<(usize, u16)>>,
}

impl Group<'_> {
    /// The token within the segment, and the head, of each query.
    #[inline(always)]
    pub fn tokens_and_heads(&self) -> impl Iterator<Item = (usize, usize)> {
        let (mut token, mut head) = (self.queries.start / self.sharing, self.queries.start % self.sharing);
        self.queries.clone().map(move |_| {
            let own = (token, self.kv_head * self.sharing + head);
            (token, head) = if head + 1 == self.sharing { (token + 1, 0) } else { (token, head + 1) };
            own
        })
    }

    pub fn spans(&self) -> Range<usize> {
        self.pages.start / SPAN_PAGES..self.pages.end.div_ceil(SPAN_PAGES)
    }

    fn is_beside(&self, next: &Self) -> bool {
        std::ptr::eq(self.segment, next.segment) && next.selected.is_none()
    }
}

/// A *bundle* of groups over some spans. A bundle has one sequence's groups: those of neighbouring tokens for one KV
/// head, or of the same tokens for neighbouring KV heads.
pub struct Task<'a> {
    pub groups: &'a [Group<'a>],
    pub spans: Range<usize>,
}

impl<'a> Task<'a> {
    /// `page_bytes` is there if neighbouring heads' pages lie side by side.
    pub fn all(groups: &'a [Group<'a>], threads: usize, page_bytes: Option<usize>) -> Vec<Self> {
        let spans: usize = groups.iter().map(|group| group.spans().len()).sum();
        let most_heads = page_bytes.map_or(1, |bytes| RUN_BYTES / bytes).min(spans / (BUNDLES_PER_THREAD * threads));
        let most_of_a_head = MAX_PROMPT_GROUPS.min(groups.len() / (PROMPT_BUNDLES_PER_THREAD * threads));
        let mut tasks = Vec::with_capacity(groups.len());
        let mut bundle = |groups: &'a [Group<'a>], most: usize| {
            let size = even_size(groups.len(), most.max(1));
            tasks.extend(groups.chunks(size).map(|groups| Self { groups, spans: Self::all_spans(groups) }));
        };
        for sequence in groups.chunk_by(Group::is_beside) {
            if sequence.iter().all(|group| group.queries.start == 0) {
                bundle(sequence, most_heads);
            } else {
                sequence.chunk_by(|a, b| a.kv_head == b.kv_head).for_each(|head| bundle(head, most_of_a_head));
            }
        }
        if tasks.len() >= BUNDLES_PER_THREAD * threads {
            return tasks;
        }
        let by_span = |Self { groups, spans }| spans.map(move |span| Self { groups, spans: span..span + 1 });
        tasks.into_iter().flat_map(by_span).collect()
    }

    fn all_spans(groups: &[Group]) -> Range<usize> {
        groups[0].spans().start..groups[groups.len() - 1].spans().end
    }

    /// Those of all tasks of its bundle.
    pub fn bundle_spans(&self) -> Range<usize> {
        Self::all_spans(self.groups)
    }

    pub fn is_whole(&self) -> bool {
        self.spans == self.bundle_spans()
    }

    pub fn kv_heads(&self) -> usize {
        self.groups[self.groups.len() - 1].kv_head + 1 - self.groups[0].kv_head
    }

    /// The pages of a span that any of its groups sees.
    #[inline(always)]
    pub fn pages(&self, span: usize) -> Range<usize> {
        let end = self.groups[self.groups.len() - 1].pages.end;
        self.groups[0].pages.start.max(span * SPAN_PAGES)..end.min((span + 1) * SPAN_PAGES)
    }
}

impl<'a, W: Element> Job<'a, W> {
    pub(super) fn groups(&self, multiplier: &Multiplier<W>) -> Vec<Group<'a>> {
        let heads = self.paging.heads;
        let sharing = heads.sharing();
        let first_choosing = self.selection.map_or(usize::MAX, |(_, budget)| budget.width());
        let mut groups = Vec::new();
        for segment in self.batch.segments() {
            let dense = first_choosing.saturating_sub(segment.position).min(segment.rows.len());
            for kv_head in 0..heads.kv {
                let queries = multiplier.row_groups(dense * sharing);
                groups.extend(queries.map(|queries| self.dense_group(segment, kv_head, queries)));
            }
            for token in dense..segment.rows.len() {
                let selected = self.selected_pages(segment.rows.start + token, segment.position + token);
                for kv_head in 0..heads.kv {
                    groups.extend(multiplier.row_groups(sharing).map(|own| Group {
                        segment,
                        kv_head,
                        queries: token * sharing + own.start..token * sharing + own.end,
                        sharing,
                        pages: 0..selected.len(),
                        open_pages: 0..0,
                        selected: Some(selected.clone()),
                    }));
                }
            }
        }
        groups
    }

    fn dense_group(&self, segment: &'a Segment, kv_head: usize, queries: Range<usize>) -> Group<'a> {
        let sharing = self.paging.heads.sharing();
        let [first, last] = [queries.start, queries.end - 1].map(|query| self.seen(segment, query / sharing));
        let pages = self.paging.locate(first.start).0..self.paging.locate(last.end - 1).0 + 1;
        let open_pages =
            if self.paging.has_full_pages() { last.start.div_ceil(LANES)..first.end / LANES } else { 0..0 };
        Group { segment, kv_head, queries, sharing, pages, open_pages, selected: None }
    }

    /// The positions that a segment's token sees.
    #[inline(always)]
    pub(super) fn seen(&self, segment: &Segment, token: usize) -> Range<usize> {
        let position = segment.position + token;
        let end = (position + 1).max(if self.is_two_way { segment.reach } else { 0 });
        self.layer_groups.first_seen(self.layer_group, position)..end
    }

    fn selected_pages(&self, row: usize, position: usize) -> Vec<(usize, u16)> {
        let mut pages: Vec<(usize, u16)> = Vec::new();
        let Some((selection, budget)) = self.selection else { return pages };
        for &position in &selection[row * budget.width()..][..budget.positions(position)] {
            let (page, slot) = self.paging.locate(position as usize);
            match pages.last_mut() {
                Some((last, slots)) if *last == page => *slots |= 1 << slot,
                _ => pages.push((page, 1 << slot)),
            }
        }
        pages
    }
}
