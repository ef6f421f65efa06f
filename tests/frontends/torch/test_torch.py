"""`torch.compile` with einfuse, against eager mode: whole models, sizes, memory, changing weights and falling back."""

import copy
import ctypes
import gc
import subprocess
import sys
import weakref
from importlib import metadata

import numpy as np
import pytest
import xxhash

import einfuse
from einfuse._api.module import Module
from einfuse._build import cache

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error::einfuse.FallbackWarning")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def modules(monkeypatch):
    """Every module that is compiled, or loaded from the cache."""
    made, init = [], Module.__init__
    monkeypatch.setattr(Module, "__init__", lambda self, *args: (made.append(self), init(self, *args))[1])
    return made


def compiled(function, **options):
    from einfuse._api.torch.backend import backend

    return torch.compile(function, backend=backend, fullgraph=True, **options)


def check(function, *calls, **options):
    """Results, their strides, and what is left in the arguments."""
    ours = compiled(copy.deepcopy(function), **options)
    for args in calls:
        copies = copy.deepcopy(args)
        wanted = function(*copies)
        torch.testing.assert_close(ours(*args), wanted, rtol=1e-4, atol=1e-4, check_stride=True)
        torch.testing.assert_close(args, copies)


def test_the_entry_point_names_the_back_end():
    if not metadata.entry_points(group="torch_dynamo_backends", name="einfuse"):
        pytest.skip("einfuse is not installed")
    assert torch.compile(lambda x: x * 2, backend="einfuse")(torch.ones(2)).tolist() == [2, 2]


def test_importing_einfuse_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, einfuse; assert 'torch' not in sys.modules"], check=True)


def test_a_convolutional_network_at_any_size(modules):
    norm = nn.BatchNorm2d(8)
    norm(torch.randn(4, 8, 3, 3) * 3 + 1)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 3)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), norm, nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1), *head)
    check(model.eval(), [torch.randn(2, 3, 17, 20)], [torch.randn(5, 3, 24, 13)], dynamic=True)
    assert len(modules) == 1


def test_a_transformer_at_any_size(modules):
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True).eval()

    def encode(x, lengths):
        return layer(x, src_key_padding_mask=torch.arange(x.shape[1]) >= lengths[:, None])

    calls = [(torch.randn(b, n, 16), torch.randint(1, n, [b])) for b, n in ((3, 5), (4, 19))]
    check(encode, *calls, dynamic=True)
    assert len(modules) == 1


