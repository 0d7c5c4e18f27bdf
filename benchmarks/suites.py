"""What is measured: each suite's cells and contenders. No cell appears in two suites."""

import collections
import contextlib
import functools
import itertools
import os
import platform
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks import data
from benchmarks.timing import CONTENDERS, Contender, Workers
from verify.machine import has_avx512
from verify.reference import FORMS

Cell = dict[str, Any]

SIZES = [1 << 17, 3 << 18, 3 << 20, 1 << 25]
SIZE = SIZES[2]
TYPES = ["float32", "float64", "float16", "bfloat16"]
ALL_THREADS = len(os.sched_getaffinity(0))
ISA = "AVX-512" if has_avx512() else "AVX2" if platform.machine() == "x86_64" else "NEON"


class Suite(NamedTuple):
    cells: list[Cell]  # each has `isa` and `threads`, and then the arguments of the builders
    measure: Callable[[Workers, Cell], dict[str, Any]]


def cells(**choices: list[Any]) -> list[Cell]:
    usual: dict[str, list[Any]] = {"isa": [ISA], "threads": [1]}
    choices = usual | choices
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def kernel_cells(**choices: list[Any]) -> list[Cell]:
    usual: dict[str, list[Any]] = {
        "inputs": ["normal"],
        "size": [SIZE],
    }
    usual |= {"dtype": TYPES, "form": FORMS[:2], "backward": [False, True]}
    return cells(**usual | choices)


def in_process(process: str, builder: str, **named: tuple[str, ...]) -> dict[str, Contender]:
    return {name: Contender(process, builder, arguments) for name, arguments in named.items()}


STOCK = {"stock": ("stock", "graph"), "xla": ("stock", "xla")}
KERNELS = {
    **in_process(
        "tensorflow", "kernels.kernel", ours=("ours", "eager"), relu=("relu", "eager"), **STOCK
    ),
    "torch": Contender("torch", "peers.torch_kernel"),
    "onnxruntime": Contender("onnxruntime", "peers.onnx_kernel"),
}
# At the one size where it is reported, ours also runs in a graph.
TRACED = in_process("tensorflow", "kernels.kernel", ours_graph=("ours", "graph"))
XLA = in_process("tensorflow", "kernels.kernel", ours_xla=("ours", "xla"), xla=STOCK["xla"])
FUSED = {
    **in_process("tensorflow", "kernels.fused", ours=("ours", "graph"), xla=STOCK["xla"]),
    **in_process(
        "tensorflow", "kernels.fused", ours_eager=("ours", "eager"), composed=("composed", "eager")
    ),
    "torch": Contender("torch", "peers.torch_fused"),
}


def measure_kernels(workers: Workers, cell: Cell) -> dict[str, Any]:
    headline = workers.threads == 1 and cell["size"] == SIZE and cell["inputs"] == "normal"
    return workers.time(KERNELS | (TRACED if headline else {}), cell)


def measure_entry_point(workers: Workers, cell: Cell) -> dict[str, Any]:
    names = {who: (who,) for who in CONTENDERS}
    return workers.time(in_process("onednn", "kernels.entry_point", **names), cell, rounds=15)


def in_a_new_process(contender: Contender, cell: Cell) -> Any:
    """For a figure that earlier cells would change, by what they have compiled or allocated."""
    with contextlib.closing(Workers(ALL_THREADS)) as fresh:
        return fresh.evaluate(contender, cell)


def measure_step(workers: Workers, cell: Cell, how: str = "graph") -> dict[str, Any]:
    return {
        **workers.evaluate(Contender("onednn", "steps.step_times", (how,)), cell),
        "bytes": in_a_new_process(Contender("memory", "steps.peak_bytes", (how,)), cell),
    }


def measure_xla_step(workers: Workers, cell: Cell) -> dict[str, Any]:
    first = {}
    for who in "ours", "stock":
        contender = Contender("onednn", "steps.first_step_seconds", (who, "xla"))
        first[who] = round(in_a_new_process(contender, cell), 2)
    return measure_step(workers, cell, "xla") | {"first": first}


