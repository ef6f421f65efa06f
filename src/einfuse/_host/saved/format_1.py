"""Translates the description of format 1 into that of format 2. docs/saved-format.md says how they differ."""

import zlib
from dataclasses import replace

from einfuse._base.machine_code import object_code
from einfuse._host.ir import HostProgram
from einfuse._host.saved.encode import Json
from einfuse._runtime.plan import Code
from einfuse._target.host import lacking, processor_for
from einfuse._target.systems import HOST


def upgraded(description: Json) -> Json:
    values, plans = description["values"], description["plans"]
    for plan in plans:
        extents = (values[extent] for port in plan["inputs"] for extent in port["shape"])
        plan["sizes"] = list(dict.fromkeys(entry[1] for entry in extents if entry[0] == "size"))
    if "host" in description:
        _drop_carriers(description["host"]["main"], plans)
    else:
        feeds, results = len(plans[0]["inputs"]), len(plans[0]["outputs"])
        launch = {"step": "launch", "plan": 0, "operands": range(feeds), "results": range(feeds, feeds + results)}
        description["host"] = plans[0] | {"main": {"steps": [launch], "results": launch["results"]}}
    description["host"] |= {"state": [], "overridable": []}
    return {"variants": [description | {"all_cores": False}]}


def portable(program: HostProgram) -> HostProgram:
    """Its objects were for Linux alone, so another system compiles their sources again."""
    if HOST == "linux" or lacking(target := processor_for(program.target)):
        return program

    def again(code: Code) -> Code:
        return replace(code, binary=object_code(zlib.decompress(code.source).decode(), target.triple, target.cpu))

    return replace(program, plans=tuple(replace(plan, codes=tuple(map(again, plan.codes))) for plan in program.plans))


def _drop_carriers(block: Json, plans: list[Json]) -> None:
    """A plan's last inputs were empty arrays, whose shapes carried sizes. No kernel reads them."""
    for step in block["steps"]:
        for key in {"then", "else", "body"}.intersection(step):
            _drop_carriers(step[key], plans)
        if step["step"] == "launch":
            plan, kept = plans[step["plan"]], len(step["operands"])
            del plan["inputs"][kept:]
            for call in plan["calls"]:
                call["slots"] = [slot if slot < kept else slot - len(step["sizes"]) for slot in call["slots"]]
