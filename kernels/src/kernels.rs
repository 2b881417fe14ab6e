//! The one trait through which a model runs on a CPU or a GPU.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};
use paceline_core::BlockCopy;

use crate::{
    Activation, AdapterLimits, AdapterPacker, AddNorm, Attention, AttentionLayer, Backends, Batch, Budget, Choice,
    Chosen, Collectives, Columns, Encoding, Experts, Guessing, Heads, HostCache, IndexHeads, IndexLayer, Indexer,
    KvCache, LatentAttention, LatentHeads, LatentLayer, LatentUp, LayerCache, LayerState, Linear, LoraSite, Matrix,
    MatrixSource, MixInputs, Mixture, Mlp, Norm, OffloadSpeed, Offloaded, PerLayerGate, PositionScaling, PostNorm,
    Recurrence, RecurrentBuffers, RecurrentShape, Rotary, Setup, Shape, Source, StreamOp, StreamShape, Term,
};

/// Operations that work in place, on tensors with one row for each token.
///
/// The residual stream, rotations, logits and norm weights are `f32`. Biases and all other activations
/// have [`Kernels::activation_dtype`]. On a GPU, a call only queues its work.
pub trait Kernels: Send {
    fn device(&self) -> &Device;

    fn activation_dtype(&self) -> DType;