def measure_export(workers: Workers, cell: Cell) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        paths = {who: (f"{folder}/{who}",) for who in ("ours", "stock")}
        for who, path in paths.items():
            workers.evaluate(Contender("tensorflow", "kernels.export", (who, *path)), cell)
        return workers.time(in_process("no plugin", "exports.run", **paths), cell, rounds=21)


def measure_errors(workers: Workers, cell: Cell) -> dict[str, Any]:
    ulps = {}
    for name in ("ours", "stock", "torch", "onnxruntime"):
        if workers.can_run(kernel := KERNELS[name]):
            arguments = (*kernel.builder.split("."), *kernel.arguments)
            ulps[name] = workers.evaluate(
                Contender(kernel.process, "peers.errors", arguments), cell
            )
    return {"ulps": ulps}


def measure_gpu_kernel(workers: Workers, cell: Cell) -> dict[str, Any]:
    contenders = STOCK | {"ours": ("ours", "graph"), "ours_xla": ("ours", "xla")}
    return workers.time(in_process("gpu", "gpu.kernel", **contenders), cell)


def measure_gpu_step(workers: Workers, cell: Cell) -> dict[str, Any]:
    return dict(workers.evaluate(Contender("gpu", "gpu.step_figures"), cell))


def measure_described(
    builder: str, contenders: Sequence[str], workers: Workers, cell: Cell
) -> dict[str, Any]:
    """`builder` gives a contender's step as StableHLO, which is compiled for the described GPU."""
    row: dict[str, Any] = collections.defaultdict(dict)
    for who in contenders:
        code = workers.evaluate(Contender("tensorflow", builder, (who,)), cell)
        figures = workers.evaluate(Contender("jax", "described_gpu.inspect", (code,)), {})
        for name, figure in figures.items():
            row[name][who] = figure
        if who == "ours":
            count = Contender("jax", "described_gpu.folded_into_matmuls", (code,))
            row["folded"] = workers.evaluate(count, {})
    return row


def step_cells(*models: str, policies: tuple[str, ...] = ("float32",)) -> list[Cell]:
    return cells(threads=[ALL_THREADS], model=list(models), policy=list(policies))


BOTH = ("float32", "mixed_bfloat16")
VARIANTS = step_cells(
    "5 gated blocks with dropout",
    *(f"5 blocks with {x}" for x in ("dropout", "layer norm", "batch norm", "response norm")),
    *(f"7 blocks {x}" for x in ("in conds", "in a loop", "under an eager tape")),
)
CONSUMERS = ["TensorFlow", "TensorFlow, fine-tuning", "TFLite", "OpenVINO", "ONNX Runtime"]
FUSED_CELL: dict[str, list[Any]] = {"dtype": ["float32", "bfloat16"], "size": [SIZE]}
SUITES = {
    "kernels": Suite(
        kernel_cells(threads=[1, ALL_THREADS], size=SIZES) + kernel_cells(form=["quick"]),
        measure_kernels,
    ),
    "inputs": Suite(
        kernel_cells(inputs=["trained"])
        + kernel_cells(inputs=list(data.INPUTS)[2:], dtype=["float32"], form=["none"]),
        measure_kernels,
    ),
    "fused": Suite(
        cells(**FUSED_CELL, op=["geglu", "bias_gelu"], form=FORMS, columns=[3072])
        + cells(**FUSED_CELL, op=["bias_gelu"], form=["none"], columns=[1, 3, 96]),
        lambda workers, cell: workers.time(FUSED, cell),
    ),
    "entry points": Suite(
        cells(
            entry=["eager", "eager, under `patch()`", "`tf.function`", "Keras layer"],
            size=[1 << 10, 5 << 20],
        ),
        measure_entry_point,
    ),
    "steps": Suite(
        step_cells(
            "3 narrow blocks",
            "12 narrow blocks",
            "6 BERT-wide blocks",
            "4 gated blocks",
            policies=BOTH,
        )
        + step_cells("Dense(512), inference", "differential equation"),
        measure_step,
    ),
    "variants": Suite(VARIANTS, measure_step),
    "xla variants": Suite(VARIANTS, lambda workers, cell: measure_step(workers, cell, "xla")),
    "xla": Suite(kernel_cells(form=FORMS), lambda workers, cell: workers.time(XLA, cell, 9)),
    "xla steps": Suite(
        step_cells("12 narrow blocks", "6 BERT-wide blocks", "4 gated blocks", policies=BOTH),
        measure_xla_step,
    ),
    "exports": Suite(
        cells(threads=[ALL_THREADS], consumer=CONSUMERS, form=FORMS[:2], dtype=["float32"])
        + cells(threads=[ALL_THREADS], consumer=CONSUMERS[:1], form=FORMS[:2], dtype=["bfloat16"]),
        measure_export,
    ),
    "errors": Suite(cells(form=FORMS[:2]), measure_errors),
}


