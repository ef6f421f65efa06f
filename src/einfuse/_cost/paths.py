"""The cheapest order in which to contract several operands, two at a time."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TypeVar

Label = TypeVar("Label", bound=Hashable)


def best_path(
    operands: Sequence[Collection[Label]], result: Collection[Label], extents: Mapping[Label, int]
) -> list[tuple[int, ...]]:
    """As `numpy.einsum_path` gives it: each step takes operands out of the list, and appends their product."""
    if len(operands) <= 2:
        return [tuple(range(len(operands)))]
    import opt_einsum

    symbols = {label: opt_einsum.get_symbol(place) for place, label in enumerate(extents)}
    used = {label for labels in operands for label in labels}
    terms = [[label for label in extents if label in labels and label in used] for labels in (*operands, result)]
    *inputs, output = ("".join(symbols[label] for label in term) for term in terms)
    shapes = [tuple(max(extents[label], 1) for label in term) for term in terms[:-1]]
    path, _ = opt_einsum.contract_path(f"{','.join(inputs)}->{output}", *shapes, shapes=True)
    return [tuple(sorted(step)) for step in path]
