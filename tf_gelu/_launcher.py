"""Runs a script or a module under tf_gelu.patch(), and then says what that did for each GELU."""

# The script may have settings to make before TensorFlow is imported. So this file imports neither
# TensorFlow nor the package, and the command starts it afresh as a script of its own.

import argparse
import atexit
import builtins
import importlib.machinery
import os
import runpy
import sys
import types
from pathlib import Path

import wrapt

# tf_gelu can be imported once TensorFlow has been, and none of these is halfway through its import.
_NEIGHBOURS = ("tensorflow", "keras", "tf_keras", "tf_gelu")


def take_over() -> None:
    """Does not return if this process is `python -m tf_gelu run`."""
    command = sys.orig_argv[: -len(sys.argv) + 1]
    if sys.argv[:2] == ["-m", "run"] and command[-1] in ("tf_gelu", "-mtf_gelu"):
        flags = command[1 : -2 if command[-1] == "tf_gelu" else -1]
        os.execv(sys.executable, [sys.executable, *flags, __file__, *sys.argv[2:]])


def _patch_once_tensorflow_is_imported(with_table: bool) -> None:
    finished = set()

    def after_import(module: types.ModuleType) -> None:
        finished.add(module.__name__)
        if "tensorflow" not in finished or finished < sys.modules.keys() & _NEIGHBOURS:
            return
        if "tf_gelu" not in sys.modules:
            sys.path.append(str(Path(__file__).parents[1]))  # it may be a checkout
            __import__("tf_gelu")  # which calls this function again
            sys.path.pop()
        elif "patched" not in finished:
            finished.add("patched")
            sys.modules["tf_gelu"].patch()
            if with_table:
                explanation = sys.modules["tf_gelu"].explain().__enter__()
                atexit.register(explanation.__exit__)

    for name in _NEIGHBOURS:
        wrapt.register_post_import_hook(after_import, name)


def _main() -> None:
    parser = argparse.ArgumentParser("python -m tf_gelu run", description=__doc__)
    parser.add_argument("--quiet", action="store_true", help="do not print the table")
    parser.add_argument("-m", action="store_true", help="the program is a module, as in python -m")
    parser.add_argument("program", nargs=argparse.PARSER, help="a script, and its arguments")
    options = parser.parse_args()
    sys.argv[:] = options.program
    path = Path(sys.argv[0]).absolute()
    if not options.m and not path.is_file():
        parser.error(f"there is no script {path}")
    if Path(sys.path[0]) == Path(__file__).resolve().parent:  # unless Python was told to add none
        sys.path[0] = os.getcwd() if options.m else str(path.resolve().parent)

    _patch_once_tensorflow_is_imported(with_table=not options.quiet)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if options.m:  # runpy's public functions would put the old `__main__` back too early
        runpy._run_module_as_main(sys.argv[0])  # type: ignore[attr-defined]
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", str(path))
        vars(main).update(__file__=str(path), __cached__=None, __loader__=loader)
        exec(compile(path.read_bytes(), path, "exec"), vars(main))


if __name__ == "__main__":
    _main()
