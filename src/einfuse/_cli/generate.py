"""`einfuse generate`: a model's answer on stdout as it comes, and then its speed on stderr."""

import sys

from einfuse._api.generation.text import Generation
from einfuse._cli.terminal import counted, plain


def show(generation: Generation) -> None:
    try:
        for text in generation:
            printable = "".join(c if c in "\n\t" or c >= "\xa0" else plain(c) for c in text)  # no terminal controls
            print(printable.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), end="", flush=True)
    finally:
        print()
    prompt, parts = len(generation.prompt_tokens), []
    if generation.prompt_seconds:
        parts.append(f"prompt: {counted(prompt, 'token')}, {prompt / generation.prompt_seconds:.0f} tokens/s")
    rate = f", {generation.steps / generation.seconds:.1f} tokens/s" if generation.steps else ""
    print("; ".join([*parts, f"answer: {counted(len(generation.tokens), 'token')}{rate}"]), file=sys.stderr)
