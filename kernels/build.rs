//! Compiles the CUDA kernels to PTX, each module for the architectures that `cuda/modules` lists. The driver translates
//! that for the GPU at hand. One with an `a`, as in `90a`, has instructions that later GPUs lack.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=cuda");
    let nvcc = find_nvcc();
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let modules = fs::read_to_string("cuda/modules").expect("the list of modules is part of the source");
    let mut table = String::new();
    for (module, architectures) in modules.lines().filter_map(|line| line.split_once(' ')) {
        for architecture in architectures.split(' ') {
            let [bf16, f16] = compile(&nvcc, &out_dir, module, architecture);
            let sources = format!("bf16: include_str!({bf16:?}), f16: include_str!({f16:?})");
            let number = architecture.trim_end_matches('a');
            let target = format!("architecture: {number}, runs_on_later: {}", number == architecture);
            writeln!(table, "Module {{ name: {module:?}, {target}, {sources} }},").unwrap();
        }
    }
    fs::write(out_dir.join("modules.rs"), format!("&[{table}]")).expect("OUT_DIR is writable");
}

/// Returns the files for bf16 and for f16. Those that are newer than all their sources are kept.
fn compile(nvcc: &Path, out_dir: &Path, module: &str, architecture: &str) -> [PathBuf; 2] {
    let mut sources = BTreeSet::from(["build.rs", "cuda/nvcc.options"].map(PathBuf::from));
    add_with_includes(&mut sources, &format!("{module}.cu"));
    let newest_source = sources.iter().filter_map(|source| changed(source)).max().expect("the sources exist");
    let start = |(element, define): (&str, &str)| {
        let file = out_dir.join(format!("{module}_{architecture}_{element}.ptx"));
        if changed(&file).is_some_and(|compiled| compiled > newest_source) {
            return (None, file);
        }
        let mut command = Command::new(nvcc);
        command.args(["--options-file", "cuda/nvcc.options", define, &format!("-arch=compute_{architecture}")]);
        command.arg(format!("cuda/{module}.cu")).arg("-o").arg(&file);
        let compiler = command.spawn().unwrap_or_else(|error| {
            let nvcc = nvcc.display();
            panic!("cannot run {nvcc}: {error}; install the CUDA toolkit, or build with scripts/with-nvcc")
        });
        (Some(compiler), file)
    };
    [("bf16", "-UFLOAT16"), ("f16", "-DFLOAT16")].map(start).map(|(compiler, file)| {
        let succeeded = compiler.is_none_or(|mut compiler| compiler.wait().is_ok_and(|status| status.success()));
        assert!(succeeded, "nvcc cannot compile the kernels");
        file
    })
}

fn add_with_includes(sources: &mut BTreeSet<PathBuf>, name: &str) {
    let path = Path::new("cuda").join(name);
    let text = fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {name}: {error}"));
    if sources.insert(path) {
        let includes = text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next());
        includes.for_each(|include| add_with_includes(sources, include));
    }
}

fn changed(file: &Path) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}

/// In the order in which candle's build looks, so that both use one compiler.
fn find_nvcc() -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).map(|folder| folder.join("nvcc"));
    let homes = [env::var_os("CUDA_HOME"), Some("/usr/local/cuda".into())].into_iter().flatten();
    let in_homes = homes.map(|home| Path::new(&home).join("bin/nvcc"));
    let mut candidates = env::var_os("NVCC").map(PathBuf::from).into_iter().chain(on_path).chain(in_homes);
    candidates.find(|nvcc| nvcc.is_file()).unwrap_or_else(|| "nvcc".into())
}
