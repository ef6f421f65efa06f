"""ATen's operators against eager mode. The tensor interpreter runs them, so that many can be afforded."""

import pytest

from einfuse._tensor.interpreter import interpret

torch = pytest.importorskip("torch")
F = torch.nn.functional


def interpreted(piece, weights):
    program, feeding = piece.program({}), piece.feeding([])

    def run(*args):
        feeds = {tensor.name: array for tensor, array in zip(program.inputs, feeding(args), strict=True)}
        found = list(interpret(program, feeds).values())
        results, arrays = piece.blank_results([x.shape for x in found])
        for array, x in zip(arrays, found, strict=True):
            array[...] = x
        return results

    return run


def check(function, *args, tracing="fake"):
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses.functional_tensor import dispatch_functionalize
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._pytree import tree_leaves

    from einfuse._frontends.torch.decompositions import decompositions
    from einfuse._frontends.torch.partition import partition

    def results(*args):
        return tree_leaves(list(function(*args)))

    with enable_python_dispatcher():
        graph = make_fx(dispatch_functionalize(results), decompositions(), tracing, True)(*args)
    rest, refusals = partition(graph, set(), interpreted)
    assert refusals == []
    torch.testing.assert_close(rest(*args), results(*args), rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def each(names, *args):
    return [(getattr(torch, name, None) or getattr(F, name))(*args) for name in names.split()]


SPECIAL = torch.tensor([-torch.inf, -7.5, -2.5, -1, -0.3, -0.0, 0, 0.5, 1, 1.5, 4, torch.inf, torch.nan])


def test_functions_of_one_element():
    def unary(x):
        yield each(
            "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor log log10 log1p", x
        )
        yield each("log2 neg reciprocal round rsqrt sigmoid sign signbit sin sinh sqrt tan tanh trunc isnan isinf", x)
        yield each("relu relu6 elu selu hardsigmoid hardswish leaky_relu silu mish softplus logical_not", x)
        yield (
            F.gelu(x[1:-2]),
            F.gelu(x[1:-2], approximate="tanh"),
            x.clamp(min=0.2),
            x.clamp(1, -1),
            x**0.5,
            x**-2,
            2**x,
        )
        yield (x * 7).round(decimals=1), x[1:-2].long().sqrt(), x.bool(), x.view(torch.int32), x.erfc().log()

    check(unary, SPECIAL)


def test_functions_of_two_elements_promote_their_types():
    def binary(a, b, i, j):
        for pair in ((a, b), (i, j), (i, b), (a.double(), j), (i.to(torch.int8), j[0])):
            yield each("add sub mul div floor_divide fmod remainder maximum fmin atan2 eq ne lt le gt ge", *pair)
            yield torch.div(*pair, rounding_mode="trunc")
        yield each("bitwise_and bitwise_xor logical_or", i, j), i << 2, i >> 1, i ** j.abs(), i > 0.5, i * 0.5
        yield (
            (i > 0) + (j > 0),
            (i > 0) * (j > 0),
            torch.add(a, b, alpha=2),
            torch.where(a > 0, i[0], b),
            a.half() * 1e-8,
        )

    check(binary, SPECIAL[:, None], SPECIAL[1:5], torch.arange(-5, 6)[:, None].int(), torch.tensor([-4, -1, 2, 3]))


def test_moves():
    def moves(x):
        n, y = x.shape[0], x * 1
        yield x[-1, 1:], x[-2:, ::2, n - 2 :], x.unbind(1), x.split([1, 3], 1), x.diagonal(1, 2, 0), x.unfold(2, 3, 2)
        yield x.transpose(0, 2).reshape(-1, n), x[:, :1].expand(2, -1, 3, -1), x.repeat(2, 1, 2, 1), x.flip(0, -1)
        yield torch.cat([x, x[:, :1].long(), x.new_ones(0)], 1), x.roll(2, 2), x.tril(1), x.triu(-1)
        yield [F.pad(x, (2, -1), mode) for mode in ("constant", "reflect", "replicate")]
        yield torch.arange(1, n * 3, 2), torch.arange(0.5, 3, 0.75), torch.full([n], 2.5), torch.eye(n)
        yield y.as_strided([2, 3], [5, 2], 1).clone()
        y[1, ::2], y[:, :, -1] = 7, x[:, :, 0]
        y.diagonal(-1, 1, 2).neg_()
        yield y

    check(
        lambda x: [t + 0 for t in torch.utils._pytree.tree_leaves(list(moves(x)))],
        torch.randn(3, 4, 6),
        tracing="symbolic",
    )


def test_lookups():
    def lookups(x, i):
        yield x[i - 3], x[:, i], x[i, :, i[0]], x[:, i, i], x.gather(2, i[None]), x.index_select(1, i[0])
        yield (
            F.embedding(i, x[0]),
            x[0].scatter(1, i, 2.5),
            x[0].scatter_add(0, i, x[1]),
            x.index_add(1, i[0], x[:, :3]),
        )
        for reduce in ("sum", "prod", "mean", "amax"):
            yield [x[0].scatter_reduce(0, i, x[1], reduce, include_self=own) for own in (False, True)]
        yield (
            x.index_put([i, i[0]], x[0, 0], True),
            x.index_put([x[..., 0] > 0], x[0, 0, 0]),
            x.masked_scatter(x > 0, -x),
        )
        yield [F.embedding_bag(i.flatten(), x[0], i.new_tensor([0, 2, 2]), mode=m) for m in ("sum", "mean", "max")]
        yield torch.bucketize(i, torch.arange(3)), torch.searchsorted(x.abs().cumsum(2), x, right=True)

    check(lookups, torch.randn(3, 4, 5), torch.randint(3, [2, 3]))


def test_reductions():
    def reductions(x):
        yield each("sum prod mean max min argmax var any", x), each("amax logsumexp std", x, [0, -1])
        yield each("max min argmin cumsum cumprod softmax log_softmax", x, 1), (x > 0).sum(0), (x > -1).all(2, True)
        yield (
            torch.var_mean(x, 1, correction=0),
            x.norm(3, 1),
            x[0, 0, 0].sum(0),
            [torch.cdist(x, -x, p) for p in (1, 2)],
        )

    check(reductions, torch.randn(3, 4, 5))


def test_layers():
    def layers(x, w, mask):
        yield F.linear(x, w, w[0]), x @ x.mT, torch.baddbmm(x[0, 0, :, :1], x[0], x[1].mT, beta=2, alpha=0.5)
        yield F.layer_norm(x, [6], w[0], w[1]), F.layer_norm(x, [5, 6]), F.rms_norm(x, [6], w[0]), F.group_norm(x, 2)
        yield F.instance_norm(x), F.batch_norm(x, w[0, :4], w[1, :4] ** 2, w[2, :4])
        attend, shared = F.scaled_dot_product_attention, x[:, :2, :3]
        yield attend(x, x, x, mask), attend(x, x, x, mask * 3.0, scale=0.1), attend(x[0], x[0], x[1], mask)
        yield attend(x, shared, shared, is_causal=True, enable_gqa=True)

    check(layers, torch.randn(2, 4, 5, 6), torch.randn(6, 6), torch.ones(5, 5).tril(-1).bool(), tracing="symbolic")


def test_windows():
    def windows(x, w):
        yield F.conv2d(x, w, w[:, 0, 0, 0], (2, 1), 1, (1, 2), 2), F.conv1d(x[0, :, :2], w[:, :, 0], padding="same")
        yield F.conv_transpose2d(x, w, None, 2, 1, (1, 0), 2), F.max_pool2d(x, 3, 2, 1, 1, True, True)
        yield [F.avg_pool2d(x[0], 3, 2, 1, True, *rule) for rule in ([True], [False], [True, 2])]
        yield F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, 3), F.max_pool3d(x, 2)
        yield F.fold(F.unfold(x, 3, 1, 1, 2), x.shape[2:], 3, 1, 1, 2), F.pixel_shuffle(x, 2)
        yield [F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear")]
        yield F.grid_sample(x, w[:2].permute(0, 2, 3, 1), align_corners=False)

    check(windows, torch.randn(2, 4, 7, 8), torch.randn(4, 2, 3, 3))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_attention(norm_first):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 4, 0, "gelu" if norm_first else "relu", 1e-3, True, norm_first)
    weights = {name: torch.randn_like(value) / 2 for name, value in layer.eval().state_dict().items()}
    layer.requires_grad_(False).load_state_dict(weights)

    def attend(x, padding, future):
        yield layer(x), layer(x, future, padding), layer(x, None, padding), layer.self_attn(x, x, x, attn_mask=future)

    with torch.no_grad():
        check(
            attend, torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 1, 1]]).bool(), torch.ones(3, 3).triu(1).bool()
        )
