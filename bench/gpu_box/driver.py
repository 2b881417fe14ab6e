"""The CUDA driver, through ctypes. Run as a module, it prints the card's figures as JSON."""

import ctypes
import json
import sys
import time
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import asdict, dataclass
from typing import Any

# Numbers of CUdevice_attribute.
MULTIPROCESSORS = 16
COMPUTE_CAPABILITY_MAJOR = 75
COMPUTE_CAPABILITY_MINOR = 76


@dataclass(frozen=True)
class Card:
    name: str
    simulated: bool
    architecture: int
    multiprocessors: int
    driver_version: str
    """The newest CUDA that the driver supports."""
    memory_bytes: int
    free_bytes: int
    bytes_per_second: float
    """Of a copy, counting what it reads and what it writes."""


class DriverError(Exception):
    pass


class Driver:
    """The first GPU. ctypes passes a plain number as 32 bits, so anything wider is wrapped."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.device = self.get("cuDeviceGet", c_int(), 0)
        self.call("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", c_void_p(), self.device))
        self.version: int = self.get("cuDriverGetVersion", c_int()).value
        self.architecture = 10 * self.attribute(COMPUTE_CAPABILITY_MAJOR) + self.attribute(COMPUTE_CAPABILITY_MINOR)
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), self.device)
        self.name = name.value.decode()
        self.simulated = self.name.startswith("gpu-sim")

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self.library, name)(*arguments)
        if status != 0:
            text = c_char_p()
            self.library.cuGetErrorString(status, byref(text))
            raise DriverError(f"{name} gave error {status}: {(text.value or b'unknown').decode()}")

    def get(self, name: str, result: Any, *arguments: Any) -> Any:
        """For a call whose first argument points to its result."""
        self.call(name, byref(result), *arguments)
        return result

    def attribute(self, number: int) -> int:
        return int(self.get("cuDeviceGetAttribute", c_int(), number, self.device).value)

    def upload(self, data: bytes) -> c_uint64:
        address: c_uint64 = self.get("cuMemAlloc_v2", c_uint64(), c_size_t(len(data)))
        self.call("cuMemcpyHtoD_v2", address, data, c_size_t(len(data)))
        return address

    def download(self, address: c_uint64, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoH_v2", data, address, c_size_t(size))
        return data.raw

    def bandwidth(self, size: int, repeats: int = 20) -> float:
        source, target = (self.get("cuMemAlloc_v2", c_uint64(), c_size_t(size)) for _ in range(2))
        self.call("cuMemsetD8_v2", source, 1, c_size_t(size))

        def seconds() -> float:
            started = time.perf_counter()
            for _ in range(repeats):
                self.call("cuMemcpyDtoD_v2", target, source, c_size_t(size))
            self.call("cuCtxSynchronize")
            return time.perf_counter() - started

        return 2 * size * repeats / min(seconds(), seconds())

    def card(self) -> Card:
        total = c_size_t()
        free = self.get("cuMemGetInfo_v2", c_size_t(), byref(total)).value
        return Card(
            name=self.name,
            simulated=self.simulated,
            architecture=self.architecture,
            multiprocessors=self.attribute(MULTIPROCESSORS),
            driver_version=f"{self.version // 1000}.{self.version % 1000 // 10}",
            memory_bytes=total.value,
            free_bytes=free,
            bytes_per_second=self.bandwidth(min(free // 4, 1 << 20 if self.simulated else 1 << 30)),
        )


if __name__ == "__main__":
    try:
        print(json.dumps(asdict(Driver().card())))
    except (OSError, DriverError) as error:
        sys.exit(f"no GPU can be opened: {error}")
