//! Act-order: the inputs of a group need not be neighbours, so columns are sorted by their group.

use anyhow::{Result, ensure};
use safetensors::Dtype;

use crate::checkpoint::Checkpoint;
use crate::module::Module;

/// For each sorted column, its input. `None` if they are in order. The tensor `part` has each input's group.
pub fn read(
    checkpoint: &Checkpoint,
    module: &Module,
    part: &str,
    group: usize,
    is_promised: bool,
) -> Result<Option<Vec<u32>>> {
    let Some(stored) = checkpoint.optional(module, part)? else {
        let name = module.tensor_name(part);
        ensure!(!is_promised || group == module.inputs, "desc_act or actorder is set, but the weights lack {name}");
        return Ok(None);
    };
    let stored = stored.checked(&[Dtype::I32, Dtype::I64], &[module.inputs])?;
    let bytes = stored.bytes(0..module.inputs)?;
    let groups: Vec<i64> = match stored.dtype {
        Dtype::I32 => bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
    };
    // compressed-tensors leaves -1 where it has chosen no order.
    if groups.iter().all(|&group| group == -1) {
        return Ok(None);
    }
    let mut order: Vec<u32> = (0..module.inputs as u32).collect();
    order.sort_by_key(|&input| groups[input as usize]);
    let is_even = order.iter().enumerate().all(|(column, &input)| groups[input as usize] == (column / group) as i64);
    ensure!(is_even, "{stored} (desc_act) does not sort the inputs into groups of {group}");
    Ok((!groups.is_sorted()).then_some(order))
}
