"""The passes over a program, in order, each with the form that it needs and the form that it leaves."""

from collections.abc import Callable
from dataclasses import dataclass

from einfuse._backends.registry import backend_for
from einfuse._base.dtypes import DType
from einfuse._base.precision import Precision
from einfuse._build.settings import Settings
from einfuse._expr.memo import forget_results
from einfuse._rewrite.align import align_reductions
from einfuse._rewrite.attention import use_online_softmax
from einfuse._rewrite.blocks import use_block_dots
from einfuse._rewrite.compressed import keep_weights_narrow
from einfuse._rewrite.dots import use_dot_products
from einfuse._rewrite.inline import inline_elementwise
from einfuse._rewrite.integers import sum_as_integers
from einfuse._rewrite.operands import privatize_windows, separate_operands
from einfuse._rewrite.ordering import order_products
from einfuse._rewrite.parity import split_by_parity
from einfuse._rewrite.precision import use_bfloat16
from einfuse._rewrite.stacks import stack_reductions
from einfuse._rewrite.views import compose_views
from einfuse._rewrite.winograd import use_winograd
from einfuse._target.gpu import AnyTarget
from einfuse._tensor.ir import Program
from einfuse._tensor.verify import Level, Verifier

_TENSORS_WORTH_FREEING = 1000


@dataclass(frozen=True)
class Pass:
    """One that raises the level is skipped where that level holds already."""

    name: str
    needs: Level
    leaves: Level
    run: Callable[[Program, Settings], Program]
    applies: Callable[[AnyTarget], bool] = lambda _: True


def _has_dot(target: AnyTarget) -> bool:
    return target.dot is not None


def _uses_winograd(target: AnyTarget) -> bool:
    return backend_for(target).uses_winograd


def _separate_operands(program: Program, settings: Settings) -> Program:
    def stays_narrow(dtype: DType) -> bool:
        target = settings.target
        return backend_for(target).reads_halves if dtype.is_half else dtype.bits < 32 and _has_dot(target)

    return separate_operands(program, stays_narrow)


def _use_block_dots(program: Program, settings: Settings) -> Program:
    target = settings.target
    return use_block_dots(program, target.dot or "", target.lanes, settings.precision is Precision.MEDIUM)


def _use_online_softmax(program: Program, settings: Settings) -> Program:
    return use_online_softmax(program, backend_for(settings.target).keys_a_block, settings.tuning.decide)


WRITTEN, NORMAL, INLINED = Level
_INLINE = Pass("inline", NORMAL, INLINED, lambda x, _: inline_elementwise(x))
PASSES = (
    Pass("block dots", WRITTEN, WRITTEN, _use_block_dots, _has_dot),
    Pass("sum as integers", WRITTEN, WRITTEN, lambda x, _: sum_as_integers(x), _has_dot),
    Pass("keep weights narrow", WRITTEN, WRITTEN, lambda x, _: keep_weights_narrow(x)),
    Pass("compose views", WRITTEN, NORMAL, lambda x, _: compose_views(x)),
    _INLINE,
    Pass("online softmax", INLINED, NORMAL, _use_online_softmax),
    Pass("order products", NORMAL, NORMAL, lambda x, to: order_products(x, to.target, to.tuning.decide)),
    Pass("split by parity", NORMAL, NORMAL, lambda x, _: split_by_parity(x)),
    _INLINE,
    Pass("separate operands", INLINED, INLINED, _separate_operands),
    Pass("bfloat16", INLINED, NORMAL, lambda x, to: use_bfloat16(x, to.target, to.precision, to.tuning.decide)),
    Pass("Winograd", NORMAL, NORMAL, lambda x, to: use_winograd(x, to.target, to.tuning.decide), _uses_winograd),
    Pass("dot products", NORMAL, NORMAL, lambda x, to: use_dot_products(x, to.target.dot or ""), _has_dot),
    _INLINE,
    Pass("stack reductions", INLINED, INLINED, lambda x, _: stack_reductions(x)),
    Pass("align reductions", INLINED, INLINED, lambda x, _: align_reductions(x)),
    Pass("privatize windows", INLINED, WRITTEN, lambda x, _: privatize_windows(x)),  # any other would share the copies
)


def rewrite(program: Program, settings: Settings) -> Program:
    """With `EINFUSE_VERIFY` set, as it is in tests, the program is verified as it comes and after each pass."""
    level, verifier = WRITTEN, Verifier(program)
    verifier.check(program, level, "import")
    for step in PASSES:
        if step.applies(settings.target) and not step.needs < step.leaves <= level:
            assert level is WRITTEN if step.needs is WRITTEN else level >= step.needs, step.name
            before, program = program, step.run(program, settings)
            if program is not before or step.needs < step.leaves:
                level = step.leaves
                if len(program.tensors) > _TENSORS_WORTH_FREEING:
                    forget_results()  # which would keep every earlier program alive
                verifier.check(program, level, step.name)
    return program
