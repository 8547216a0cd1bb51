"""Compiles for an H100 without one, and counts the bytes that the program moves.

It needs XLA's CUDA plugin, and JAX's internals: the public compile-only devices have no
host memory. So it traces on the CPU, lowers for CUDA, and calls the plugin itself.
"""

import functools
import math
import re

import numpy as np
from jax._src import compiler
from jax._src.lib import xla_client

# NVIDIA's figures for the H100 SXM, under the names that XLA gives them.
_HARDWARE = {
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "device_address_bits": 64,
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.8.0"',
    "compile_time_toolkit_version": '"12.8.0"',
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
}


@functools.cache
def _device(plugin_folder):
    library = f"{plugin_folder}/jax_plugins/xla_cuda12/xla_cuda_plugin.so"
    api = xla_client.load_pjrt_plugin_dynamically("cuda", library)
    xla_client.initialize_pjrt_plugin("cuda")
    fields = " ".join(f"{name}: {value}" for name, value in _HARDWARE.items())
    target = f'platform_name: "CUDA" gpu_device_info {{{fields}}}'
    topology = xla_client.make_c_api_device_topology(
        api, "", target_config=target, topology="1x1x1"
    )
    return topology._make_compile_only_devices()[0]


def build(traced, plugin_folder):
    """The optimised program as text, and its temporary device memory in bytes."""
    device = _device(plugin_folder)
    options = compiler.get_compile_options(1, 1, np.zeros((1, 1), int))
    cuda = f"{plugin_folder}/nvidia/cuda_nvcc"
    options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = cuda
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    built = device.client.compile(module, xla_client.DeviceList((device,)), options)
    memory = built.get_compiled_memory_stats().temp_size_in_bytes
    return built.hlo_modules()[0].to_string(), memory


def _size(types):
    arrays = re.findall(r"[a-z](\d+)\[([\d,]+)\]", types)
    return sum(int(bits) // 8 * math.prod(map(int, x.split(","))) for bits, x in arrays)


def traffic(program, choose):
    """The bytes that kernels read and write, along the branches that `choose` picks."""
    bodies = dict(re.findall(r"(?ms)^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", program))

    def cost(name):
        sizes, total = {}, 0
        pattern = r"(%\S+) = (.+?) ([\w-]+)\((.*?)\)(, .*|$)"
        for result, types, kind, inputs, rest in re.findall(
            f"(?m){pattern}", bodies[name]
        ):
            sizes[result] = _size(types)
            if kind == "conditional":
                total += choose(map(cost, re.findall(r"%[\w.-]+", rest)))
            elif kind in ("fusion", "copy"):
                total += sum(
                    sizes[x] for x in [result, *re.findall(r"%[\w.-]+", inputs)]
                )
        return total

    return cost("ENTRY")
