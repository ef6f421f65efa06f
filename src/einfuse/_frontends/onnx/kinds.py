"""The values of a graph that are not plain tensors. Each is a `Tensor` only so that it can pass between converters."""

from collections.abc import Iterable, Sequence

import onnx

from einfuse._base.dtypes import Array, DType
from einfuse._frontends.boundary import Texts, hashed, stored
from einfuse._frontends.onnx.files import CODED, code_of, name_of
from einfuse._ops.sequences import List
from einfuse._tensor.ir import Constant, Stage, Tensor, indices_of, make_axes

STRING = onnx.TensorProto.STRING


class Coded(Stage):
    """A tensor of the ONNX type `code`, held as integers. `texts` are the model's own strings that it may hold."""

    def __init__(self, held: Tensor, code: int, texts: Iterable[str] = ()) -> None:
        axes = make_axes(held.shape)
        super().__init__(held.name, axes, held[indices_of(axes)])
        self.held, self.code, self.texts = held, code, frozenset(texts)


class Container(Tensor):
    """Has no elements of its own. `type` is ONNX's name for it."""

    def __init__(self, type: str) -> None:
        super().__init__(type, [], DType.BOOL)
        self.type = type


class SequenceValue(Container):
    def __init__(self, items: List) -> None:
        super().__init__(f"seq(tensor({name_of(code_of(items.dtype))}))")
        self.items = items


class OptionalValue(Container):
    """A tensor is held as a list of one, so that none is a list too."""

    def __init__(self, present: Tensor, items: List, is_tensor: bool) -> None:
        sequence = SequenceValue(items).type
        super().__init__(f"optional({sequence[4:-1] if is_tensor else sequence})")
        self.present, self.items, self.is_tensor = present, items, is_tensor


class MapValue(Container):
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(f"map({name_of(element_type(keys))}, {type_of(values)})")
        self.keys, self.values = keys, values


class Rows(Container):
    """A sequence of maps with the same `keys`: one for each row of `values`."""

    def __init__(self, keys: Sequence[int] | Sequence[str], values: Tensor) -> None:
        super().__init__(f"seq(map({'string' if isinstance(keys[0], str) else 'int64'}, float))")
        self.keys, self.values = keys, values


def element_type(x: Tensor) -> int:
    return x.code if isinstance(x, Coded) else code_of(x.dtype)


def type_of(x: Tensor) -> str:
    return x.type if isinstance(x, Container) else f"tensor({name_of(element_type(x))})"


def held(x: Tensor) -> Tensor:
    return x.held if isinstance(x, Coded) else x


def like(y: Tensor, *sources: Tensor) -> Tensor:
    """`y`, whose elements were taken from `sources`, with their type."""
    coded = [x for x in sources if isinstance(x, Coded)]
    return Coded(y, coded[0].code, (text for x in coded for text in x.texts)) if coded else y


def constant(name: str, array: Array) -> Tensor:
    if array.dtype.kind in "OSU":
        texts: Texts = {}
        return Coded(Constant(name, hashed(array, texts)), STRING, texts.values())
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return Coded(Constant(name, stored(array)), code) if code in CODED else Constant(name, array)
