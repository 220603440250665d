"""Encodes, decodes and sorts some records, as many times as the argument says. 100 take about half a second."""
import json
import sys

RECORDS = [{"number": n, "label": f"item-{n * 7919 % 4001}", "parts": [n, n + 1]} for n in range(3000)]

for _ in range(int(sys.argv[1])):
    sorted(json.loads(json.dumps(RECORDS)), key=lambda record: record["label"])
