//! Runs kernels from another compiler and compares their results with known answers. `docs/gpu-sim.md` has the format.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::number::little_endian;
use crate::ptx::Module;
use crate::tensor_map::DATA_TYPES;
use crate::{Config, Device, Float, LEGACY_STREAM, Shape, TensorMap};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

pub struct Case {
    folder: PathBuf,
    fields: Value,
}

fn read(path: &Path) -> Result<Vec<u8>> {
    Ok(std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?)
}

fn field<'a, T>(object: &'a Value, key: &str, cast: impl Fn(&'a Value) -> Option<T>) -> Result<T> {
    Ok(cast(&object[key]).ok_or_else(|| format!("cases.json: `{key}` cannot be {}", object[key]))?)
}

/// The cases of a folder, of which there is at least one.
pub fn cases(folder: &Path) -> Result<Vec<Case>> {
    let index: Value = serde_json::from_slice(&read(&folder.join("cases.json"))?)?;
    let cases = field(&index, "cases", |cases| cases.as_array().filter(|cases| !cases.is_empty()))?;
    Ok(cases.iter().map(|fields| Case { folder: folder.to_owned(), fields: fields.clone() }).collect())
}

impl Case {
    pub fn name(&self) -> &str {
        self.fields["name"].as_str().unwrap_or("(no name)")
    }

    fn file(&self, object: &Value, key: &str) -> Result<Vec<u8>> {
        read(&self.folder.join(field(object, key, Value::as_str)?))
    }

    /// The oldest architecture that runs it.
    pub fn architecture(&self) -> Result<u32> {
        Ok(Module::scan(&String::from_utf8(self.file(&self.fields, "ptx")?)?)?.target)
    }

    pub fn run(&self, config: Config) -> Result {
        let mut device = Device::new(config)?;
        let module = device.load_module(&String::from_utf8(self.file(&self.fields, "ptx")?)?)?;
        let function = device.function(module, field(&self.fields, "entry", Value::as_str)?)?;
        let shape = Shape {
            grid: serde_json::from_value(self.fields["grid"].clone())?,
            block: serde_json::from_value(self.fields["block"].clone())?,
            dynamic_shared_bytes: field(&self.fields, "dynamic_shared_bytes", Value::as_u64)? as usize,
        };

        let mut arguments = Vec::new();
        let mut outputs = Vec::new();
        for param in field(&self.fields, "params", Value::as_array)? {
            arguments.push(match field(param, "type", Value::as_str)? {
                "i32" => (field(param, "value", Value::as_i64)? as i32).to_le_bytes().to_vec(),
                "i64" => field(param, "value", Value::as_i64)?.to_le_bytes().to_vec(),
                "f32" => (field(param, "value", Value::as_f64)? as f32).to_le_bytes().to_vec(),
                "null_ptr" => vec![0; 8],
                kind @ ("ptr" | "tensor_map") => {
                    let bytes = self.file(param, "file")?;
                    let address = device.allocate(bytes.len())?;
                    match field(param, "role", Value::as_str)? {
                        "input" => device.copy_to_device(address, &bytes, LEGACY_STREAM)?,
                        "output" => {
                            device.fill(address, bytes.len(), 0xff, LEGACY_STREAM)?;
                            outputs.push((param, address, bytes));
                        }
                        other => return Err(format!("cases.json: unknown role {other}").into()),
                    }
                    if kind == "ptr" { address.to_le_bytes().to_vec() } else { tensor_map(&param["encode"], address)? }
                }
                other => return Err(format!("cases.json: unknown parameter type {other}").into()),
            });
        }

        device.allow_dynamic_shared(function, shape.dynamic_shared_bytes)?;
        device.launch(function, shape, &arguments, LEGACY_STREAM)?;
        device.synchronize()?;
        for (param, address, want) in outputs {
            let mut got = vec![0; want.len()];
            device.copy_to_host(&mut got, address, LEGACY_STREAM)?;
            compare(param, &got, &want)?;
        }
        Ok(())
    }
}

fn tensor_map(encode: &Value, address: u64) -> Result<Vec<u8>> {
    let number = |key, names: &[&str]| field(encode, key, |value| names.iter().position(|name| value == name));
    let list = |key: &str| serde_json::from_value::<Vec<u64>>(encode[key].clone());
    if encode["interleave"] != "NONE" || list("elementStrides")?.iter().any(|&stride| stride != 1) {
        return Err("interleaved tensors and strides of elements are not implemented".into());
    }
    let map = TensorMap {
        address,
        data_type: number("tensorDataType", &DATA_TYPES.map(|(name, ..)| name))? as u32,
        sizes: list("globalDim")?,
        strides: list("globalStrides")?,
        box_sizes: list("boxDim")?,
        swizzle: number("swizzle", &["NONE", "32B", "64B", "128B"])? as u32,
        fills_with_nan: number("oobFill", &["NONE", "NAN_REQUEST_ZERO_FMA"])? == 1,
    };
    Ok(map.encode()?.to_vec())
}

fn compare(param: &Value, got: &[u8], want: &[u8]) -> Result {
    let float = field(param, "dtype", |dtype| Float::named(dtype.as_str()?))?;
    let atol = param["atol"].as_f64().unwrap_or(0.0);
    let rtol = param["rtol"].as_f64().unwrap_or(0.0);
    let exact = atol == 0.0 && rtol == 0.0;
    for (index, (got_bytes, want_bytes)) in got.chunks(float.bytes()).zip(want.chunks(float.bytes())).enumerate() {
        let got = float.decode(little_endian(got_bytes));
        let want = float.decode(little_endian(want_bytes));
        let close = !exact && want.is_finite() && (got - want).abs() <= atol + rtol * want.abs();
        if !(got_bytes == want_bytes || close || (got.is_nan() && want.is_nan())) {
            return Err(format!("wrong result: element {index} of {} is {got}, not {want}", param["name"]).into());
        }
    }
    Ok(())
}
