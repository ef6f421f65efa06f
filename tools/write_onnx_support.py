"""Runs ONNX's node tests, and writes docs/onnx-operators.md from the outcome. Needs the extra `test`."""

import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import onnx
from onnx.backend.test.loader import load_model_tests

ROOT = Path(__file__).resolve().parents[1]
PAGE = """\
# ONNX operators

`python tools/write_onnx_support.py` writes this page from a run of the node tests of onnx {version}.

Of the {total:,} tests, {passed:,} pass ({share:.1%}), and the rest are refused as unsupported.
None gives a wrong value. A test counts for each operator in its graph, unless it is the expansion of a function.

| Operator | Pass | Refused |
|---|---|---|
{rows}
"""


def passing() -> set[str]:
    """The suite fails unless each case is right, or is listed and refused."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-n2",
            "tests/frontends/onnx/test_onnx_nodes.py",
            f"--junitxml={report}",
        ]
        subprocess.run(command, cwd=ROOT, check=True)
        names = [case.attrib["name"] for case in ElementTree.parse(report).iter("testcase")]
    refused = set((ROOT / "tests/frontends/onnx/test_onnx_nodes_refused.txt").read_text().split())
    return {name.partition("[")[2].partition("-")[0] for name in names} - refused


def main() -> None:
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    passed, counts = passing(), defaultdict[str, list[int]](lambda: [0, 0])
    for case in cases:
        column = case.name not in passed
        for operator in {node.op_type for node in case.model.graph.node if "_expanded" not in case.name}:
            counts[operator][column] += 1
    rows = [f"| {name} | {' | '.join(str(count or '') for count in counts[name])} |" for name in sorted(counts)]
    page = PAGE.format(
        version=onnx.__version__,
        total=len(cases),
        passed=len(passed),
        share=len(passed) / len(cases),
        rows="\n".join(rows),
    )
    (ROOT / "docs/onnx-operators.md").write_text(page)


if __name__ == "__main__":
    main()