def test_integers_and_floats_as_arguments():
    def shifted(x, n, scale):
        return x[1:] * scale + n, x.shape[0] * n, x.new_ones(x.shape[0] // 2) / x.shape[0] ** 0.5

    calls = [(torch.randn(size), n, scale) for size, n, scale in ((4, 3, 0.5), (9, -7, 2.5), (6, 12, -1.0))]
    check(shifted, *calls, dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_arguments_of_any_strides_are_not_copied(dynamic, monkeypatch):
    addresses, call = set(), Module._chosen
    monkeypatch.setattr(Module, "_chosen", lambda m, xs: addresses.update(x.ctypes.data for x in xs) or call(m, xs))
    views = [torch.randn(6, 4).T, torch.randn(9, 20)[1::2, 2:8], torch.randn(6).expand(4, 6)]

    def combine(a, b, c):
        return a * 2, b @ c.T

    torch.testing.assert_close(compiled(combine, dynamic=dynamic)(*views), combine(*views), check_stride=True)
    assert addresses >= {view.data_ptr() for view in views}
    assert all(view.untyped_storage().resizable() for view in views)


def test_results_share_memory_as_in_eager_mode():
    def views(x):
        y = x + 1
        return y, y.T[1], x[0], x.clone(), x + 1

    y, row, first, clone, twin = compiled(views)(x := torch.zeros(2, 3))
    y += 1
    x += 5
    assert (row.tolist(), first.tolist(), clone.sum(), twin.sum()) == ([2, 2], [5, 5, 5], 0, 6)


def test_writes_to_arguments_and_buffers(modules):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("history", torch.zeros(3, 2))

        def forward(self, x, step):
            x[1:].mul_(2)
            self.history.index_copy_(0, step, x[None])
            return self.history.sum(0)

    check(Counter(), *([torch.randn(2), torch.tensor([step])] for step in range(3)))
    assert len(modules) == 1


def test_each_instance_of_a_class_has_its_own_weights(modules):
    models, x = [nn.Linear(4, 4) for _ in range(4)], torch.randn(2, 4)
    for model in models * 2:
        torch.testing.assert_close(compiled(model)(x), model(x))
    assert [len(module._feeds) for module in modules] == [1] * 4


CHANGES = {
    "in place": lambda model: model.weight.mul_(2),
    "through data": lambda model: model.weight.data[1, 2].add_(1),
    "through numpy": lambda model: model.weight.detach().numpy().__iadd__(1),
    "new data": lambda model: setattr(model.weight, "data", torch.randn(4, 4)),
    "new parameter": lambda model: setattr(model, "weight", nn.Parameter(torch.randn(4, 4))),
    "loaded": lambda model: model.load_state_dict(nn.Linear(4, 4).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changed_weights_are_seen_and_soon_cause_no_compiling(change, modules):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    ours = compiled(model)
    for _ in range(5):
        torch.testing.assert_close([ours(x), ours(x)], [model(x)] * 2)
        change(model)
    assert len(modules) == 3


@pytest.mark.parametrize("memory", ["own", "array", "shared", "checkpoint", "exported later"])
def test_writes_through_an_older_alias_are_seen(memory, tmp_path):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    if memory == "checkpoint":
        torch.save(model.state_dict(), tmp_path / "weights.pt")
        model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    ours, alias = compiled(model), model.weight.data
    if memory == "array":
        model.weight.data = torch.from_numpy(alias := np.ones((4, 4), np.float32))
    elif memory == "shared":
        alias = np.from_dlpack(model.share_memory().weight.detach())
    elif memory == "exported later":
        ours(x)
        alias = np.from_dlpack(alias)
    ours(x)
    alias[0, 0] += 1
    torch.testing.assert_close(ours(x), model(x))


@pytest.mark.parametrize("width", [4, 256])
def test_writes_through_an_earlier_pointer_are_seen(width):
    model, x = nn.Linear(width, width), torch.ones(2, width)
    ours, elements = compiled(model), (ctypes.c_float * width**2).from_address(model.weight.data_ptr())
    for place in (0, width**2 // 2, -1):
        ours(x)
        elements[place] += 1
        torch.testing.assert_close(ours(x), model(x))


def test_unchanged_pages_are_not_read_again(monkeypatch):
    from einfuse._api.torch import contents

    if contents._pages._watch is None:
        pytest.skip("the system cannot tell which pages were written")
    model, x, sizes, digest = nn.Linear(256, 256), torch.randn(2, 256), [], xxhash.xxh3_128_intdigest
    ours = compiled(model)
    wanted = ours(x)
    monkeypatch.setattr(xxhash, "xxh3_128_intdigest", lambda data: sizes.append(len(data)) or digest(data))
    assert torch.equal(ours(x), wanted)
    assert sum(sizes) < model.weight.nbytes / 8


def test_a_parameter_survives_offloading():
    model, x = nn.Linear(64, 64), torch.ones(3, 64)
    ours = compiled(model)
    ours(x)
    model.bias.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        ours(x)
    model.bias.untyped_storage().resize_(256)
    model.bias.fill_(3)
    torch.testing.assert_close(ours(x), model(x))


def test_results_can_be_resized():
    assert compiled(lambda x: x * 2)(torch.ones(4)).resize_(100)[:4].tolist() == [2] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_numbers_beside_narrow_tensors_are_rounded_as_in_eager_mode(dtype):
    def arithmetic(x, single):
        return x - 2.3, x + single, 2.3 - x, x * 2.3, x / 2.3, x % 2.3, x == 2.3, x.clamp(max=2.3), x * single

    args = torch.tensor([2.3, 2.25, 4.0, -7.1, 4.6], dtype=dtype), torch.tensor(-2.3)
    torch.testing.assert_close(compiled(arithmetic)(*args), arithmetic(*args), rtol=0, atol=0)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, lambda a, b: a.div(b, rounding_mode="trunc")])
def test_integer_division_by_zero_raises(divide):
    ours, a, b = compiled(lambda a, b: divide(a, b)), torch.tensor([7, -3, 4]), torch.tensor([2, 2, 1])
    assert torch.equal(ours(a, b), divide(a, b))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        ours(a, b - 1)


def test_logarithms_are_exact_at_powers():
    results = compiled(lambda x, y: (x.log2(), y.log10()))(2.0 ** torch.arange(-30, 31), 10.0 ** torch.arange(11))
    assert [x.tolist() for x in results] == [list(range(-30, 31)), list(range(11))]


def test_a_change_is_seen_by_every_graph():
    model, calls = nn.Linear(4, 4), [torch.randn(2, 4), torch.randn(3, 4)]
    ours = compiled(model, dynamic=False)
    for _ in range(2):
        torch.testing.assert_close(list(map(ours, calls)), list(map(model, calls)))
        model.weight.data.neg_()


def test_weights_that_come_to_rest_are_packed_again(modules, monkeypatch):
    monkeypatch.setattr("einfuse._api.torch.runner.time.perf_counter", iter(range(10**6)).__next__)
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    ours = compiled(model)
    for step in range(12):
        model.weight.add_(step < 4)
        torch.testing.assert_close(ours(x), model(x))
    assert [len(module._feeds) for module in modules] == [1, 1, 2, 1]


def test_weights_are_not_kept_alive():
    model = nn.Linear(4, 4)
    compiled(model)(torch.randn(2, 4))
    storage = weakref.ref(model.weight.untyped_storage())
    model.weight.data = torch.zeros(4, 4)
    gc.collect()
    assert storage() is None


def test_the_cache_serves_the_same_graph_with_the_same_weights(monkeypatch):
    stored, store = [], cache.store
    monkeypatch.setattr(cache, "store", lambda *args: stored.append(store(*args)))
    first, second, x = nn.Linear(3, 5), nn.Linear(3, 5), torch.randn(2, 3)
    for model, slope in ((first, 0.1), (copy.deepcopy(first), 0.1), (second, 0.1), (first, 0.2)):
        torch._dynamo.reset()
        check(nn.Sequential(model, nn.LeakyReLU(slope)), [x])
    assert len(stored) == 3


def test_unsupported_operators_run_in_pytorch_with_one_warning(modules):
    def mixed(x):
        y = (x * x + 1).T
        return torch.lgamma(y)[1:] + y[:-1].digamma().lgamma()

    with pytest.warns(einfuse.FallbackWarning, match="aten.lgamma.default, aten.digamma.default$") as caught:
        check(mixed, [torch.randn(3, 4)], [torch.randn(6, 5)], dynamic=True)
    assert (len(caught), len(modules)) == (1, 2)


def test_sizes_that_come_from_data():
    with pytest.warns(einfuse.FallbackWarning, match="nonzero"):
        check(
            lambda x: (x.nonzero() * 2).sum(1) + x.sum().item(), [torch.tensor([0, 1, 0, 5])], [torch.zeros(4).long()]
        )


def test_random_numbers_are_those_of_eager_mode():
    def noisy(x):
        torch.manual_seed(1)
        return x + torch.randn(3)

    with pytest.warns(einfuse.FallbackWarning, match="randn"):
        ours = compiled(lambda x: x + torch.randn(3))
        torch.manual_seed(1)
        torch.testing.assert_close(ours(torch.ones(3)), noisy(torch.ones(3)))


def test_a_call_that_needs_gradients_runs_in_pytorch(modules):
    model, x = nn.Linear(2, 1), torch.ones(3, 2)
    ours = compiled(model)
    with torch.enable_grad(), pytest.warns(einfuse.FallbackWarning, match="gradients") as caught:
        (ours(x) + ours(x)).sum().backward()
    assert (model.weight.grad.tolist(), len(caught), modules) == ([[6, 6]], 1, [])
    with torch.inference_mode():
        torch.testing.assert_close(ours(x), model(x))
    assert len(modules) == 1


@pytest.mark.parametrize("index", [-1, 3])
def test_a_bad_index_raises_what_eager_mode_does(index):
    with pytest.raises(IndexError):
        compiled(nn.Embedding(3, 2))(torch.tensor([index]))


def test_options(modules):
    check(torch.neg, [torch.ones(2, dtype=torch.bfloat16)], options={"threads": 3})
    assert modules[0]._executable.program.threads == 3
    with pytest.raises(Exception, match="the options are 'threads' and 'target'"):
        compiled(torch.abs, options={"max_autotune": True})(torch.ones(2))
