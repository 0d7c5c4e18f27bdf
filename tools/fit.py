"""Derives every fitted constant: `python -m tools.fit` rewrites the files that hold them."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import mpmath as mp
import numpy as np

ROOT_FOLDER = Path(__file__).parents[1]

mp.mp.dps = 100
Function = Callable[[mp.mpf], mp.mpf]

# The tanh form is x * sigmoid(TANH_RATE * x * (x^2 + TANH_OFFSET)).
TANH_OFFSET = 1 / mp.mpf("0.044715")
TANH_RATE = 2 * mp.sqrt(2 / mp.pi) / TANH_OFFSET
QUICK_RATE = mp.mpf("1.702")


@dataclasses.dataclass(frozen=True)
class Precision:
    """How long the fits of one working precision are, and how far they reach."""

    name: str
    real: str
    exp_terms: tuple[int, int, int]  # exact, tanh, quick
    value_terms: int
    slope_terms: int
    map_rate: float  # of the exact form's variable s = a / (map_rate * a + 1/2)
    center: float  # where its polynomials in s are expanded
    limits: tuple[float, float, float]  # for each form: beyond it the tail rounds to 0
    compensated: bool = True

    @property
    def bits(self) -> int:
        return 24 if self.real == "float" else 53

    def round(self, value: mp.mpf, spare_bits: int = 0) -> mp.mpf:
        with mp.workprec(self.bits - spare_bits):
            return +mp.mpf(value)

    def split(self, value: mp.mpf) -> list[mp.mpf]:
        """High and low parts. The high one times any exponent that occurs is exact."""
        high = self.round(value, spare_bits=8 if self.real == "float" else 11)
        return [high, value - high]

    def literal(self, value: mp.mpf) -> str:
        rounded = float(self.round(value))
        return str(np.float32(rounded)) + "f" if self.real == "float" else repr(rounded)


# HalfPrecision's slopes need every term: a misrounded one above 1 is over 1 ULP of its larger term.
PRECISIONS = [
    Precision(
        "HalfPrecision", "float", (4, 4, 5), 4, 6, 0.125, 0, (15, 11.5, 66), compensated=False
    ),
    Precision("SinglePrecision", "float", (6, 6, 6), 10, 9, 0.1875, 2, (15, 11.5, 66)),
    Precision("DoublePrecision", "double", (11, 11, 11), 24, 22, 0.125, 4, (39, 22, 445)),
]


def fit(
    f: Function, low: mp.mpf, high: mp.mpf, center: float, terms: int, p: Precision
) -> list[mp.mpf]:
    """A near-minimax polynomial such that f(x) ~ x * polynomial(x - center)."""
    count = 10 * terms
    points = [low + (high - low) * mp.sinpi((i + 0.5) / count / 2) ** 2 for i in range(count)]
    basis = mp.matrix([[x * (x - center) ** k for k in range(terms)] for x in points])
    values = mp.matrix([f(x) for x in points])

    # Lawson's method: least squares, with weight moving to the points that err most.
    weights = [1] * count
    for _ in range(8):
        weighted = mp.matrix([[w * b for b in basis[i, :]] for i, w in enumerate(weights)]).T
        gram, target = weighted * basis, weighted * values
        errors = values - basis * mp.lu_solve(gram, target)
        weights = [w * abs(error) for w, error in zip(weights, errors, strict=True)]

    # Round one coefficient at a time and fit the rest anew, so that they absorb its error.
    coefficients = []
    for k in range(terms):
        coefficients.append(p.round(mp.lu_solve(gram[k:, k:], target[k:, :])[0]))
        target -= gram[:, k] * coefficients[-1]
    return coefficients


Constants = dict[str, mp.mpf | list[mp.mpf]]


def exponential(rate: mp.mpf, form: int, p: Precision) -> Constants:
    """What Exp() needs to take exp(rate * r) once whole steps are removed from its argument."""
    step = mp.log(2) / abs(rate)
    reach = step * 0.502
    return {
        "kLimit": p.limits[form],
        "kStep": p.split(step) if p.compensated else [step],
        "kInverseStep": 1 / step,
        "kExpm1": fit(lambda r: mp.expm1(rate * r), -reach, reach, 0, p.exp_terms[form], p),
    }


def exact_slope(a: mp.mpf) -> mp.mpf:
    return mp.ncdf(-a) - a * mp.npdf(a)


ROOT = mp.findroot(exact_slope, 0.75)


def slope_without_root(a: mp.mpf) -> mp.mpf:
    return exact_slope(a) / (1 - a / ROOT)


def exact(p: Precision) -> Constants:
    limit = p.limits[0]

    def correction(ratio: Function, terms: int) -> list[mp.mpf]:
        """Fits m(s) such that ratio(a) = exp(-(a^2 + m) / 2)."""

        def m(s: mp.mpf) -> mp.mpf:
            a = s / (1 - p.map_rate * s) / 2
            return -2 * mp.log(ratio(a)) - a * a

        return fit(m, 0, mp.mpf(limit) / (p.map_rate * limit + 0.5), p.center, terms, p)

    return {
        **exponential(mp.mpf(-0.5), 0, p),
        "kMapRate": p.map_rate,
        "kCenter": p.center,
        "kValue": correction(lambda a: 4 * mp.ncdf(-a) * (p.map_rate * a + 0.5), p.value_terms),
        "kSlope": correction(lambda a: 2 * slope_without_root(a), p.slope_terms),
        "kInverseRoot": 1 / ROOT,
        "kInverseSqrt2Pi": mp.npdf(0),
    }


def pieces(p: Precision) -> Constants:
    """The tables of cc/cpu/piecewise.h: 32 entries for each coefficient."""

    def piece(f: Function, middle: mp.mpf) -> list[mp.mpf]:
        def log2(t: mp.mpf) -> mp.mpf:
            return mp.log(f(middle + t), 2) + 64  # kScaleExponent

        low, start = max(-0.25, -middle), log2(0)
        if not p.compensated:
            return [start, *fit(lambda t: log2(t) - start, low, 0.25, 0, 4, p)]
        # A multiple of 2^-8, less any whole number, is exact.
        constant, linear = mp.nint(start * 256) / 256, p.round(mp.diff(log2, 0))
        rest = fit(lambda t: log2(t) - start - linear * t, low, 0.25, 0, 5, p)
        return [start - constant, *rest, constant, linear]

    def table(f: Function) -> list[mp.mpf]:
        columns = zip(*(piece(f, mp.mpf(i) / 2) for i in range(32)), strict=True)
        return [c for column in columns for c in column]

    reach, terms = (0.55, 6) if p.compensated else (0.5, 5)
    return {
        "kExpm1": fit(lambda r: 2**r - 1, -reach, reach, 0, terms, p),
        "kValue": table(lambda a: mp.ncdf(-a)),
        "kSlope": table(slope_without_root),
    }


def tanh(p: Precision) -> Constants:
    return {
        **exponential(TANH_RATE, 1, p),
        "kOffset": p.split(TANH_OFFSET),
        "kLinear": TANH_RATE * TANH_OFFSET,
        "kQuadratic": 3 * TANH_RATE,
    }


def quick(p: Precision) -> Constants:
    return {**exponential(QUICK_RATE, 2, p), "kLinear": QUICK_RATE}


def cpp_lines() -> Iterator[str]:
    yield "// Generated by `python -m tools.fit`. Do not edit.\n// clang-format off"
    yield "#pragma once\n\nnamespace tf_gelu {"
    for p in PRECISIONS:
        yield f"\nstruct {p.name} {{\n  using Real = {p.real};"
        yield f"  static constexpr bool kCompensated = {str(p.compensated).lower()};"
        for group in [exact, tanh, quick] + [pieces] * (p.real == "float"):
            yield f"  struct {group.__name__.title()} {{"
            for name, value in group(p).items():
                if isinstance(value, list):
                    yield f"    alignas(64) static constexpr Real {name}[] = {{"
                    yield textwrap.indent(
                        textwrap.fill(", ".join(map(p.literal, value)), 92), " " * 8
                    )
                    yield "    };"
                else:
                    yield f"    static constexpr Real {name} = {p.literal(value)};"
            yield "  };"
        yield "};"
    yield "\n}  // namespace tf_gelu"


def python_lines() -> Iterator[str]:
    def mills_ratio(u: mp.mpf) -> mp.mpf:
        a = 1 / u - 4
        return mp.ncdf(-a) * mp.exp(a * a / 2)

    yield '"""Generated by `python -m tools.fit`. Do not edit."""\n'
    yield "# With u = 1 / (a + 4): Phi(-a) = exp(-a^2 / 2) * u * polynomial(u - center)."
    yield "# For each type: the center, then the coefficients from the lowest power up."
    yield "MILLS_RATIO = {"
    for name, p, center, terms in (
        ("float32", PRECISIONS[1], 0, 7),
        ("float64", PRECISIONS[2], 0.125, 18),
    ):
        yield f'    "{name}": ['
        for c in [center, *fit(mills_ratio, 1 / mp.mpf(p.limits[0] + 4), 0.25, center, terms, p)]:
            yield f"        {float(c)!r},"
        yield "    ],"
    yield "}"


def files() -> dict[Path, str]:
    generated = {"cc/math/coefficients.h": cpp_lines(), "tf_gelu/_coefficients.py": python_lines()}
    return {ROOT_FOLDER / name: "\n".join(lines) + "\n" for name, lines in generated.items()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
