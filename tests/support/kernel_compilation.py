"""Compiles Triton kernels for NVIDIA GPUs on a machine that has none.

Triton selects its interpreter when it is imported, so the compilation runs in a separate process.
"""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace

# Per thread block, by compute capability, from the CUDA programming guide.
MAX_SHARED_MEMORY_BYTES = {80: 163 * 1024, 90: 227 * 1024}


@dataclass
class CompiledKernel:
    name: str
    capability: int
    shared_memory_bytes: int
    register_count: int
    stack_bytes: int  # nonzero if registers spill
    ptx: str


def compile_launches(function):
    """Call `function`, and return each kernel variant that it launches, compiled for sm_80 and for sm_90.

    `function` is a module-level function without parameters. Its tensors are on the CPU, and no kernel runs.
    Raise AssertionError if a kernel does not compile, or needs more shared memory than its target has.
    """
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "kernels.json")
        process = subprocess.run(
            [sys.executable, "-m", __name__, inspect.getfile(function), function.__name__, output_path],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": _get_python_path()},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr[-4000:]
        kernels = [CompiledKernel(**fields) for fields in json.loads(output_path.read_text())]
    assert kernels, f"{function.__name__} launched no kernel"
    for kernel in kernels:
        assert kernel.shared_memory_bytes <= MAX_SHARED_MEMORY_BYTES[kernel.capability], (
            f"{kernel.name} needs {kernel.shared_memory_bytes} bytes of shared memory on sm_{kernel.capability}"
        )
    return kernels


def _get_python_path():
    return os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)


def _compile_instead_of_launching(function, capability):
    """Call `function` with a driver for `capability`, and return the kernels that it would have launched."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # the key of Triton's per-device kernel cache
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    kernels = {}
    run_kernel = triton.JITFunction.run

    def compile_kernel(self, *arguments, **options):
        kernel = run_kernel(self, *arguments, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_kernel
    try:
        function()
    finally:
        triton.JITFunction.run = run_kernel
    return [
        CompiledKernel(kernel.name, capability, kernel.metadata.shared, *_read_usage(kernel), kernel.asm["ptx"])
        for kernel in kernels.values()
    ]


def _read_usage(kernel):
    """Return the register count and the stack size of `kernel`'s cubin."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


if __name__ == "__main__":
    source_path, function_name, output_path = sys.argv[1:]
    launch_kernels = runpy.run_path(source_path)[function_name]
    compiled_kernels = [
        asdict(kernel)
        for capability in MAX_SHARED_MEMORY_BYTES
        for kernel in _compile_instead_of_launching(launch_kernels, capability)
    ]
    Path(output_path).write_text(json.dumps(compiled_kernels))
