"""Parses and prints the standard library's own modules."""

import ast
import pathlib

for path in sorted(pathlib.Path(ast.__file__).parent.glob("*.py")) * 2:
    compile(ast.unparse(ast.parse(path.read_text())), path.name, "exec")
