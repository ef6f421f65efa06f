"""`einfuse.generate`, on tiny random models, against a plain NumPy decoder and ONNX Runtime."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import onnx_model, onnx_runtime
from support.language_models import TEMPLATE, TOKENS, TinyModel, gguf

import einfuse
from einfuse._api.generation.sampling import Sampler
from einfuse._api.generation.steps import Steps
from einfuse._api.generation.text import decoder_module
from einfuse._api.generation.vocabulary import vocabulary_of
from einfuse._cli.main import main

TEXT = np.random.default_rng(0).integers(len(TOKENS), size=1100).tolist()
LLAMA = TinyModel(tied=False)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return LLAMA.write(tmp_path_factory.mktemp("llama") / "tiny.GGUF", context=1200)


def check_steps(path, wanted, ends, tolerance):
    steps = Steps(decoder_module(path, 2))
    for start, end in zip([0, *ends], ends, strict=False):
        np.testing.assert_allclose(steps.advance(TEXT[start:end]), wanted[end - 1], 0, tolerance * wanted.std())
    return steps


def greedy(logits, prompt, count):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and (token := int(logits(tokens)[-1].argmax())) != TOKENS.index("</s>"):
        tokens.append(token)
    return tokens[len(prompt) :]


def test_long_prompts_go_in_chunks_and_the_cache_grows_in_place(llama):
    steps = check_steps(llama, LLAMA.logits(TEXT), [1, 2, 511, 512, 513, 1090, 1091, 1093, 1094], 1e-4)
    before = steps._cache
    steps.advance([5])
    assert all(np.shares_memory(before[name], steps._cache[name]) for name in before)


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        (TinyModel("qwen2", ("F16",), heads=(2, 2)), 1e-4),
        (TinyModel("qwen3", ("Q4_0", "Q4_K", "Q6_K"), 256, 256, (4, 1)), 0.1),  # activations are rounded to bytes
    ],
    ids=["qwen2", "qwen3"],
)
def test_other_families_and_types(model, tolerance, tmp_path):
    check_steps(model.write(tmp_path / "m.gguf"), model.logits(TEXT[:40]), [38, 39, 40], tolerance)


def test_a_quantised_model_has_a_half_precision_cache_and_can_be_saved(tmp_path):
    model = TinyModel(kinds=("Q8_0",))
    decoder_module(model.write(tmp_path / "m.gguf"), 2).save(tmp_path / "m.efm")
    steps, wanted = Steps(einfuse.load(tmp_path / "m.efm")), model.logits(TEXT[:601])
    for part, row in ((TEXT[:600], wanted[599]), (TEXT[600:601], wanted[600])):
        np.testing.assert_allclose(steps.advance(part), row, 0, 0.05 * wanted.std())
    assert {cache.dtype.name for cache in steps._cache.values()} == {"float16"}


def test_greedy_text_comes_piece_by_piece(llama):
    generation, tokenizer = einfuse.generate(llama, "Is the café open?", 24), vocabulary_of(llama).tokenizer
    assert tokenizer.decode(generation.prompt_tokens, False) == "<s>user: Is the café open?</s><s>assistant:"
    assert TOKENS.index("Ġthe") in generation.prompt_tokens and generation.prompt_tokens[0] == 0
    first = next(generation)
    assert len(generation.tokens) < 24
    text, wanted = first + "".join(generation), greedy(LLAMA.logits, generation.prompt_tokens, 24)
    assert (generation.tokens, text) == (wanted, tokenizer.decode(wanted))
    assert (
        einfuse.generate(llama, [{"role": "user", "content": "Is the café open?"}]).prompt_tokens
        == generation.prompt_tokens
    )
    assert einfuse.generate(llama.parent, "the", chat=False).prompt_tokens == [TOKENS.index("the")]


def test_it_stops_at_the_end_token_and_at_the_end_of_the_context(llama, tmp_path):
    tokens = greedy(LLAMA.logits, [TOKENS.index("the")], 6)
    generation = einfuse.generate(LLAMA.write(tmp_path / "m.gguf", eos_token_id=tokens[-1]), "the", chat=False)
    list(generation)
    assert generation.tokens == tokens[: tokens.index(tokens[-1])]
    list(generation := einfuse.generate(llama, "a" * 1199, chat=False))
    assert len(generation.tokens) == 2
    with pytest.raises(einfuse.Error, match="1,201 tokens, but the model's context holds 1,200"):
        einfuse.generate(llama, "a" * 1201, chat=False)


def test_a_seed_repeats_a_sample(llama):
    first, again, other = ("".join(einfuse.generate(llama, "Hi", 20, temperature=1.5, seed=n)) for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ((1, None, None), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, None, None), [1, 16, 4, 9]),
        ((None, 2, None), [0, 4, 0, 3]),
        ((None, None, 0.8), [0, 4, 2, 3]),
        ((1, 3, 0.75), [0, 4, 0, 3]),
        ((1e-30, 9, 1e-9), [0, 1, 0, 0]),
        ((None, None, None), [0, 1, 0, 0]),
    ],
)
def test_sampling(options, shares):
    sampler, logits, shares = (
        Sampler(*options, seed=0),
        np.log(np.float32([1, 4, 2, 3])),
        np.divide(shares, sum(shares)),
    )
    counts = np.bincount([sampler.pick(logits) for _ in range(3000)], minlength=4)
    np.testing.assert_allclose(counts / 3000, shares, atol=0.03)
    assert not counts[shares == 0].any()


@pytest.mark.parametrize(
    ("prompt", "options", "reason"),
    [
        ("a", {"max_new_tokens": -1}, "max_new_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": 0}, "top_k"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("", {"chat": False}, "no tokens"),
        ("\ud800", {}, "Unicode"),
        (["a"], {}, "list of messages"),
    ],
)
def test_bad_arguments(llama, prompt, options, reason):
    with pytest.raises(einfuse.Error, match=reason):
        einfuse.generate(llama, prompt, **options)


def test_bad_files(llama, tmp_path):
    lacking = TinyModel()
    del lacking.stored["blk.0.ffn_up.weight"]
    for name, content in {"cut": llama.read_bytes()[:-999], "head": llama.read_bytes()[:900], "empty": b""}.items():
        (tmp_path / f"{name}.gguf").write_bytes(content)
    reasons = {
        TinyModel("mamba").write(tmp_path / "mamba.gguf"): "architecture 'mamba'; those supported are llama",
        lacking.write(tmp_path / "lacking.gguf"): "no tensor blk.0.ffn_up.weight",
        LLAMA.write(tmp_path / "pre.gguf", pre="other"): "pre-tokenizer 'other'",
        **{tmp_path / f"{name}.gguf": "not a whole GGUF file" for name in ("cut", "head", "empty")},
        tmp_path / "absent": "there is no file",
        tmp_path: "several models",
    }
    for path, reason in reasons.items():
        with pytest.raises(einfuse.Error, match=reason):
            einfuse.generate(path, "a")


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a", "ab", "▁b"]
    given = {"model": "llama", "tokens": tokens, "scores": [0.0] * 262 + [-2.0, -1.0, -3.0], "bos_token_id": 1}
    vocabulary = vocabulary_of(LLAMA.write(tmp_path / "m.gguf", token_type=[2, 3, 3] + [6] * 256 + [1] * 6, **given))
    numbers = vocabulary.encode("ab bé", is_chat=False)
    assert [tokens[n] for n in numbers] == ["<s>", "▁", "ab", "▁b", "<0xC3>", "<0xA9>"]
    assert vocabulary.tokenizer.decode(numbers) == "ab bé"


def write_tokenizer(folder, llama, **config):
    vocabulary_of(llama).tokenizer.save(str(folder / "tokenizer.json"))
    options = json.dumps({"chat_template": TEMPLATE, "eos_token": {"content": "</s>"}})
    (folder / "tokenizer_config.json").write_text(options, "utf-8-sig")
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_checkpoint_in_shards(llama, tmp_path, dtype):
    from safetensors.numpy import save_file

    model, names = TinyModel("qwen2", ("F16",), heads=(2, 2)), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 1)
    narrow = {name: array.astype(dtype) for name, (array, _) in model.stored.items()}
    model.stored = {name: (array.astype(np.float32), "F32") for name, array in narrow.items()}
    parts = ["input_layernorm", "post_attention_layernorm", *(f"self_attn.{x}_proj" for x in "qkvo")]
    parts += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    keys = ["model.embed_tokens", "model.norm", *(f"model.layers.0.{part}" for part in parts)]
    for kind in ("weight", "bias"):
        found = {f"{key}.{kind}": narrow.get(f"{names.get_name(key)}.{kind}") for key in keys}
        save_file({key: x for key, x in found.items() if x is not None}, tmp_path / f"{kind}.safetensors")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64, "rms_norm_eps": 1e-5}
    write_tokenizer(tmp_path, llama, model_type="qwen2", rope_parameters={"rope_theta": 1000}, **sizes)
    list(generation := einfuse.generate(tmp_path, "Hello", 8))
    assert generation.tokens == greedy(model.logits, generation.prompt_tokens, 8)
    write_tokenizer(tmp_path, llama, model_type="gemma")
    with pytest.raises(einfuse.Error, match="architecture 'gemma'"):
        einfuse.generate(tmp_path, "Hello")


def exported_decoder():
    """As ONNX Runtime's model builder writes one."""
    random, keys, values = np.random.default_rng(0), '"past_key_values.0.key"', '"past_key_values.0.value"'
    shapes = {"table": (len(TOKENS), 64), "wk": (64, 32), "wv": (64, 32), "head": (64, len(TOKENS))}
    model = onnx_model(
        f"""(int64[b,s] input_ids, int64[b,total] attention_mask, float[b,2,p,d] {keys}, float[b,2,p,d] {values})
        => (float[b,s,261] logits, float[b,2,total,16] "present.0.key", float[b,2,total,16] "present.0.value")
        <int64[1] axis = {{1}}, int64 one = {{1}}> {{
        x = Gather(table, input_ids) k = MatMul(x, wk) v = MatMul(x, wv)
        seen = ReduceSum<keepdims=0>(attention_mask, axis) last = Sub(seen, one) lasts = Cast<to=6>(last)
        shape = Shape(attention_mask) length = Gather(shape, one) total = Cast<to=6>(length)
        y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
            <num_heads=4, kv_num_heads=2, do_rotary=1>(x, k, v, {keys}, {values}, lasts, total, cos, sin)
        logits = MatMul(y, head) }}""",
        **{name: random.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()},
        **{f.__name__: f(np.float32(np.arange(2048)[:, None] * 0.5 ** np.arange(8))) for f in (np.cos, np.sin)},
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def first_feeds(tokens):
    empty = np.empty((len(tokens), 2, 0, 16), np.float32)
    feeds = {"input_ids": np.array(tokens), "attention_mask": np.ones_like(tokens)}
    return feeds | {"past_key_values.0.key": empty, "past_key_values.0.value": empty}


def test_an_exported_decoder_in_a_folder_below_its_tokenizer(llama, tmp_path):
    (tmp_path / "onnx").mkdir()
    onnx.save(exported_decoder(), path := tmp_path / "onnx/model.onnx")
    write_tokenizer(tmp_path, llama)
    judge = onnx_runtime(exported_decoder())
    steps = check_steps(path, judge(first_feeds([TEXT]))["logits"][0], [1, 2, 1098, 1099, 1100], 1e-4)
    assert len(steps._module._compiled().program.state) == 2
    list(generation := einfuse.generate(tmp_path, "Hello", 8))
    assert generation.tokens == greedy(lambda x: judge(first_feeds([x]))["logits"][0], generation.prompt_tokens, 8)


def test_a_session_grows_the_caches_that_are_fed_back(monkeypatch):
    monkeypatch.setattr("einfuse._api.onnxruntime.compiled._SMALLEST_GROWN", 0)
    session, judge = einfuse.InferenceSession(exported_decoder().SerializeToString()), onnx_runtime(exported_decoder())
    feeds = first_feeds([TEXT[:80], TEXT[80:160]])
    for step in range(4):
        results = session.run(None, feeds)
        wanted = judge({name: np.ascontiguousarray(x) for name, x in feeds.items()}).values()
        for result, x in zip(results, wanted, strict=True):
            np.testing.assert_allclose(result, x, atol=1e-4)
        assert np.shares_memory(results[1], feeds["past_key_values.0.key"]) == (step in (1, 2))
        mask = np.ones((2, 81 + step), np.int64)
        feeds = dict(zip(feeds, (np.array([[7], [step]]), mask, *results[1:]), strict=True))
        if step == 2:  # an entry that is shorter writes over what is cached, and so takes a copy
            mask[0, -2:], results[1][0, :, -2:], results[2][0, :, -2:] = 0, 0, 0


def test_the_command_prints_the_answer_and_then_its_speed(llama, capsys):
    with pytest.raises(SystemExit) as end:
        main(["generate", str(llama), "Hello", "--max-new-tokens", "30"])
    out, error = capsys.readouterr()
    assert not end.value.code and error.endswith(" tokens/s\n") and "answer: 30 tokens" in error
    shown = (
        c if (c >= " " and not "\x7f" <= c < "\xa0") or c in "\n\t" else ascii(c)[1:-1]
        for c in "".join(einfuse.generate(llama, "Hello", 30))
    )
    assert out == "".join(shown) + "\n"
