"""Checks the CUDA kernels on a card. Needs nvcc, PyTorch and SciPy, not TensorFlow.

It compares every op with float64 over shapes and alignments, and runs compute-sanitizer.
With --rehearse it does the same on small CPU tensors, with the device code compiled for the host.
"""

import argparse
import sys
from pathlib import Path

import torch

from verify.gpu_check.correctness import check_count, check_layouts, sanitize
from verify.gpu_check.kernels import Kernels, build


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run without a GPU")
    parser.add_argument(
        "--layouts-of", type=Path, help="what compute-sanitizer runs, on a built library"
    )
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Use --rehearse to run without one.")
    torch.manual_seed(0)
    real = not options.rehearse
    device = "cuda" if real else "cpu"
    kernels = Kernels(device, options.layouts_of or build(device))
    shapes = [(0, 8), (1, 1), (3, 7), (40, 24)]
    if options.layouts_of:
        return int(not check_layouts(kernels, shapes))

    print(torch.cuda.get_device_name() if real else "Rehearsal on the CPU")
    passed = check_layouts(kernels, [*shapes, (1, 1003), (4099, 520) if real else (67, 40)])
    passed &= check_count(kernels, 2**31 + 1 if real else 1001)
    passed &= sanitize(kernels)
    print("passed" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
