"""The C++ code by itself: on every instruction set, emulated processors, and CUDA without a GPU."""

import dataclasses
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from build_support import compiler, toolchain
from build_support.toolchain import ROOT
from tools import fit
from verify import programs, sweep

pytestmark = pytest.mark.native

# ULPs of the value and two derivatives, just above the worst that `python -m verify.sweep` finds.
LIMITS = {
    "float32": {"none": [2.55, 3.1, 2.95], "tanh": [3.1, 3.65, 6.4], "quick": [2.8, 2.95, 4.9]},
    "float64": {"none": [3.1, 2.75, 2.95], "tanh": [2.15, 3.35, 6.2], "quick": [2.85, 3.1, 4.6]},
}
SANITIZERS = [
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-O1",
    "-fno-inline",
    "-w",
]


def need(found, what):
    """CI installs everything, so nothing may be skipped there."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


@pytest.fixture(scope="module")
def cuda():
    return toolchain.find_cuda()


def check_sweep(command, stride, samples):
    """A slice of the sweep, and the worst inputs of the whole one. Returns the backends."""
    worst_inputs = sorted({row["input"] for row in sweep.load_record()})
    rows = sweep.sweep(command, stride, samples, worst_inputs)
    for row in rows:
        sixteen_bits = [1 if row["backend"] == "cuda-on-host" else 0.5, 1, 0.51]
        limits = LIMITS[row["type"]][row["form"]] if row["type"] in LIMITS else sixteen_bits
        assert 0.25 < row["ulps"] <= limits[row["order"]], row
    backends = {row["backend"] for row in rows}
    assert len(rows) == 36 * len(backends)
    return backends


def test_sweep(tmp_path, cuda):
    program = programs.build("verify/sweep.cc", tmp_path / "sweep", compiler.Compiler(), cuda)
    assert ("cuda-on-host" in check_sweep([program], 1009, 100_000)) == bool(cuda)


@pytest.mark.parametrize(
    ("machine", "cpu", "backends"),
    [("x86_64", "Nehalem", {"sse2"}), ("aarch64", "cortex-a57", {"neon"})],
)
def test_sweep_on_an_emulated_processor(machine, cpu, backends, tmp_path):
    qemu = need(shutil.which(f"qemu-{machine}"), "qemu-user")
    cxx, command = compiler.Compiler(), [qemu, "-cpu", cpu]
    if machine != platform.machine():
        cross = need(shutil.which(f"{machine}-linux-gnu-g++"), f"g++ for {machine}")
        cxx = compiler.Compiler([cross], machine)
        command += ["-L", f"/usr/{machine}-linux-gnu"]
    program = programs.build("verify/sweep.cc", tmp_path / "sweep", cxx, None)
    assert check_sweep([*command, program], 20_011, 4000) == backends


def test_all_lengths_and_alignments_under_sanitizers(tmp_path, cuda):
    cxx = compiler.Compiler(flags=SANITIZERS)
    fast = ["-O2", "-finline", "-fno-sanitize=undefined"]  # for the test's own code
    program = programs.build("tests/native/arrays_test.cc", tmp_path / "test", cxx, cuda, *fast)
    output = subprocess.run([program], capture_output=True, text=True)
    assert output.returncode == 0, output
    assert ("cuda-on-host" in output.stdout) == bool(cuda)


def test_clang_leaves_no_call_in_a_loop():
    """A call passes its vectors through memory, which makes the loop take half as long again."""
    clang = compiler.Compiler([need(shutil.which("clang++"), "Clang")])
    widest = [command for command in clang.cpu_commands() if command[-1].endswith("loops.cc")][-1]
    symbols = subprocess.check_output(["nm", "-C", compiler.compile_object(widest)], text=True)
    functions = re.findall(r" [tTW] (.*)", symbols)
    assert len(functions) > 50
    assert [name for name in functions if not re.search("::Blocks|::Rest|Loop[<_]", name)] == []


def test_cuda_huge_counts_and_driver_messages(tmp_path, cuda):
    cxx = compiler.Compiler(flags=["-O0"])
    command = programs.cuda_on_host(cxx, need(cuda, "nvcc"), "tests/native/cuda_test.cc")
    assert subprocess.check_output([cxx.link([command], tmp_path / "test")]) == b"passed\n"


def test_cuda_code_is_wide_short_and_free_of_spills(tmp_path, cuda):
    hopper = dataclasses.replace(need(cuda, "nvcc"), architecture_flags=["-arch=sm_90"])
    command = [
        *compiler.cuda_command(hopper),
        "-cubin",
        "-Xptxas=-v",
        "--keep",
        f"--keep-dir={tmp_path}",
    ]
    report = subprocess.run(
        [*command, "-o", tmp_path / "out.cubin"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report.stderr)) == {"0"}
    sections = subprocess.check_output(["readelf", "-SW", tmp_path / "out.cubin"], text=True)

    counts = {}
    for entry in (tmp_path / "launch.ptx").read_text().split(".entry ")[1:]:
        name = entry.partition("(")[0]
        match = re.search(r"MapThread.*OpE(\d).*FormE(\d).*TypeE(\d)EEELi([248])", name)
        if match:
            op, form, dtype, width = map(int, match.groups())
            accesses = re.findall(r"(?:ld|st)\.global(?:\.nc)?\.(\S+)", entry)
            wide = all(re.fullmatch(r"v4\..32|v2\..64", access) for access in accesses)
            assert accesses and (wide or op == 6), name  # BiasGeluGrad also stores its sums
            size = re.search(rf"\.text\.{name}\s+PROGBITS\s+\S+ \S+ (\S+)", sections)[1]
            instructions = int(size, 16) / 16
            counts[op, form, dtype] = instructions / (2 * width)
    assert len(counts) == 7 * 3 * 4
    print({key: round(count) for key, count in counts.items() if key[0] < 2})
    for (op, _, dtype), count in counts.items():
        assert op > 1 or count <= [40, 40, 80, float("inf")][dtype], (op, dtype)


@pytest.mark.extras
def test_gpu_check_rehearsal(cuda):
    need(cuda, "nvcc")
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    command = [sys.executable, "-m", "verify.gpu_check", "--rehearse"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).endswith("passed\n")


@pytest.mark.slow
def test_the_fitting_script_yields_the_committed_coefficients():
    for path, text in fit.files().items():
        assert path.read_text() == text


def test_a_sweep_keeps_the_record_of_instruction_sets_that_it_lacks():
    record = [{"backend": "avx512", "ulps": 1}, {"backend": "avx2", "ulps": 2}]
    assert sweep.merged(record, [new := {"backend": "avx2", "ulps": 3}]) == [new, record[0]]


def test_the_recorded_errors_are_within_the_contract():
    record = sweep.load_record()
    assert all(map(sweep.within_contract, record))
    assert not any(sweep.within_contract(row | {"ulps": 4.1}) for row in record if row["order"] < 2)
