//! A folder's safetensors files. They are read in pieces rather than mapped, so that they add nothing
//! to resident memory, and a file that shrinks meanwhile is an error rather than a signal.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use paceline_core::read_text_file;
use paceline_kernels::MatrixSource;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use crate::ModelConfig;
use crate::weights::TensorSource;

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Checkpoint {
    folder: PathBuf,
    tensors: HashMap<String, (Arc<Shard>, TensorInfo)>,
}

struct Shard {
    path: PathBuf,
    file: File,
    data_start: u64,
}

/// A tensor of the expected shape that has not been read yet.
struct Stored {
    shard: Arc<Shard>,
    start: u64,
    dtype: DType,
    rows: usize,
    columns: usize,
}

/// The files that an index names.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let parsed: Index =
        serde_json::from_str(&read_text_file(index)?).with_context(|| format!("cannot use {}", index.display()))?;
    let names: BTreeSet<String> = parsed.weight_map.into_values().collect();
    for name in &names {
        let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(inside, "{} names {name:?}, which is outside its folder", index.display());
    }
    Ok(names)
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let names = if folder.join(SINGLE_FILE).exists() {
            BTreeSet::from([SINGLE_FILE.to_owned()])
        } else if folder.join(INDEX_FILE).exists() {
            shard_names(&folder.join(INDEX_FILE))?
        } else {
            bail!("{} has no weights: neither {SINGLE_FILE} nor {INDEX_FILE} is there", folder.display());
        };
        let mut tensors = HashMap::new();
        for path in names.iter().map(|name| folder.join(name)) {
            let (shard, metadata) =
                Shard::open(&path).with_context(|| format!("cannot use the weight file {}", path.display()))?;
            let shard = Arc::new(shard);
            tensors
                .extend(metadata.tensors().into_iter().map(|(name, info)| (name, (Arc::clone(&shard), info.clone()))));
        }
        Ok(Self { folder: folder.to_owned(), tensors })
    }

    fn stored(&self, name: &str, shape: &[usize]) -> Result<Stored> {
        let (shard, info) = self
            .tensors
            .get(name)
            .with_context(|| format!("the weights in {} lack the tensor {name}", self.folder.display()))?;
        let path = shard.path.display();
        ensure!(info.shape == shape, "{name} in {path} has shape {:?}, but config.json implies {shape:?}", info.shape);
        let dtype = match info.dtype {
            safetensors::Dtype::BF16 => DType::BF16,
            safetensors::Dtype::F16 => DType::F16,
            safetensors::Dtype::F32 => DType::F32,
            other => bail!("{name} in {path} is {other:?}; bf16, f16 and f32 are supported"),
        };
        let start = shard.data_start + info.data_offsets.0 as u64;
        Ok(Stored { shard: Arc::clone(shard), start, dtype, rows: shape[0], columns: shape[1..].iter().product() })
    }
}

impl TensorSource for Checkpoint {
    fn dtype(&self, config: &ModelConfig) -> Result<DType> {
        Ok(self.stored("model.layers.0.mlp.down_proj.weight", &[config.hidden_size, config.intermediate_size])?.dtype)
    }

    /// No more than the files hold, so that a wrong size in the config is named as such.
    fn parameters(&self, config: &ModelConfig) -> f64 {
        let stored: usize = self.tensors.values().map(|(_, info)| info.shape.iter().product::<usize>()).sum();
        config.parameters().min(stored as f64)
    }

    fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    fn find(&self, name: &str, shape: &[usize]) -> Result<Box<dyn MatrixSource>> {
        Ok(Box::new(self.stored(name, shape)?))
    }
}

impl Shard {
    fn open(path: &Path) -> Result<(Self, Metadata)> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        let expect_size = |needed: u64| {
            ensure!(size >= needed, "it is truncated: it has {size} bytes and needs {needed}; download it again");
            Ok(())
        };
        expect_size(8)?;
        let mut header_len = [0; 8];
        file.read_exact_at(&mut header_len, 0)?;
        ensure!(&header_len != b"version ", "it is a Git LFS pointer; fetch the file itself with `git lfs pull`");
        let header_len = u64::from_le_bytes(header_len);
        ensure!(header_len <= MAX_HEADER_BYTES, "it is not a safetensors file");

        let data_start = 8 + header_len;
        expect_size(data_start)?;
        let mut header = vec![0; header_len as usize];
        file.read_exact_at(&mut header, 8)?;
        let metadata: Metadata = serde_json::from_slice(&header).context("its header is damaged")?;
        expect_size(data_start.saturating_add(metadata.data_len() as u64))?;
        Ok((Self { path: path.to_owned(), file, data_start }, metadata))
    }
}

impl MatrixSource for Stored {
    fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    fn read(&self, rows: Range<usize>) -> candle_core::Result<Tensor> {
        let row_bytes = self.columns * self.dtype.size_in_bytes();
        let mut bytes = vec![0; rows.len() * row_bytes];
        let read = self.shard.file.read_exact_at(&mut bytes, self.start + (rows.start * row_bytes) as u64);
        read.map_err(|error| candle_core::Error::from(error).with_path(&self.shard.path))?;
        Tensor::from_raw_buffer(&bytes, self.dtype, &[rows.len(), self.columns], &Device::Cpu)
    }
}
