"""`einfuse export`."""

from pathlib import Path

from einfuse._cli.subject import Report, Subject
from einfuse._cli.terminal import amount, plain_lines, print_table
from einfuse._host.export.folder import export
from einfuse._runtime.sizing import bind_sizes


def write(subject: Subject, folder: Path, name: str, system: str) -> Report:
    program = subject.executable.program
    usual = bind_sizes(program.feeds, [array.shape for array in subject.arrays])
    files, lacking = export(folder, name, *subject.module._stored(), usual, system)
    return {"files": {str(path): path.stat().st_size for path in files}, "missing_linkers": lacking}


def show(report: Report) -> None:
    print_table(["file", ">size"], [[path, amount(size, "B")] for path, size in report["files"].items()])
    if lacking := report["missing_linkers"]:
        print(
            plain_lines(f"\nNo shared library was written: no linker was found ({', '.join(lacking)}). CC names one.")
        )
