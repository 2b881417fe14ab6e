//! Runs a forward pass: uploads its batch's metadata, and then replays a CUDA graph or launches the kernels one by one.

use std::cell::{Ref, RefCell};
use std::collections::HashMap;

use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::CudaGraph;
use candle_core::cuda_backend::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::{Error, Result};

use super::address::Address;
use super::attention::PagedAttention;
use super::candidate::Context;
use super::latent::Latent;
use super::metadata::{GraphKey, MetadataBuilder, TaskKind, TaskRules, TaskShape};
use super::staging::Staging;
use super::states::{StateCounts, StateLists, StateMetadata};
use crate::{Batch, Heads};

pub struct Passes {
    graphs: RefCell<HashMap<(GraphKey, StateCounts), Graph>>,
    builder: RefCell<MetadataBuilder>,
    metadata: RefCell<Staging>,
    states: RefCell<StateMetadata>,
    /// The key of the batch whose kernels are being launched.
    current: RefCell<Option<GraphKey>>,
}

struct Graph(CudaGraph);

// SAFETY: a graph may move between threads; only using it from two at once is forbidden.
unsafe impl Send for Graph {}

impl Passes {
    pub fn new(context: &Context) -> Result<Self> {
        let builder = MetadataBuilder::new(context.setup, context.gpu.multiprocessors);
        Ok(Self {
            graphs: RefCell::default(),
            metadata: RefCell::new(Staging::new(context, builder.max_words())?),
            builder: RefCell::new(builder),
            states: RefCell::default(),
            current: RefCell::default(),
        })
    }

    pub fn most_parts(&self, heads: Heads) -> usize {
        self.builder.borrow().most_parts(heads)
    }

    /// A new shape needs more room for metadata, and graphs that read the old room are forgotten.
    pub fn add_shape(&self, context: &Context, shape: TaskShape) -> Result<()> {
        let mut builder = self.builder.borrow_mut();
        if builder.add_shape(shape) {
            self.forget_graphs();
            self.metadata.replace(Staging::new(context, builder.max_words())?);
        }
        Ok(())
    }

    /// From now on, batches list their recurrent states, in a pool of at most this many blocks.
    pub fn reserve_states(&self, context: &Context, blocks: usize) -> Result<()> {
        if self.states.borrow_mut().reserve(context, blocks)? {
            self.forget_graphs();
        }
        Ok(())
    }

    /// The current batch's recurrent states.
    pub fn states(&self) -> Result<StateLists> {
        self.states.borrow().current()
    }

    pub fn forget_graphs(&self) {
        self.graphs.borrow_mut().clear();
    }

    pub fn run(&self, context: &Context, batch: &Batch, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        let (key, words) = self.build(context, batch, false)?;
        self.metadata.borrow_mut().upload(&words)?;
        context.gpu.with_profile(|profile| profile.begin_pass(key.rows))?;
        let keys = (key, self.states.borrow_mut().begin(batch, true)?);
        match self.graphs.borrow().get(&keys) {
            Some(Graph(graph)) => graph.launch().w(),
            None => self.launch(keys.0, pass),
        }
    }

    /// Captures one graph for batches with whole contexts, and one for those with a split context.
    pub fn record(&self, context: &Context, batch: &Batch, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut keys = vec![self.build(context, batch, false)?.0, self.build(context, batch, true)?.0];
        keys.dedup();
        let states = self.states.borrow_mut().begin(batch, false)?;
        for key in keys {
            let graph = self.capture(context, &key, pass)?;
            self.graphs.borrow_mut().insert((key, states), graph);
        }
        Ok(())
    }

    /// The current batch's key, and where its metadata starts.
    pub fn current(&self) -> Result<(Ref<'_, GraphKey>, Address)> {
        let key = Ref::filter_map(self.current.borrow(), Option::as_ref)
            .map_err(|_| Error::msg("an operation that takes a batch belongs in its pass"))?;
        Ok((key, self.metadata.borrow().address()?))
    }

    fn build(&self, context: &Context, batch: &Batch, as_if_split: bool) -> Result<(GraphKey, Vec<u32>)> {
        let rules = |shape: TaskShape| match shape.kind {
            TaskKind::Grouped | TaskKind::Selected(_) => PagedAttention::task_rules(context, shape.heads, batch.rows()),
            TaskKind::Latent(heads) => {
                Latent::resident_blocks(context, heads, batch.rows()).map(TaskRules::splitting_for)
            }
            TaskKind::Rows => Ok(TaskRules::default()),
        };
        self.builder.borrow().build(batch, rules, as_if_split)
    }

    fn capture(&self, context: &Context, key: &GraphKey, pass: &dyn Fn() -> Result<()>) -> Result<Graph> {
        let gpu = &context.gpu;
        // Loading a module or asking cuBLASLt's heuristics can break a capture, so a dry run does both first.
        gpu.dry_run(|| self.launch(key.clone(), pass))?;
        gpu.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
        let launched = self.launch(key.clone(), pass);
        let graph = gpu.stream.end_capture(CUgraphInstantiate_flags(0));
        let graph = launched.and(graph.w())?.ok_or_else(|| Error::msg("the driver captured no graph"))?;
        graph.upload().w()?;
        Ok(Graph(graph))
    }

    fn launch(&self, key: GraphKey, pass: &dyn Fn() -> Result<()>) -> Result<()> {
        self.current.replace(Some(key));
        let result = pass();
        self.current.replace(None);
        result
    }
}
