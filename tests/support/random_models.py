"""Random small networks, made of the layers that real models have, with channel counts that suit no vector."""

import math
import random

import numpy as np
import onnx
from onnx import helper

CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33, 48, 67)


class RandomModel:
    """Even seeds start from images and odd ones from sequences. `x` is the newest value, and has `c` channels."""

    def __init__(self, seed):
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights, self.is_image = [], [], seed % 2 == 0
        self.x, self.c = "x", self.rng.choice(CHANNELS)
        self.dims = ["n", self.c, "h", "w"] if self.is_image else ["n", "s", self.c]
        outputs = []
        for _ in range(self.rng.randint(1, 5)):
            layers = [self.dense, self.dense, self.attention, self.layer_norm, self.gated, self.activation, self.turn]
            if self.is_image:
                layers = [self.conv] * 4 + [self.pool, self.residual, self.branches, self.bottleneck, self.excite]
                layers += [self.image_norm, self.activation, self.shuffle, self.upsample, self.to_sequence]
            self.rng.choice(layers)()
            outputs += [self.x] * (self.rng.random() < 0.2)
        graph = helper.make_graph(
            self.nodes,
            "random",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.dims)],
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in sorted({*outputs, self.x})],
            self.weights,
        )
        self.model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])

    def feeds(self, smallest=False):
        choices = {"n": (1, 1, 2, 3), "h": (2, 5, 7, 8, 14, 19), "w": (3, 6, 7, 16, 23), "s": (2, 7, 16, 33, 67, 130)}
        shape = [n if isinstance(n, int) else 1 if smallest else self.rng.choice(choices[n]) for n in self.dims]
        return {"x": self.data.standard_normal(shape, np.float32)}

    def op(self, kind, *inputs, **attributes):
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.x = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [self.x], **attributes))
        return self.x

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(onnx.numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def noise(self, *shape, terms=1):
        return self.data.standard_normal(shape) / math.sqrt(terms)

    def activation(self):
        x = self.x
        match self.rng.choice(["Relu", "Relu", "Tanh", "LeakyRelu", "HardSwish", "clip", "swish", "gelu"]):
            case "clip":
                self.op("Clip", x, -1.0, 2.0)
            case "swish":
                self.op("Mul", x, self.op("Sigmoid", x))
            case "gelu":
                self.op("Mul", x, self.op("Add", self.op("Erf", self.op("Div", x, math.sqrt(2))), 1.0))
            case kind:
                self.op(kind, x)

    def conv(self, c=None, same=False, kernel=None, group=None):
        divisors = [g for g in range(2, self.c + 1) if self.c % g == 0 and (c or g) % g == 0] or [1]
        group = group or self.rng.choice([1, 1, 1, divisors[-1], self.rng.choice(divisors)])
        c = c or (self.rng.choice(CHANNELS) if group == 1 else group * self.rng.choice([1, 1, 2, 3]))
        kernel = kernel or self.rng.choice([(1, 1), (1, 1), (3, 3), (3, 3), (3, 3), (5, 5), (1, 7), (3, 1), (2, 2)])
        dilation = self.rng.choice([1, 1, 1, 2])
        strides = [1, 1] if same else self.rng.choice([[1, 1], [1, 1], [2, 2], [1, 2], [3, 2]])
        reach = [(k - 1) * dilation for k in kernel]
        before = [r // 2 if self.rng.random() < 0.8 else self.rng.randint(0, r) for r in reach]
        pads = before + [r - b for r, b in zip(reach, before, strict=True)]
        weight = self.noise(c, self.c // group, *kernel, terms=self.c // group * math.prod(kernel))
        bias = [self.noise(c)] * (self.rng.random() < 0.7)
        self.op("Conv", self.x, weight, *bias, group=group, strides=strides, pads=pads, dilations=[dilation] * 2)
        self.c = c
        if self.rng.random() < 0.5:
            self.activation()

    def pool(self, same=False):
        kind, k = self.rng.choice(["MaxPool", "AveragePool"]), self.rng.choice([2, 3, 3])
        extra = {"count_include_pad": self.rng.randint(0, 1)} if kind == "AveragePool" else {}
        strides, pads = [1 if same else self.rng.randint(1, 2)] * 2, [(k - 1) // 2] * 2 + [k // 2] * 2
        self.op(kind, self.x, kernel_shape=[k, k], strides=strides, pads=pads, **extra)

    def residual(self):
        x, c = self.x, self.c
        self.conv(same=True)
        self.conv(c, same=True)
        self.op("Add", x, self.x)

    def bottleneck(self):
        self.conv(self.c * self.rng.randint(1, 3), kernel=(1, 1), group=1, same=True)
        self.conv(self.c, kernel=(3, 3), group=self.c)
        self.conv(kernel=(1, 1), group=1, same=True)

    def branches(self):
        start, ends = (self.x, self.c), []
        for _ in range(self.rng.randint(2, 3)):
            self.x, self.c = start
            self.rng.choice([self.conv, self.conv, self.pool, lambda same: None])(same=True)
            ends.append((self.x, self.c))
        self.op("Concat", *(x for x, _ in ends), axis=1)
        self.c = sum(c for _, c in ends)

    def excite(self):
        x = self.x
        self.op("GlobalAveragePool", x)
        self.conv(self.c, kernel=(1, 1))
        self.op("Mul", x, self.op("Sigmoid", self.x))

    def image_norm(self):
        scale, bias = self.noise(self.c), self.noise(self.c)
        if self.rng.random() < 0.6:
            self.op("BatchNormalization", self.x, scale, bias, self.noise(self.c), self.noise(self.c) ** 2 + 0.5)
        else:
            self.op("InstanceNormalization", self.x, scale, bias, epsilon=0.1)

    def shuffle(self):
        groups, shape = next((g for g in (3, 2) if self.c % g == 0), 1), self.op("Shape", x := self.x)
        turned = self.op("Transpose", self.op("Reshape", x, [0, groups, self.c // groups, -1]), perm=[0, 2, 1, 3])
        self.op("Reshape", turned, shape)

    def upsample(self):
        if self.rng.random() < 0.5:
            self.op("Resize", self.x, "", [1.0, 1.0, 2.0, 2.0], mode=self.rng.choice(["nearest", "linear"]))
        else:
            c, k = self.rng.choice(CHANNELS[:9]), self.rng.randint(2, 4)
            weight = self.noise(self.c, c, k, k, terms=self.c)
            self.op("ConvTranspose", self.x, weight, strides=[2, 2], pads=[(k - 1) // 2] * 4)
            self.c = c

    def to_sequence(self):
        self.op("Transpose", self.op("Reshape", self.x, [0, self.c, -1]), perm=[0, 2, 1])
        self.is_image = False

    def dense(self, c=None):
        c = c or self.rng.choice([*CHANNELS, 130])
        self.op("MatMul", self.x, self.noise(self.c, c, terms=self.c))
        self.c = c
        return self.op("Add", self.x, self.noise(c)) if self.rng.random() < 0.7 else self.x

    def attention(self):
        x, c, heads, depth = self.x, self.c, self.rng.randint(1, 3), self.rng.choice([1, 4, 7, 16, 32])

        def projected(order):
            self.x, self.c = x, c
            return self.op("Transpose", self.op("Reshape", self.dense(heads * depth), [0, 0, heads, depth]), perm=order)

        scores = self.op("Mul", self.op("MatMul", projected([0, 2, 1, 3]), projected([0, 2, 3, 1])), 0.3 / depth**0.5)
        mixed = self.op("MatMul", self.op("Softmax", scores), projected([0, 2, 1, 3]))
        self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, heads * depth])
        self.op("Add", x, self.dense(c))

    def layer_norm(self):
        self.op("LayerNormalization", self.x, self.noise(self.c), self.noise(self.c), epsilon=0.1)

    def gated(self):
        x, c = self.x, self.c
        gate, wide = self.op("Sigmoid", self.dense()), self.c
        self.x, self.c = x, c
        self.op("Mul", gate, self.dense(wide))
        self.op("Add", x, self.dense(c))

    def turn(self):
        """Work along the sequence, not the channels."""
        x = self.x
        match self.rng.randrange(3):
            case 0:
                self.op("Softmax", x, axis=1)
            case 1:
                self.op("Add", x, self.op(self.rng.choice(["ReduceMean", "ReduceMax"]), x, [1]))
            case 2:
                weight = self.noise(self.c, self.c, 3, terms=self.c)
                self.op("Conv", self.op("Transpose", x, perm=[0, 2, 1]), weight, pads=[2, 0])
                self.op("Transpose", self.x, perm=[0, 2, 1])
