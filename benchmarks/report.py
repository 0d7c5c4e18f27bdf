"""`python -m benchmarks.report` redraws the docs' tables and plots from docs/results.json."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks import results
from benchmarks.results import Row

DOCS = results.PATH.parent
FORMS = {"none": "exact", "tanh": "tanh", "quick": "quick"}
NAMES = {
    "ours": "tf_gelu",
    "ours_graph": "tf_gelu in `tf.function`",
    "ours_xla": "tf_gelu under XLA",
    "composed": "from `tf_gelu.gelu`",
    "stock": "`tf.nn.gelu`",
    "onednn": "with oneDNN",
    "xla": "under XLA",
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "relu": "ReLU",
    "copy": "copy",
}
PEERS = ["stock", "onednn", "xla", "torch", "onnxruntime"]


def rows(suite: str, **wanted: Any) -> list[Row]:
    return [row for row in results.load()[suite]["rows"] if wanted.items() <= row.items()]


def markdown(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])


def figure(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def timings(
    chosen: list[Row],
    keys: list[str],
    names: list[str],
    versus: list[str],
    unit: Callable[[Row], float] = lambda row: 1e9 / row["size"],
) -> str:
    """A line per forward and backward pair. The gain is names[0]'s over the best of `versus`."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in chosen:
        groups.setdefault(tuple(FORMS.get(row[key], row[key]) for key in keys), []).append(row)

    def times(pair: list[Row], name: str) -> str:
        return " / ".join(
            figure(r["seconds"][name] * unit(r)) for r in pair if name in r["seconds"]
        )

    def gain(pair: list[Row]) -> str:
        best = [min(r["seconds"].get(name, float("inf")) for name in versus) for r in pair]
        return " / ".join(
            f"{b / r['seconds'][names[0]]:.2f}×" for b, r in zip(best, pair, strict=True)
        )

    return markdown(
        [*keys, *(NAMES[name] for name in names), "gain"],
        (
            [
                *(f"{k:,}" if isinstance(k, int) else k for k in key),
                *(times(pair, name) for name in names),
                gain(pair),
            ]
            for key, pair in groups.items()
        ),
    )


def steps() -> str:
    names = ["ours_graph", "stock", "xla", "relu"]

    def cell(row: Row, name: str) -> str:
        return f"{figure(row['seconds'][name] * 1e3)} ms, {row['bytes'][name] / 2**20:.0f} MiB"

    def saved(row: Row) -> str:
        return ", ".join(
            f"{row[k]['ours_graph'] / row[k]['stock'] - 1:+.0%}" for k in ("seconds", "bytes")
        )

    header = ["step", "tf_gelu", *(NAMES[name] for name in names[1:]), "against `tf.nn.gelu`"]
    return markdown(
        header, ([r["model"], *(cell(r, n) for n in names), saved(r)] for r in rows("steps"))
    )


def pretrained() -> str:
    header = [
        "model",
        "GELUs fused",
        "outputs differ by",
        "losses differ by",
        "step without / with",
        "peak without / with",
    ]
    return markdown(
        header,
        (
            [
                row["model"],
                f"all {row['fused layers']}",
                f"{row['output difference']:.0e}",
                f"{row['loss difference']:.0e}",
                " / ".join(f"{t * 1e3:.0f}" for t in row["seconds"].values()) + " ms",
                " / ".join(f"{b / 2**20:.0f}" for b in row["bytes"].values()) + " MiB",
            ]
            for row in rows("pretrained")
        ),
    )


def accuracy() -> str:
    backends = list(dict.fromkeys(row["backend"] for row in rows("accuracy")))

    def worst(dtype: str, form: str, backend: str) -> str:
        return " / ".join(
            f"{r['ulps']:.2f}" for r in rows("accuracy", type=dtype, form=form, backend=backend)
        )

    types = ["float32", "float64", "float16", "bfloat16"]
    return markdown(
        ["type", "form", *backends],
        ([t, FORMS[f], *(worst(t, f, b) for b in backends)] for t in types for f in FORMS),
    )


def machine() -> str:
    suite = results.load()["kernels"]
    return f"{suite['machine']}; {', '.join(f'{k} {v}' for k, v in suite['versions'].items())}.\n"


ALL = ["ours", *PEERS, "relu", "copy"]
TABLES: dict[str, Callable[[], str]] = {
    "machine": machine,
    "accuracy": accuracy,
    "one thread": lambda: timings(rows("kernels", threads=1), ["dtype", "form"], ALL, PEERS),
    "all threads": lambda: timings(
        [r for r in rows("kernels") if r["threads"] > 1], ["dtype", "form"], ALL, PEERS
    ),
    "graph": lambda: timings(
        rows("kernels", dtype="float32"), ["threads", "form"], ["ours_graph", "stock"], ["stock"]
    ),
    "xla": lambda: timings(
        rows("kernels", threads=1), ["dtype", "form"], ["ours_xla", "xla"], ["xla"]
    ),
    "inputs": lambda: timings(
        rows("inputs"), ["inputs", "form"], ["ours", "stock", "xla", "torch", "onnxruntime"], PEERS
    ),
    "sizes": lambda: timings(
        rows("sizes"),
        ["threads", "size"],
        ["ours_graph", "stock", "ours", "torch", "relu", "copy"],
        ["stock"],
        lambda _: 1e6,
    ),
    "fused": lambda: timings(
        rows("fused"),
        ["op", "dtype", "form"],
        ["ours_graph", "composed", "stock", "xla", "torch"],
        ["xla", "torch"],
    ),
    "steps": steps,
    "pretrained": pretrained,
}


def with_tables(page: str) -> str:
    """Fills in what stands between `<!-- table: NAME -->` and `<!-- end -->`."""
    pattern = r"(<!-- table: (.*?) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: m[1] + TABLES[m[2]]() + m[3], page, flags=re.DOTALL)


if __name__ == "__main__":
    from benchmarks import plots

    for path in DOCS.glob("*.md"):
        path.write_text(with_tables(path.read_text()))
    plots.speed(DOCS / "speed.png")
    plots.error(DOCS / "error.png")
