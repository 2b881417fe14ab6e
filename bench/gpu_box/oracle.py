"""Runs PTX cases through the driver. docs/gpu-sim.md has their format.

Run as a module with a folder and names of cases, it prints a JSON line for each. It ends at the first error of the
driver, which may have ruined the context, and an alarm kills it if a case hangs.
"""

import ctypes
import json
import math
import re
import signal
import struct
import sys
from ctypes import c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from .driver import Driver, DriverError

CASE_SECONDS = 10
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
SCALARS = {"i32": c_int32, "i64": c_int64, "f32": c_float}
# The enums of cuTensorMapEncodeTiled.
DATA_TYPES = {"UINT8": 0, "FLOAT16": 6, "FLOAT32": 7, "BFLOAT16": 9}
LAYOUT_ENUMS = {
    "interleave": ["NONE", "16B", "32B"],
    "swizzle": ["NONE", "32B", "64B", "128B"],
    "l2Promotion": ["NONE", "L2_64B", "L2_128B", "L2_256B"],
    "oobFill": ["NONE", "NAN_REQUEST_ZERO_FMA"],
}


def cases_of(folder: Path) -> dict[str, dict[str, Any]]:
    return {case["name"]: case for case in json.loads((folder / "cases.json").read_text())["cases"]}


def from_e4m3(byte: int) -> float:
    exponent, fraction = divmod(byte & 0x7F, 8)
    size = math.ldexp(fraction + (8 if exponent else 0), max(exponent, 1) - 10)
    return math.nan if byte & 0x7F == 0x7F else -size if byte & 0x80 else size


def decode(data: bytes, dtype: str) -> list[float]:
    if dtype == "e4m3":
        return [from_e4m3(byte) for byte in data]
    if dtype == "bf16":
        data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
    return [value for (value,) in struct.iter_unpack("<e" if dtype == "f16" else "<f", data)]


def difference(param: dict[str, Any], got: bytes, want: bytes) -> str | None:
    def agree(ours: float, theirs: float) -> bool:
        if math.isnan(theirs):
            return math.isnan(ours)
        if math.isinf(theirs) or param["atol"] == param["rtol"] == 0:
            return ours == theirs and math.copysign(1, ours) == math.copysign(1, theirs)
        return bool(abs(ours - theirs) <= param["atol"] + param["rtol"] * abs(theirs))

    pairs = list(zip(decode(got, param["dtype"]), decode(want, param["dtype"]), strict=True))
    wrong = [index for index, pair in enumerate(pairs) if not agree(*pair)]
    if not wrong:
        return None
    ours, theirs = pairs[wrong[0]]
    return f"{len(wrong)} of {len(pairs)} in {param['name']} are wrong; element {wrong[0]} is {ours}, not {theirs}"


def tensor_map(driver: Driver, encode: dict[str, Any], address: c_uint64, size: int) -> ctypes.Array[c_uint64]:
    room = ctypes.create_string_buffer(128 + 64)
    # A map is aligned to 64 bytes.
    words = (c_uint64 * 16).from_buffer(room, -ctypes.addressof(room) % 64)
    arrays = {"globalDim": c_uint64, "globalStrides": c_uint64, "boxDim": c_uint32, "elementStrides": c_uint32}
    driver.call(
        "cuTensorMapEncodeTiled",
        words,
        DATA_TYPES[encode["tensorDataType"]],
        encode["tensorRank"],
        address,
        *[(element * len(encode[name]))(*encode[name]) for name, element in arrays.items()],
        *[values.index(encode[name]) for name, values in LAYOUT_ENUMS.items()],
    )
    # Triton, which compiled the cases, clears this bit for small tensors on these drivers.
    if driver.version <= 13010 and size < 128 << 10:
        words[1] &= ~(1 << 21)
    return words


def run_case(driver: Driver, folder: Path, case: dict[str, Any]) -> str | None:
    """Returns what is wrong with its results."""
    module = driver.get("cuModuleLoadData", c_void_p(), (folder / case["ptx"]).read_bytes())
    function = driver.get("cuModuleGetFunction", c_void_p(), module, case["entry"].encode())
    arguments: list[Any] = []
    outputs = []
    for param in case["params"]:
        if "file" not in param:
            arguments.append(c_uint64(0) if param["type"] == "null_ptr" else SCALARS[param["type"]](param["value"]))
            continue
        data = (folder / param["file"]).read_bytes()
        address = driver.upload(data if param["role"] == "input" else b"\xff" * len(data))
        arguments.append(address if param["type"] == "ptr" else tensor_map(driver, param["encode"], address, len(data)))
        if param["role"] == "output":
            outputs.append((param, address, data))

    shared_bytes = case["dynamic_shared_bytes"]
    pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    driver.call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    driver.call("cuLaunchKernel", function, *case["grid"], *case["block"], shared_bytes, None, pointers, None)
    driver.call("cuCtxSynchronize")
    differences = [difference(param, driver.download(address, len(want)), want) for param, address, want in outputs]
    return "; ".join(filter(None, differences)) or None


def why_not_here(driver: Driver, ptx: str) -> str | None:
    (number, specific), *_ = re.findall(r"\.target sm_(\d+)(a?)", ptx)
    if driver.architecture < int(number) or (specific and driver.architecture != int(number)):
        return f"it needs sm_{number}{specific}"
    return None


def main(folder: Path, names: list[str]) -> None:
    def tell(name: str, status: str, detail: str | None) -> None:
        print(json.dumps({"name": name, "status": status, "detail": detail}), flush=True)

    driver = Driver()
    cases = cases_of(folder)
    for name in names:
        signal.alarm(CASE_SECONDS)
        if reason := why_not_here(driver, (folder / cases[name]["ptx"]).read_text()):
            tell(name, "skipped", reason)
            continue
        try:
            wrong = run_case(driver, folder, cases[name])
        except DriverError as error:
            tell(name, "failed", str(error))
            return
        tell(name, "failed" if wrong else "passed", wrong)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
