"""The rows of `explain()`, and the table that shows them."""

import dataclasses
import re

FEATURES = ("bias", "gate", "recomputed")
_FORMS = {"none": "exact"}
# What TensorFlow puts before a name when it inlines a call, a cond or a loop.
_INLINED = re.compile(r".*(PartitionedCall(_\d+)?|/(body|then|else|branch\d+)/_\d+)/")
# What follows a layer's name in that of its GELU.
_OWN_SCOPE = re.compile(r"/(Bias)?Ge(lu|glu)(_\d+)?(/[^/]+)?$|/tag$")


def traced_name(name: str) -> str:
    """The name that a node had in its own function."""
    return _INLINED.sub("", name)


@dataclasses.dataclass
class Row:
    """One GELU, or several that differ only in the numbers in their names."""

    layer: str
    form: str
    dtype: str
    ran: str  # "kernel", "XLA", "stock ops", "not run" or "not ours"
    # None where tf_gelu has no say. XLA, for one, fuses the bias and the gate by itself.
    bias: bool | None = None
    gate: bool | None = None
    recomputed: bool | None = None
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)  # by column, for each "no"
    count: int = 1

    def decide(self, feature: str, why_not: str) -> None:
        setattr(self, feature, not why_not)
        self.reasons.pop(feature, None)
        if why_not:
            self.reasons[feature] = why_not

    def pattern(self) -> str:
        """The last parts of the name, without numbers."""
        parts = _OWN_SCOPE.sub("", traced_name(self.layer).rstrip("/")).split("/")
        return re.sub(r"[_.]+\d+", "", "/".join(parts[-2:]))


def merged(rows: list[Row]) -> list[Row]:
    """A GELU that ran in one graph gets no row for another in which it was only traced."""
    ran = {(row.pattern(), row.form, row.dtype) for row in rows if row.ran != "not run"}
    groups: dict[str, tuple[Row, set[str]]] = {}
    for row in rows:
        if row.ran == "not run" and (row.pattern(), row.form, row.dtype) in ran:
            continue
        shared = dataclasses.replace(
            row, layer=row.pattern(), reasons=dict(sorted(row.reasons.items()))
        )
        groups.setdefault(repr(shared), (shared, set()))[1].add(traced_name(row.layer))
    return [dataclasses.replace(row, count=len(names)) for row, names in groups.values()]


def text(rows: list[Row]) -> str:
    if not rows:
        return (
            "tf_gelu saw no GELU. It cannot see stock GELU in eager code, or a function that had "
            "already run."
        )
    notes: dict[str, int] = {}

    def cell(row: Row, column: str, value: str) -> str:
        reason = row.reasons.get(column)
        return f"{value} ({notes.setdefault(reason, len(notes) + 1)})" if reason else value

    def feature(row: Row, name: str) -> str:
        return cell(row, name, {True: "yes", False: "no", None: "-"}[getattr(row, name)])

    lines = [["layer", "count", "form", "type", "ran", "bias fused", "gate fused", "recomputed"]]
    for row in rows:
        facts = [row.layer, str(row.count), _FORMS.get(row.form, row.form), row.dtype]
        lines.append([*facts, cell(row, "ran", row.ran), *(feature(row, f) for f in FEATURES)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join([*table, *(f"({n}) {r[0].upper()}{r[1:]}." for r, n in notes.items())])
