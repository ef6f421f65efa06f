"""Measures a model if this machine can run it, and lays out the page."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from einfuse._api.module import Kernel
from einfuse._cli import bench, explain, profile
from einfuse._cli.page import arena, graph, roofline
from einfuse._cli.page.markup import add
from einfuse._cli.subject import Report, Subject
from einfuse._cli.terminal import amount, counted, duration
from einfuse._target.host import lacking

_SECONDS = 0.5  # for the whole run, and again for the kernels
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_COLUMNS = ("kernel", "operators", "time", "share", "FMA peak", "operations", "memory")


def page_of(subject: Subject) -> str:
    report, target = subject.report() | explain.describe(subject, None, None), subject.executable.program.target
    if not lacking(target):
        timed = profile.measure(subject, _SECONDS)
        kernels = [kernel | times for kernel, times in zip(report["kernels"], timed["kernels"], strict=True)]
        report |= bench.measure(subject, _SECONDS) | timed | {"kernels": kernels}
        for kernel in kernels:  # the peak drifts between measurements, and the page has one roof
            kernel["share_of_fma_peak"] = kernel["flops"] / max(kernel["seconds"], 1e-9) / report["fma_peak"]
    source = subject.name
    title = "einstein_v2" if "einstein_v2(" in source else Path(source).name

    html = Element("html", lang="en")
    head, body = add(html, "head"), add(html, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", http_equiv="Content-Security-Policy", content=_POLICY)
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", f"{title} - einfuse")
    add(head, "style", resources.files(__package__).joinpath("style.css").read_text("utf-8"))
    _summary(add(body, "header"), title, report)
    if report["kernels"]:
        _sections(body, subject, report)
    return "<!DOCTYPE html>\n" + tostring(html, encoding="unicode", method="html")


def _summary(header: Element, title: str, report: Report) -> None:
    add(header, "h1", title)
    inputs = [f"{name} {feed['dtype']}{list(feed['shape'])}" for name, feed in report["inputs"].items()]
    add(header, "p", ", ".join(inputs))
    figures = {
        "kernels": str(report["kernel_count"]),
        "operations": amount(sum(kernel["flops"] for kernel in report["kernels"]), "FLOP"),
        "arena": amount(report["workspace_bytes"], "B"),
    }
    if "seconds" in report:
        figures[f"a run, on {counted(report['threads'], 'thread')}"] = duration(report["seconds"])
        figures["of the FMA peak"] = f"{report['share_of_fma_peak']:.0%}"
    listing = add(header, "dl")
    for name, figure in figures.items():
        item = add(listing, "div")
        add(item, "dt", name)
        add(item, "dd", figure)


def _sections(body: Element, subject: Subject, report: Report) -> None:
    kernels, is_timed = report["kernels"], "seconds" in report
    weight, weighed = ("seconds", "time") if is_timed else ("flops", "operations")
    side, main = _section(body, "graph", "Fused graph"), add(body, "main")
    parts = list({first: (plan, sized) for first, plan, sized, _ in subject._launches}.values())
    cut = " Tensors that pass a branch, a loop or a size from data are not drawn." * (len(parts) > 1)
    add(side, "p", f"Lines are tensors, which flow downward. Bars show {weighed}.{cut}")
    graph.draw(side, kernels, set(graph.edges(subject)), weight)

    section = _section(main, "roofline", "Roofline")
    if is_timed:
        roofline.draw(section, kernels, report["fma_peak"], report["bandwidth_by_size"])
    else:
        add(section, "p", "Kernels are timed only if they were compiled for this machine's CPU.")
    section = _section(main, "arena", "The largest arena over time" if len(parts) > 1 else "The arena over time")
    arena.draw(section, *max(parts, key=lambda part: part[1].arena_bytes))
    ordered = sorted(kernels, key=lambda kernel: -kernel[weight])
    _kernels(_section(main, "kernels", f"Kernels by {weighed}"), subject, ordered, weight)


def _section(parent: Element, name: str, heading: str) -> Element:
    section = add(parent, "section", id=name)
    add(section, "h2", heading)
    return section


def _kernels(section: Element, subject: Subject, kernels: Sequence[Report], weight: str) -> None:
    heading, calls = add(section, "div", class_="row"), list(subject.launched.values())
    for column in _COLUMNS:
        add(heading, "span", column)
    total, shown = sum(kernel[weight] for kernel in kernels) or 1, dict[int, int]()
    for kernel in kernels:
        number, details = kernel["kernel"], add(section, "details")
        summary, is_timed = add(details, "summary", class_="row"), "seconds" in kernel
        for cell in (
            str(number),
            graph.operators(kernel),
            duration(kernel["seconds"]) if is_timed else "",
            f"{kernel[weight] / total:.1%}",
            f"{kernel['share_of_fma_peak']:.0%}" if is_timed else "",
            amount(kernel["flops"], "FLOP"),
            amount(kernel["bytes"], "B"),
        ):
            add(summary, "span", cell)
        inside = add(details, "div", id=f"kernel-{number}")  # a link to it opens the details around it
        add(inside, "p", ", ".join(kernel["nodes"]))
        add(
            inside,
            "p",
            f"Phase {kernel['phase']}, {counted(kernel['tasks'], 'task')}. Ends because: {kernel['boundary']}",
        )
        for title, text in (("Expression", kernel["stages"]), ("Schedule", kernel["schedule"])):
            add(inside, "h3", title)
            add(inside, "pre", text)
        add(inside, "h3", "Code")
        if (first := shown.setdefault(kernel["code"], number)) == number:
            add(inside, "pre", Kernel(calls[number], subject.executable.program.codes[kernel["code"]]).source)
        else:
            add(add(inside, "p"), "a", f"The same as kernel {first}.", href=f"#kernel-{first}")
