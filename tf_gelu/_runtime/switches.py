"""TF_GELU_DISABLE, which switches rewrites off by name. cc/graph/pass.cc reads it too."""

import os

REWRITES = [
    "fuse_bias",
    "fuse_gate",
    "layout_hints",
    "recompute",
    "replace_tags",
    "sink_transposes",
]


def disabled() -> list[str]:
    names = os.getenv("TF_GELU_DISABLE", "").replace(",", " ").split()
    for name in names:
        if name not in REWRITES:
            known = ", ".join(REWRITES)
            raise ValueError(f"TF_GELU_DISABLE names '{name}', but the rewrites are: {known}")
    return names
