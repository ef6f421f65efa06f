"""Element types by the names that a session gives them."""

from typing import Any

import onnx


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        code = onnx.TensorProto.DataType.Value(ort_type.removeprefix("tensor(").removesuffix(")").upper())
        return onnx.helper.tensor_dtype_to_np_dtype(code).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        return getattr(torch, TypeHelper.ort_type_to_numpy_type(ort_type).__name__)
