//! The simulator's tests. A planted fault always stands beside its correct twin.

mod c_api;
mod c_hopper;
mod c_nccl;
mod counters;
mod defects;
mod dependent;
mod driver;
mod gemm;
mod instructions;
mod kernel_faults;
mod lt;
mod oracle;
mod pipelines;

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::Command;

use paceline_gpu_sim::{Config, Device, Handle, Result, Shape, Status};

const WORDS: usize = 256;

/// A kernel around `body`, which starts on line 10. Each thread has its index in `%t`, the addresses of its words of
/// the input and of 1 KB of shared memory in `%in` and `%s`, and stores `%r0` in its word of the output at the end.
fn ptx(body: &str) -> String {
    format!(
        ".version 8.8\n.target sm_80\n.address_size 64
        .visible .entry test(.param .u64 input, .param .u64 output) {{
        .reg .b32 %t, %s, %r<10>; .reg .b64 %in, %out, %rd<4>; .reg .b16 %h<4>; .reg .pred %p<3>;
        .shared .align 16 .b8 tile[1024]; mov.u32 %t, %tid.x; mov.u32 %r0, 0;
        ld.param.u64 %in, [input]; mad.wide.u32 %in, %t, 4, %in; mov.u32 %s, tile; mad.lo.u32 %s, %t, 4, %s;
        ld.param.u64 %out, [output]; mad.wide.u32 %out, %t, 4, %out;
        // The body:
        {body}
        st.global.u32 [%out], %r0; }}"
    )
}

fn block_of(threads: u32) -> Shape {
    Shape { grid: [1; 3], block: [threads, 1, 1], dynamic_shared_bytes: 0 }
}

/// A device with a stream, an input in which word `n` is `n`, and an unwritten output.
struct Rig {
    device: Device,
    stream: Handle,
    input: u64,
    output: u64,
}

impl Rig {
    fn new() -> Self {
        Self::with(Config::default())
    }

    fn with(config: Config) -> Self {
        let mut device = Device::new(config).unwrap();
        let input = device.allocate(4 * WORDS).unwrap();
        let output = device.allocate(4 * WORDS).unwrap();
        let stream = device.create_stream(false);
        let words: Vec<u8> = (0..WORDS as u32).flat_map(u32::to_le_bytes).collect();
        device.copy_to_device(input, &words, stream).unwrap();
        device.synchronize().unwrap();
        Self { device, stream, input, output }
    }

    fn function(&mut self, ptx: &str) -> Result<Handle> {
        let module = self.device.load_module(ptx)?;
        self.device.function(module, "test")
    }

    fn launch_function(&mut self, function: Handle, shape: Shape) -> Result {
        self.device.launch(function, shape, &[self.input, self.output].map(u64::to_le_bytes), self.stream)
    }

    fn launch(&mut self, threads: u32, body: &str) -> Result {
        let function = self.function(&ptx(body))?;
        self.launch_function(function, block_of(threads))
    }

    fn read(&mut self, words: usize) -> Result<Vec<u32>> {
        let mut bytes = vec![0; 4 * words];
        self.device.copy_to_host(&mut bytes, self.output, self.stream)?;
        Ok(bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect())
    }

    fn run(&mut self, threads: u32, body: &str) -> Result<Vec<u32>> {
        self.launch(threads, body)?;
        self.read(threads as usize)
    }
}

/// Each thread's `%r0`.
fn run(threads: u32, body: &str) -> Result<Vec<u32>> {
    Rig::new().run(threads, body)
}

#[track_caller]
fn gives(threads: u32, body: &str, want: impl Fn(u32) -> u32) {
    assert_eq!(run(threads, body).unwrap(), (0..threads).map(want).collect::<Vec<_>>(), "{body}");
}

#[track_caller]
fn fails<T: Debug>(outcome: Result<T>, status: Status, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.status == status && error.message.contains(words), "{error:?}");
}

/// An empty folder for one test.
fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpu-sim").join(name);
    _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// The C calls share one device in a process, which is set up from the environment. So a test of them runs itself
/// again with these variables, and this says whether it is that second run.
fn in_own_process(test: &str, variables: &[(&str, &str)]) -> bool {
    if std::env::var_os("IN_OWN_PROCESS").is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.arg(test).env("IN_OWN_PROCESS", "1").envs(variables.iter().copied()).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
    false
}

fn json_lines(path: &Path) -> Vec<serde_json::Value> {
    std::fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
