"""`python -m benchmarks [SUITE...]` measures, and stores the figures in docs/results.json."""

import argparse
import contextlib
import itertools

from tqdm import tqdm

from benchmarks import results
from benchmarks.suites import GPU_SUITES, ISA, OPTIONAL_SUITES, SUITES, Suite
from benchmarks.timing import Workers
from verify.machine import describe_gpu, describe_machine


def run(name: str, suite: Suite) -> list[results.Row]:
    rows = []
    cells = tqdm(suite.cells, desc=name)
    for threads, group in itertools.groupby(cells, lambda cell: cell["threads"]):
        with contextlib.closing(Workers(threads)) as workers:
            for cell in group:
                arguments = {k: value for k, value in cell.items() if k not in ("isa", "threads")}
                rows.append(cell | suite.measure(workers, arguments))
    return rows


def main() -> None:
    known = SUITES | OPTIONAL_SUITES | GPU_SUITES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of: {', '.join(known)}")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := set(names) - set(known):
        parser.error(f"unknown suite {', '.join(unknown)}; choose from {', '.join(known)}")
    for name in names:
        machine = describe_gpu() if name in GPU_SUITES else describe_machine()
        key = f"{name} on {ISA}" if name == "kernels" else name  # each keeps its own machine's
        results.store(key, machine, run(name, known[name]))
    print(f"Stored in {results.PATH}. `python -m benchmarks.report` puts them into the docs.")


if __name__ == "__main__":
    main()
