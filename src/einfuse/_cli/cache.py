"""`einfuse cache`."""

import json
from typing import Annotated

import typer

from einfuse._base.files import cache_folder
from einfuse._build import cache
from einfuse._cli.terminal import amount, counted, plain

app = typer.Typer(help="Inspect or empty the cache of compiled modules.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def info(as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False) -> None:
    """Print where the cache is, and how much it holds."""
    folder, sizes = str(cache_folder()), [status.st_size for status in cache.entries().values()]
    kernels = [status.st_size for status in cache.entries(cache.KERNELS).values()]
    if as_json:
        report = {"folder": folder, "modules": len(sizes), "kernels": len(kernels), "bytes": sum(sizes + kernels)}
        report["most_bytes"] = cache.LARGEST_CACHE
        print(json.dumps(report, indent=2))
    else:
        held, most = amount(sum(sizes + kernels), "B"), amount(cache.LARGEST_CACHE, "B")
        counts = f"{counted(len(sizes), 'module')}, {counted(len(kernels), 'kernel')}"
        print(f"{plain(folder)}: {counts}, {held} of at most {most}.")


@app.command()
def clear() -> None:
    """Remove every compiled module and kernel. Tuning records are not kept here, and other files stay."""
    sizes = cache.clear()
    print(f"Removed {counted(len(sizes), 'file')}, {amount(sum(sizes), 'B')}, from {plain(str(cache_folder()))}.")
