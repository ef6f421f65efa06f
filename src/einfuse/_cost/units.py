"""The time of a product on a matrix unit."""

from einfuse._cost.cycles import SHARE_OF_PEAK
from einfuse._target.gpu import AnyTarget
from einfuse._target.units import Accumulators, Unit
from einfuse._tensor.contraction import dots_of
from einfuse._tensor.ir import Stage

# Of a unit's rate. Loads from the second-level cache limit tiles, and shuffles limit pairs of rows.
_SHARE_ON_TILES, _SHARE_ON_PAIRS = 0.55, 0.65
_CYCLES_TO_COPY_A_TILE = 50
_CYCLES_TO_STORE_A_VECTOR = 2


def speed_over_vectors(target: AnyTarget, stage: Stage) -> float:
    """How many times as fast as a float32 product its panels are used, if tile registers can take them; else 1."""
    dots = dots_of(stage)
    for unit in target.units:
        if dots and unit.dot == dots[0].name and unit.accumulators is Accumulators.TILES:
            return max(unit.rows * unit.words * unit.rate * _SHARE_ON_TILES / target.fma_rate / len(dots), 1)
    return 1


def unit_cycles(target: AnyTarget, unit: Unit, rows: int, columns: int, words: int, runs: int = 1) -> float:
    """Of `rows` x `columns` sums, each of so many `runs` of neighbouring `words`."""
    width, is_tiled = unit.columns or target.lanes, unit.accumulators is Accumulators.TILES
    share = _SHARE_ON_TILES if is_tiled else _SHARE_ON_PAIRS if unit.rows == 2 else SHARE_OF_PEAK
    if unit.rows == 1 and unit.total.is_float and any(x.accumulators is Accumulators.TILES for x in target.units):
        share /= 2  # such a core multiplies bfloat16 in its vectors no faster than float32
    run = -(-words // unit.words) / unit.rate / share + _CYCLES_TO_COPY_A_TILE * (is_tiled and words % unit.words > 0)
    storing = unit.rows * width / target.lanes * _CYCLES_TO_STORE_A_VECTOR
    return -(-rows // unit.rows) * -(-columns // width) * (runs * run + storing)