def compiled_cells(task: str, policy: str, *models: str) -> list[Cell]:
    return cells(threads=[ALL_THREADS], task=[task], policy=[policy], model=list(models))


REAL_MODELS = ["BERT", "GPT-2", "ViT", "ConvNeXt", "Gemma"]
COMPILED_CELLS = (
    compiled_cells("training", "mixed_bfloat16", "blocks", "gated blocks", *REAL_MODELS)
    + compiled_cells("training", "mixed_float16", "ViT")
    + compiled_cells("training", "float32", "blocks", "BERT")
    + compiled_cells("inference", "mixed_bfloat16", "blocks", "BERT")
)
DESCRIBED_ZOO = ["Albert", "Bloom", "CLIP", "DINOV2", "Gemma3", "SwinTransformer", "T5", "Whisper"]
DESCRIBED_ZOO += ["Gemma, LoRA", "split gate", "ConvMixer", "MLP-Mixer", "U-Net"]
# These need `pip install --group models`. "pretrained" downloads from huggingface.co, and
# the described ones need `pip install 'jax[cuda12]'`.
OPTIONAL_SUITES = {
    "described gpu": Suite(
        COMPILED_CELLS,
        functools.partial(measure_described, "compiled_models.stablehlo", CONTENDERS),
    ),
    "described zoo": Suite(
        cells(threads=[ALL_THREADS], model=DESCRIBED_ZOO),
        functools.partial(measure_described, "zoo.models.stablehlo", ["ours", "stock"]),
    ),
    "hub": Suite(step_cells("BERT", "GPT-2", "ViT", "T5", "Gemma", policies=BOTH), measure_step),
    "pretrained": Suite(step_cells("DistilBERT", "distilgpt2", "ViT-base"), measure_step),
}
GPU_SIZE = 1 << 28
CUDA = {
    "ours": Contender("gpu", "cuda.ours"),
    "copy": Contender("gpu", "cuda.copy"),
    "torch": Contender("gpu", "cuda.pytorch"),
    "jax": Contender("gpu", "cuda.jax"),
}
ON_GPU: dict[str, list[Any]] = {"threads": [ALL_THREADS], "size": [GPU_SIZE]}
GPU_MODELS = ["3 narrow blocks", "6 BERT-wide blocks", "4 gated blocks", "6 convolutions"]
GPU_SUITES = {
    "cuda": Suite(
        cells(**ON_GPU, dtype=TYPES, form=FORMS, op=["Gelu", "GeluGrad"])
        + cells(
            **ON_GPU,
            dtype=["float32", "bfloat16"],
            form=FORMS[:2],
            op=["Geglu", "GegluGrad", "BiasGelu", "BiasGeluGrad"],
        ),
        lambda workers, cell: workers.time(CUDA, cell),
    ),
    "gpu kernels": Suite(
        cells(**ON_GPU, dtype=TYPES, form=FORMS, backward=[False, True]),
        measure_gpu_kernel,
    ),
    "gpu steps": Suite(step_cells(*GPU_MODELS, policies=BOTH), measure_gpu_step),
    "gpu models": Suite(COMPILED_CELLS, measure_gpu_step),
}
