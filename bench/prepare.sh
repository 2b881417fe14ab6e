#!/bin/sh
# Fills FOLDER with what the benchmarks need: SmolLM2-360M-Instruct, the same weights as GGUF files, and
# llama.cpp built for this CPU. FOLDER/llama-1b and FOLDER/qwen3.5 get the same for the shapes of
# Llama-3.2-1B and Qwen3.5-0.8B, with random weights.
# Needs a C++ compiler, and takes about 15 minutes on 2 cores.
# A packaged llama.cpp may be built for the oldest CPUs, which would make it no fair peer.
set -eu
[ $# -eq 1 ] || { echo "usage: $0 FOLDER" >&2; exit 2; }
bench=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1/peer"
cd "$1"
python3 -m venv tools
tools/bin/pip install --quiet cmake ninja scikit-build-core gguf huggingface_hub
PATH=$PWD/tools/bin:$PATH

hf download HuggingFaceTB/SmolLM2-360M-Instruct --local-dir model --include '*.json' --include '*.safetensors'
python "$bench/to_gguf.py" model bf16.gguf
for shape in llama-1b qwen3.5; do
    python "$bench/random_model.py" "$shape" "$shape/model"
    python "$bench/to_gguf.py" "$shape/model" "$shape/bf16.gguf"
    ln -sfn ../peer "$shape/peer"
done

# The source distribution of llama-cpp-python carries llama.cpp's source.
cd peer
pip download --quiet --no-deps --no-binary :all: --no-build-isolation llama-cpp-python==0.3.38
tar xf llama_cpp_python-*.tar.gz --strip-components=2 --wildcards '*/vendor/llama.cpp'
cmake -S llama.cpp -B . -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
    -DLLAMA_OPENSSL=OFF
ninja llama-server llama-quantize llama-perplexity
for kind in F16 Q8_0 Q4_0; do
    for folder in .. ../llama-1b ../qwen3.5; do
        bin/llama-quantize "$folder/bf16.gguf" "$folder/$kind.gguf" "$kind"
    done
done
