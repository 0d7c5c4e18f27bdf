"""`python -m benchmarks [SUITE...]` measures, and stores the figures in docs/results.json."""

import argparse
import contextlib
import itertools
import os
from typing import Any

from tqdm import tqdm

from benchmarks import data, results
from benchmarks.turns import Arena, Contender, installed

SIZE = 3 << 20
FORMS = ["none", "tanh", "quick"]
ALL_THREADS = len(os.sched_getaffinity(0))


def in_tensorflow(builder: str, process: str, **named: tuple[str, str]) -> dict[str, Contender]:
    return {
        name: Contender(process, f"with_tensorflow.{builder}", how) for name, how in named.items()
    }


GRAPHS = {"ours_graph": ("ours", "graph"), "stock": ("stock", "graph"), "xla": ("stock", "xla")}
KERNELS = {
    **in_tensorflow(
        "kernel", "tensorflow", ours=("ours", "eager"), relu=("relu", "eager"), **GRAPHS
    ),
    **in_tensorflow("kernel", "tensorflow", ours_xla=("ours", "xla")),
    **in_tensorflow("kernel", "onednn", onednn=("stock", "graph")),
    "torch": Contender("torch", "peers.torch_kernel"),
    "onnxruntime": Contender("onnxruntime", "peers.onnx_kernel"),
    "copy": Contender("tensorflow", "peers.copy"),
}
FUSED = {
    **in_tensorflow("fused", "tensorflow", composed=("composed", "graph"), **GRAPHS),
    "torch": Contender("torch", "peers.torch_fused"),
}
STEPS = {**GRAPHS, "relu": ("relu", "graph")}


def cells(**choices: list[Any]) -> list[dict[str, Any]]:
    return [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]


def kernel_cells(**choices: list[Any]) -> list[dict[str, Any]]:
    usual: dict[str, list[Any]] = {"threads": [1], "inputs": ["normal"], "size": [SIZE]}
    usual |= {"dtype": ["float32"], "form": ["none"], "backward": [False, True]}
    return cells(**usual | choices)


TYPES = ["float32", "float64", "float16", "bfloat16"]
MODELS = ["BERT-base feed-forward", "narrow blocks", "gated feed-forward", "Dense(512)"]
SUITES = {
    "kernels": kernel_cells(threads=[1, ALL_THREADS], dtype=TYPES, form=FORMS),
    "inputs": kernel_cells(inputs=list(data.INPUTS), form=FORMS[:2]),
    "sizes": kernel_cells(
        threads=[1, ALL_THREADS], size=[1 << 10, 1 << 14, 1 << 17, 1 << 18, 1 << 20, SIZE, 1 << 25]
    ),
    "fused": cells(
        threads=[1],
        op=["geglu", "bias_gelu"],
        dtype=["float32", "bfloat16"],
        form=FORMS[:2],
        size=[SIZE],
    ),
    "steps": cells(
        threads=[ALL_THREADS], model=[*MODELS, "Dense(512), inference", "differential equation"]
    ),
    "errors": cells(threads=[1], form=FORMS[:2]),
}


def measure(suite: str, arena: Arena, cell: dict[str, Any]) -> dict[str, Any]:
    if suite == "errors":
        peers = installed(
            {name: KERNELS[name] for name in ("ours", "stock", "torch", "onnxruntime")}
        )
        return {
            "ulps": {
                name: arena.evaluate(
                    Contender(c.process, "peers.errors", (*c.builder.split("."), *c.arguments)),
                    cell,
                )
                for name, c in peers.items()
            }
        }
    if suite == "steps":
        memory = in_tensorflow("peak_bytes", "memory", **STEPS)
        return {
            "seconds": arena.race(in_tensorflow("step", "onednn", **STEPS), cell, rounds=15),
            "bytes": {name: arena.evaluate(contender, cell) for name, contender in memory.items()},
        }
    return {"seconds": arena.race(FUSED if suite == "fused" else KERNELS, cell)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; all by default"
    )
    suites = parser.parse_args().suites or list(SUITES)
    if unknown := set(suites) - set(SUITES):
        parser.error(f"unknown suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    with contextlib.ExitStack() as stack:
        arenas = {n: stack.enter_context(contextlib.closing(Arena(n))) for n in {1, ALL_THREADS}}
        for suite in suites:
            rows = []
            for cell in tqdm(SUITES[suite], desc=suite):
                settings = {key: value for key, value in cell.items() if key != "threads"}
                rows.append(cell | measure(suite, arenas[cell["threads"]], settings))
            results.store(suite, rows)
    print(f"Stored in {results.PATH}. `python -m benchmarks.report` puts them into the docs.")


if __name__ == "__main__":
    main()
