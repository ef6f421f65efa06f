"""Translates the description of format 1 into that of format 2. docs/saved-format.md says how they differ."""

from einfuse._host.saved.encode import Json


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
    return {"variants": [description]}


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
