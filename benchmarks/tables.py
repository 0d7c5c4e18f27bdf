"""The tables of the docs, drawn from docs/results.json and from the sweep's record."""

import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks import results
from benchmarks.results import Row
from benchmarks.suites import SIZE, TYPES
from benchmarks.timing import CONTENDERS
from verify import sweep

FORMS = {"none": "exact", "tanh": "tanh", "quick": "quick"}
NAMES = {
    "ours": "tf_gelu",
    "ours_xla": "tf_gelu under XLA",
    "stock": "`tf.nn.gelu`",
    "xla": "stock under XLA",
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "relu": "ReLU",
    "copy": "a copy",
    "jax": "JAX",
}
PEERS = ["stock", "xla", "torch", "onnxruntime"]

# A column is its heading, and the text that it shows for a row, which is empty if it has none.
Columns = dict[str, Callable[[Row], str]]


def runs(suite: str) -> list[dict[str, Any]]:
    """What is stored of a suite: one run, or one on each instruction set."""
    return [run for key, run in results.load().items() if key.partition(" on ")[0] == suite]


def rows(suite: str, **wanted: Any) -> list[Row]:
    return [row for run in runs(suite) for row in run["rows"] if wanted.items() <= row.items()]


def markdown(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])


def table(chosen: list[Row], keys: list[str], columns: Columns) -> str:
    """A line for each value of `keys`. Rows that share one, such as directions, share its cells."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in chosen:
        groups.setdefault(tuple(FORMS.get(row[key], row[key]) for key in keys), []).append(row)
    return markdown(
        [*keys, *columns],
        (
            [
                *(f"{value:,}" if isinstance(value, int) else value for value in key),
                *(" / ".join(filter(None, map(text, group))) for text in columns.values()),
            ]
            for key, group in groups.items()
        ),
    )


def figure(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def times(*names: str, unit: float | None = None) -> Columns:
    """Nanoseconds per element, or else the time of a call in units of `unit` seconds."""

    def column(name: str) -> Callable[[Row], str]:
        def text(row: Row) -> str:
            if name not in row["seconds"]:
                return ""
            return figure(row["seconds"][name] / (unit or 1e-9 * row["size"]))

        return text

    return {NAMES[name]: column(name) for name in names}


def gain(row: Row, over: Sequence[str] = PEERS, ours: str = "ours") -> float:
    return float(min(row["seconds"].get(name, math.inf) for name in over) / row["seconds"][ours])


def rounded_down(ratio: float) -> str:
    """So that a gain of 1.96 does not read as 2."""
    return f"{math.floor(10 * ratio) / 10:.1f}"


def spread(row: Row) -> str:
    return f"{row['spread']['ours']:.0%}"


def only(text: Callable[[Row], str], **wanted: Any) -> Callable[[Row], str]:
    return lambda row: text(row) if wanted.items() <= row.items() else ""


def distinct(suite: str, key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows(suite)))


def gains() -> str:
    columns = {
        f"{isa}, {size / 1e6:.1f} M": only(lambda row: rounded_down(gain(row)), isa=isa, size=size)
        for isa in distinct("kernels", "isa")
        for size in distinct("kernels", "size")
    }
    chosen = rows("kernels", threads=1)
    chosen.sort(key=lambda row: (TYPES.index(row["dtype"]), list(FORMS).index(row["form"])))
    return table(chosen, ["dtype", "form"], columns)


def headline() -> str:
    columns: Columns = {
        "`tf.nn.gelu`": lambda row: rounded_down(gain(row, ["stock"], "ours_graph")) + "×",
        "the fastest peer": lambda row: rounded_down(gain(row)) + "×",
    }
    chosen = [
        r for r in rows("kernels", threads=1, size=SIZE, dtype="float32") if r["form"] != "quick"
    ]
    return table(chosen, ["isa", "form"], columns).replace("| isa |", "| speed-up on |")


def ratios(row: Row, other: str) -> str:
    """Our time and our memory, over those of another contender."""
    return ", ".join(f"{row[key]['ours'] / row[key][other]:.2f}×" for key in ("seconds", "bytes"))


def steps(chosen: list[Row], keys: list[str], more: Columns) -> str:
    def cell(name: str) -> Callable[[Row], str]:
        return lambda r: (
            f"{figure(r['seconds'][name] * 1e3)} ms, {r['bytes'][name] / 2**20:.0f} MiB"
        )

    columns = {NAMES[name]: cell(name) for name in CONTENDERS}
    columns["tf_gelu over ReLU"] = lambda row: ratios(row, "relu")
    return table(chosen, keys, columns | more)


def cpu_steps() -> list[Row]:
    return [row for suite in ("steps", "hub", "pretrained") for row in rows(suite)]


def variants() -> str:
    def over(who: str, suite: str) -> Callable[[Row], str]:
        return lambda row: ratios(rows(suite, model=row["model"])[0], who)

    columns = {
        f"over {NAMES[who]}{how}": over(who, suite)
        for suite, how in (("variants", ""), ("xla variants", ", under XLA"))
        for who in ("relu", "stock")
    }
    return table(rows("variants"), ["model"], columns)


def compiled_columns() -> dict[str, Callable[[Row], str]]:
    return {
        "GELU loops, ours / stock's": lambda row: "{ours} / {stock}".format(**row["loops"]),
        "folded into matmuls": lambda row: str(row["folded"]),
        **over_stock("traffic", "traffic"),
    }


def described_gpu() -> str:
    def mebibytes(who: str) -> Callable[[Row], str]:
        return lambda row: f"{row['bytes'][who] / 2**20:.0f}"

    columns = {NAMES[who]: mebibytes(who) for who in CONTENDERS}
    columns |= compiled_columns()
    return table(rows("described gpu"), ["task", "model", "policy"], columns)


def described_zoo() -> str:
    columns = over_stock("peak", "bytes") | compiled_columns()
    return table(rows("described zoo"), ["model"], columns)


def kind_of_work(row: Row) -> str:
    """Generation, LoRA and accumulation are named after a comma."""
    return str(row["model"].partition(", ")[2] or "training")


def zoo() -> str:
    """For each kind of work: the median over its models, and the best and the worst."""

    def shares(chosen: list[Row], key: str) -> str:
        values = sorted(row[key]["ours"] / row[key]["stock"] for row in chosen)
        extremes = f" ({values[0]:.2f} to {values[-1]:.2f})" if len(values) > 1 else ""
        return f"{statistics.median(values):.2f}×{extremes}"

    groups: dict[tuple[str, str], list[Row]] = {}
    for row in results.zoo():
        if "error" not in row:
            groups.setdefault((kind_of_work(row), "yes" if row["xla"] else "no"), []).append(row)
    return markdown(
        ["work", "XLA", "models", "peak memory", "step time", "first step"],
        (
            [*key, str(len(group)), *(shares(group, k) for k in ("bytes", "seconds", "first"))]
            for key, group in groups.items()
        ),
    )


def zoo_failures() -> str:
    return "".join(
        f"- {row['model']}, {'with' if row['xla'] else 'without'} XLA: {row['error']}.\n"
        for row in results.zoo()
        if "error" in row
    )


def over_stock(heading: str, key: str) -> Columns:
    return {f"{heading} over stock's": lambda row: f"{row[key]['ours'] / row[key]['stock']:.2f}×"}


def gpu_models() -> str:
    if "gpu models" not in results.load():
        return ""
    return steps(rows("gpu models"), ["task", "model", "policy"], over_stock("time", "seconds"))


def accuracy() -> str:
    record = sweep.load_record()
    columns = {
        backend: only(lambda row: f"{row['ulps']:.2f}", backend=backend)
        for backend in dict.fromkeys(row["backend"] for row in record)
    }
    return table(record, ["type", "form"], columns)


def machine(name: str) -> str:
    return "".join(
        f"- {run['machine']}; {', '.join(f'{k} {v}' for k, v in run['versions'].items())}.\n"
        for run in runs(name)
    )


def ratio(heading: str, over: Sequence[str], ours: str = "ours") -> Columns:
    return {heading: lambda row: f"{gain(row, over, ours):.2f}×"}


TABLES: dict[str, Callable[[], str]] = {
    "machine": lambda: machine("kernels"),
    "accuracy": accuracy,
    "headline": headline,
    "gains": gains,
    "steps machine": lambda: machine("steps"),
    "xla machine": lambda: machine("xla"),
    "exports machine": lambda: machine("exports"),
    "variants": variants,
    "xla": lambda: table(
        rows("xla"),
        ["dtype", "form"],
        times("ours_xla") | ratio("gain over stock under XLA", ["xla"], "ours_xla"),
    ),
    "entry points": lambda: table(
        rows("entry points"),
        ["entry", "size"],
        times("ours", "stock", "relu", unit=1e-6)
        | {"tf_gelu over ReLU": lambda row: f"{1 / gain(row, ['relu']):.2f}×"},
    ),
    "steps": lambda: steps(cpu_steps(), ["model", "policy"], {"spread": spread}),
    "xla steps": lambda: steps(
        rows("xla steps"), ["model", "policy"], over_stock("first step", "first")
    ),
    "exports": lambda: table(
        rows("exports"),
        ["consumer", "dtype", "form"],
        times("ours", "stock", unit=1e-3) | ratio("gain", ["stock"]) | {"spread": spread},
    ),
    "gpu machine": lambda: machine("gpu kernels"),
    "cuda": lambda: table(
        [row | {"op": row["op"].removesuffix("Grad")} for row in rows("cuda")],
        ["op", "dtype", "form"],
        times("ours", "copy", "torch", "jax", unit=1e-6),
    ),
    "gpu kernels": lambda: table(
        rows("gpu kernels"), ["dtype", "form"], times("ours", "stock", "xla", unit=1e-6)
    ),
    "gpu steps": lambda: steps(rows("gpu steps"), ["model", "policy"], {"spread": spread}),
    "gpu models": gpu_models,
    "described gpu": described_gpu,
    "described zoo": described_zoo,
    "zoo": zoo,
    "zoo failures": zoo_failures,
}


def with_tables(page: str) -> str:
    """Fills in what stands between `<!-- table: NAME -->` and `<!-- end -->`."""
    pattern = r"(<!-- table: (.*?) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: m[1] + TABLES[m[2]]() + m[3], page, flags=re.DOTALL)
