"""Runs an unchanged Python program after convprim.torch.enable()."""

import argparse
import os
import runpy
import sys

from . import enable


def main() -> None:
    parser = argparse.ArgumentParser("python -m convprim.torch", description=__doc__)
    parser.add_argument("--stock-norms", action="store_true", help="leave norms to PyTorch")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    parser.add_argument("program", nargs=argparse.PARSER, help="a script, and its arguments")
    options = parser.parse_args()
    sys.argv = options.program
    program = sys.argv[0]
    enable(norms=not options.stock_norms)
    if options.is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
        return
    if not os.path.exists(program):
        parser.error(f"there is no file {program}")
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
