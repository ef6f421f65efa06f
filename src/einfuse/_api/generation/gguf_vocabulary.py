"""Builds a tokenizer from the tokens, merges and scores in a GGUF file."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from einfuse._api.generation.vocabulary import Vocabulary
from einfuse._base.errors import Error, ProgramError, UnsupportedError
from einfuse._frontends.language.gguf_file import GgufFile

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # types of token
_SPACE = "\u2581"
# Files name one end token, often that of a document, though a chat ends its turns with one of these.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3, _QWEN = ("llama-bpe", "llama3", "llama-v3"), ("qwen2", "deepseek-r1-qwen")
# For each `tokenizer.ggml.pre`: what text is cut by, and whether GPT-2's rule then cuts it further.
_CUTS: dict[str, tuple[str | None, bool]] = {
    "gpt-2": (None, True),
    "smollm": (r"\p{N}", True),
    **dict.fromkeys(_LLAMA_3, (_WORDS % "{1,3}", False)),
    **dict.fromkeys(_QWEN, (_WORDS % "", False)),
}


def gguf_vocabulary(path: Path) -> Vocabulary:
    file = GgufFile(path)
    given = {key.removeprefix("tokenizer.ggml."): value for key, value in file.metadata.items()}
    if (kind := given.get("model")) not in ("gpt2", "llama"):
        raise UnsupportedError(f"{path} has a tokenizer of the kind {kind!r}; those supported are gpt2 and llama")
    try:
        tokens: list[str] = given["tokens"]
        numbers = dict(zip(tokens, range(len(tokens)), strict=True))
        tokenizer = _over_bytes(given, numbers) if kind == "gpt2" else _over_characters(given, numbers)
        typed = [x for x in zip(tokens, given.get("token_type", ()), strict=False) if _UNKNOWN <= x[1] <= _USER_DEFINED]
        tokenizer.add_tokens([AddedToken(x, normalized=False, special=n != _USER_DEFINED) for x, n in typed])
        specials = {f"{x}_token": tokens[given[f"{x}_token_id"]] for x in ("bos", "eos") if f"{x}_token_id" in given}
        if given.get("add_bos_token", kind == "llama" or given.get("pre") in _LLAMA_3) and "bos_token" in specials:
            first = {"id": "first", "ids": [given["bos_token_id"]], "tokens": [specials["bos_token"]]}
            tokenizer.post_processor = processors.TemplateProcessing(single="first $A", special_tokens=[first])
    except Error:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise ProgramError(f"the tokenizer in {path} is damaged: {error!r}") from None
    ends = [*(given.get(f"{x}_token_id") for x in ("eos", "eot", "eom")), *map(numbers.get, _ENDS)]
    template, context = given.get("tokenizer.chat_template"), file.setting("context_length")
    return Vocabulary(tokenizer, template, specials, frozenset(x for x in ends if x is not None), context)


def _over_bytes(given: dict[str, Any], numbers: dict[str, int]) -> Tokenizer:
    if (name := given.get("pre", "gpt-2")) not in _CUTS:
        raise UnsupportedError(f"the pre-tokenizer {name!r} is not supported; those that are: {', '.join(_CUTS)}")
    pattern, is_cut_further = _CUTS[name]
    parts = iter(" ".join(given["merges"]).split(" "))
    merges = list(zip(parts, parts, strict=True))
    tokenizer = Tokenizer(models.BPE(numbers, merges, ignore_merges=name in _LLAMA_3))
    first = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=is_cut_further)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*first, last]), decoders.ByteLevel()
    if name in _QWEN:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _over_characters(given: dict[str, Any], numbers: dict[str, int]) -> Tokenizer:
    """SentencePiece merges first the pair whose token has the best score."""
    best_first = sorted(numbers, key=lambda token: -given["scores"][numbers[token]])
    pairs = ((token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token)))
    merges = [(a, b) for a, b in pairs if a in numbers and b in numbers]
    unknown = given["tokens"][given.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(numbers, merges, unk_token=unknown, byte_fallback=True))
    has_prefix = given.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE * has_prefix), normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(has_prefix))])
    return tokenizer
