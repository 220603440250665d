"""Parses, compares and compresses text with the standard library, for 5 s of CPU time."""
import argparse
import ast
import difflib
import inspect
import time
import zlib

SOURCE = inspect.getsource(argparse)
LINES = SOURCE.splitlines()


def parse():
    ast.dump(ast.parse(SOURCE))


def compare():
    list(difflib.ndiff(LINES[:600], [line.replace("a", "b") for line in LINES[:60]]))


def compress():
    zlib.compress(SOURCE.encode() * 4, 9)


spent = dict.fromkeys([parse, compare, compress], 0.0)
while time.thread_time() < 5:
    for step in spent:
        before = time.thread_time()
        step()
        spent[step] += time.thread_time() - before
with open("truth", "w") as truth:
    print(time.process_time(), *spent.values(), file=truth)