    /// The candidates that support this call here, in the order of preference. A CPU has none to choose from.
    fn candidates(&self, _shape: Shape, _rows: usize) -> Vec<&'static str> {
        Vec::new()
    }

    /// Decides which candidates run from now on, and forgets all recorded passes.
    fn use_backends(&self, _backends: Backends) {}

    /// A matrix of zeros. On a CPU it takes memory only where it is written. On a GPU, a matmul into its first rows
    /// may overwrite the seven that follow.
    fn buffer(&self, dtype: DType, rows: usize, width: usize) -> Result<Tensor>;

    fn load_matrices(&self, sources: &[Source]) -> Result<Vec<Matrix>> {
        self.load_with_progress(sources, &|_| {})
    }

    /// `loaded` gets the number of weights in each piece that is done, from any thread.
    fn load_with_progress(&self, sources: &[Source], loaded: &(dyn Fn(usize) + Sync)) -> Result<Vec<Matrix>>;

    /// Like [`Kernels::load_with_progress`], for the matrices of each group. A pass should use the groups in this order.
    fn load_offloaded(&self, _groups: Vec<Offloaded>, _loaded: &(dyn Fn(usize) + Sync)) -> Result<Vec<Vec<Matrix>>> {
        bail!("only a GPU's weights can be offloaded")
    }

    fn time_offload(&self) -> Result<OffloadSpeed> {
        Ok(OffloadSpeed::default())
    }

    fn collectives(&self) -> Result<&dyn Collectives> {
        bail!("only GPUs can share a model")
    }

    /// Kernels for a second model on the same device. Both models' work runs in the order of the calls.
    fn sibling(&self, setup: Setup) -> Result<Box<dyn Kernels>>;

    fn guessing(&self) -> &dyn Guessing;

    fn encoding(&self) -> &dyn Encoding;

    /// Sets aside what adapters of these layers need. It must come before [`Kernels::record`].
    fn prepare_adapters(&self, sites: &[LoraSite], limits: AdapterLimits) -> Result<Arc<dyn AdapterPacker>>;

    /// Adds to each row of `out` what its adapter, if any, makes of `input`. The rows are the batch's, or its picks.
    fn add_lora(&self, out: &Tensor, input: &Tensor, site: &LoraSite, batch: &Batch) -> Result<()>;

    /// The second half of [`Kernels::gated_linear`].
    fn activate(&self, out: &Tensor, gate_up: &Tensor, activation: Activation) -> Result<()>;

    /// Copies `input` into as many columns of `out`. Each has `f32` or the type of activations.
    fn copy_columns(&self, out: Columns, input: &Tensor) -> Result<()>;

    fn mixture(&self, experts: Experts) -> Result<Mixture>;

    /// Prepares for a layer with these heads, in that group of layers. It must come before [`Kernels::run`] and
    /// [`Kernels::record`].
    ///
    /// Another kind of layer, such as a latent or a recurrent one, gets a method like this and one that runs it.
    fn attention_layer(&self, heads: Heads, group: usize) -> Result<AttentionLayer>;

    /// The same for a layer in which tokens see as far ahead as [`Batch::set_reach`] says.
    fn two_way_attention_layer(&self, heads: Heads, group: usize) -> Result<AttentionLayer>;

    /// Prepares for recurrent layers of this shape. It must come before [`Kernels::kv_cache`].
    fn recurrent_layer(&self, _shape: RecurrentShape) -> Result<()> {
        Ok(())
    }

    /// `block_bytes` is the most that any of the layers that will use it needs.
    fn kv_cache(&self, block_bytes: usize, blocks: usize) -> Result<KvCache>;

    /// Room for `slots` blocks of each of that many `caches`, whose blocks all have one size.
    fn host_cache(&self, block_bytes: usize, caches: usize, slots: usize) -> Result<HostCache>;

    /// Copies `saves` to the host, and then `restores` back, after earlier passes and before later ones.
    fn copy_blocks(
        &self,
        caches: &[KvCache],
        host: &HostCache,
        saves: &[BlockCopy],
        restores: &[BlockCopy],
    ) -> Result<()>;

    /// Runs `pass`, the only place for the operations that take `batch`. If a pass was recorded for a batch
    /// that needs the same launches, that CUDA graph is replayed instead.
    fn run(&self, batch: &Batch, pass: &dyn Fn() -> Result<()>) -> Result<()>;

    /// Records `pass` for [`Kernels::run`] without running it, on a device that gains from that.
    /// One recording serves all batches that only decode, or all that are short, and have the same number of rows, the
    /// same program, and either adapters or none.
    ///
    /// The tensors that it uses must live for as long as such batches are run.
    fn record(&self, batch: &Batch, pass: &dyn Fn() -> Result<()>) -> Result<()>;

    /// Blocks until all work has finished.
    fn finish(&self) -> Result<()>;

    /// Fills `residual` with each token's row of `table`, times `scale`. The table, in floats or FP8, can also
    /// serve as the output head.
    fn embed(&self, residual: &Tensor, table: &Matrix, scale: f32, batch: &Batch) -> Result<()>;

    /// Fills each token's row of `out` with the cosines, then the sines, of its position times `frequencies`. With
    /// three rows of those, each is multiplied by one of the token's [places](Batch::set_places), and they are summed.
    fn rotations(&self, out: &Tensor, frequencies: &Tensor, scaling: PositionScaling, batch: &Batch) -> Result<()>;

    /// Adds `delta` to `residual`, through `delta_norm` if there is one. `out` gets the sum, through any `norm`.
    fn add_norm(
        &self,
        out: &Tensor,
        residual: &Tensor,
        delta: Option<&Tensor>,
        delta_norm: Option<PostNorm>,
        norm: Option<&Norm>,
    ) -> Result<()>;

    /// `out = input · matrixᵀ + bias`. Without a bias, `out` may be logits.
    fn linear(&self, out: &Tensor, input: &Tensor, linear: &Linear) -> Result<()>;

    /// The activation of what `linear` gives: the gate, if there is one, and then up. `gate_up` is scratch for those.
    fn gated_linear(
        &self,
        out: &Tensor,
        gate_up: &Tensor,
        input: &Tensor,
        linear: &Linear,
        activation: Activation,
    ) -> Result<()>;

    /// [`Kernels::add_norm`] and [`Kernels::linear`]. A GPU quantises the matmul's inputs inside the norm.
    fn normed_linear(&self, out: &Tensor, input: AddNorm, linear: &Linear) -> Result<()> {
        self.add_norm(input.normed, input.residual, input.delta, input.delta_norm, input.norm)?;
        self.linear(out, input.normed, linear)
    }

    /// [`Kernels::add_norm`], [`Kernels::gated_linear`] and [`Kernels::linear`]. A GPU quantises the matmuls' inputs
    /// inside the norm and the gate. `out` may be the norm's `delta`.
    fn normed_mlp(&self, out: &Tensor, input: AddNorm, mlp: Mlp) -> Result<()> {
        self.add_norm(input.normed, input.residual, input.delta, input.delta_norm, input.norm)?;
        self.gated_linear(mlp.activated_scratch, mlp.gate_up_scratch, input.normed, mlp.gate_up, mlp.activation)?;
        self.linear(out, mlp.activated_scratch, mlp.down)
    }

    /// Sends each row through its experts.
    fn mix(&self, out: &Tensor, inputs: MixInputs, mixture: &Mixture) -> Result<()>;

    /// Adds the results of two blocks that stand side by side. Neither may be `out`.
    fn sum_terms(&self, out: &Tensor, terms: [Term; 2]) -> Result<()>;

    /// Rotates the queries and keys of `qkv`, stores the keys and values in the cache, and lets each query attend to
    /// its sequence's cached positions. It may overwrite `qkv`.
    fn attention(
        &self,
        out: &Tensor,
        qkv: &Tensor,
        rotary: Rotary,
        cache: LayerCache,
        attention: Attention,
        batch: &Batch,
    ) -> Result<()>;

    /// The first half of [`Kernels::attention`], for queries that come in later passes. A row of `keys_and_values` has
    /// nothing else.
    fn store_keys(
        &self,
        keys_and_values: &Tensor,
        rotary: Rotary,
        cache: &KvCache,
        layer: AttentionLayer,
        batch: &Batch,
    ) -> Result<()> {
        let attention = Attention::without_queries(layer);
        self.attention(keys_and_values, keys_and_values, rotary, LayerCache::unscaled(cache), attention, batch)
    }

    /// Takes each sequence's tokens through a Gated DeltaNet or Mamba-2 layer, from their projections to the gated
    /// norm, and writes the states that the batch names.
    fn recur(&self, buffers: RecurrentBuffers, layer: Recurrence, state: LayerState, batch: &Batch) -> Result<()>;

    fn gate_per_layer(&self, out: &Tensor, input: PerLayerGate, batch: &Batch) -> Result<()>;

    fn stream_op(&self, shape: StreamShape, op: StreamOp, batch: &Batch) -> Result<()>;

    /// Replaces each logit by `cap * tanh(logit / cap)`.
    fn soft_cap(&self, logits: &Tensor, cap: f32) -> Result<()>;

    /// As [`Kernels::attention_layer`], for a layer without a window whose tokens attend to selected positions.
    fn sparse_attention_layer(&self, heads: Heads, group: usize, budget: Budget) -> Result<AttentionLayer>;

    /// As [`Kernels::attention_layer`], for a layer that sees the whole context.
    fn latent_layer(&self, heads: LatentHeads, group: usize) -> Result<LatentLayer>;

    /// Likewise. The indexer's keys follow the first `after` bytes of a block.
    fn index_layer(&self, heads: IndexHeads, group: usize, after: usize) -> Result<IndexLayer>;

    /// Loads the projection from a latent to each head's key and value.
    fn latent_up(&self, heads: LatentHeads, source: &dyn MatrixSource) -> Result<LatentUp>;

    /// Fills `out` with as many of `input`'s columns, through `norm`.
    fn norm_columns(&self, out: &Tensor, input: Columns, norm: &Norm) -> Result<()>;

    /// Stores each token's line in the cache, and lets each query attend to its sequence's lines, or the selected ones.
    fn latent_attention(&self, out: &Tensor, attention: LatentAttention, batch: &Batch) -> Result<()>;

    /// Stores each token's index key in the cache, and starts its row of `out` with the positions that it attends to, in
    /// rising order, each as the bits of an `f32`. The rows are [`crate::Budget::width`] wide.
    fn select_positions(&self, out: &Tensor, indexer: Indexer, batch: &Batch) -> Result<()>;

    /// Copies the rows of `input` that the batch picks into `out`.
    fn gather_picks(&self, out: &Tensor, input: &Tensor, batch: &Batch) -> Result<()>;

    /// A buffer for the logits that [`Kernels::choose`] takes at once. A GPU also sets aside what sampling them needs,
    /// so that no step has to allocate.
    fn logits_buffer(&self, rows: usize, vocab_size: usize) -> Result<Tensor> {
        self.buffer(DType::F32, rows, vocab_size)
    }

    /// Starts taking a token for each choice. `logits` computes the rows of at most `rows_at_once` choices,
    /// which are then used up.
    fn choose(
        &self,
        choices: &[Choice],
        rows_at_once: usize,
        logits: &dyn Fn(Range<usize>) -> Result<Tensor>,
    ) -> Result<()>;

    /// Blocks until the last [`Kernels::choose`] has finished, and no longer.
    fn chosen(&self) -> Result<Vec<Chosen>>;
}

pub(crate) fn expect_shape(tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
    if tensor.dtype() != dtype || tensor.dims() != shape || !tensor.is_contiguous() {
        bail!("a kernel takes a contiguous {dtype:?} tensor of shape {shape:?}, not {tensor:?}");
    }
    Ok(())
}

/// Cuts `0..count` into ranges of at most `size`.
#[inline(always)]
pub(crate) fn pieces(count: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(size).map(move |start| start..count.min(start + size))
}

/// The size of the fewest [`pieces`] of at most `most`, made nearly equal.
pub(crate) fn even_size(count: usize, most: usize) -> usize {
    count.div_ceil(count.div_ceil(most))
}
