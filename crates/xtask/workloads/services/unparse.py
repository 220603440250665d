"""Parses and prints the standard library's own modules, until it is killed."""

import ast
import itertools
import pathlib

print("ready", flush=True)
for path in itertools.cycle(sorted(pathlib.Path(ast.__file__).parent.glob("*.py"))):
    ast.unparse(ast.parse(path.read_bytes()))
