"""The kernels on other CPUs than this one, each in a process of its own."""

import os
import platform
import subprocess
import sys

import pytest
from llvmlite import binding

from tests.helpers import REPOSITORY

pytestmark = [pytest.mark.lengthy, pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 CPUs")]

ASSEMBLY = """
import sys
import numba
from llvmlite import binding
from trainkit.inference.cpu import matmul, threads

triple, cpu, tiles = sys.argv[1:]
matmul.TILES = getattr(matmul, tiles)
modules, add = [], binding.ExecutionEngine.add_module  # compiling for this CPU would change the IR, so keep a copy
binding.ExecutionEngine.add_module = lambda engine, module: modules.append(str(module)) or add(engine, module)
compiled = numba.njit(threads.take_part.py_func, error_model="numpy", _nrt=False)  # its runtime is compiled already
compiled.compile((numba.int64[::1], numba.int64))
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=2)
module = binding.parse_assembly(modules[-1])
module.triple, module.data_layout = triple, str(machine.target_data)
print(machine.emit_assembly(module))
"""


@pytest.mark.parametrize(
    ("triple", "cpu", "tiles", "instructions"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "NARROW_TILES", ["fmla", "smull", "prfm"]),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "WIDE_TILES", ["vfmadd231ps", "vpmaddwd", "%zmm24"]),
    ],
)
def test_they_compile_to_the_vector_instructions_of_arm_and_avx512(triple, cpu, tiles, instructions):
    command = [sys.executable, "-c", ASSEMBLY, triple, cpu, tiles]
    assembly = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [name for name in instructions if name not in assembly] == []


@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx2,+fma,+f16c"), ("x86-64", "")])
def test_they_give_transformers_logits_with_avx2_and_with_no_extension(tmp_path, cpu, features):
    if features and not binding.get_host_cpu_features().get("avx2"):
        pytest.skip("this CPU has no AVX2")
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    chosen = "(qwen3 or gpt2) and not torch_backend and not peft"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "-p",
        "no:cacheprovider",
        "tests/inference/test_stage.py",
        "-k",
        chosen,
    ]
    subprocess.run([*command, "--basetemp", tmp_path / "tests"], cwd=REPOSITORY, env=env, check=True)
