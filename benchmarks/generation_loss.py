"""What int8 weights cost the llm backend in accuracy, against its own FP32, on Python's language reference."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

from inferfleet.workers.backends.huggingface.libraries import torch
from inferfleet.workers.backends.llm.model.loading import load_model
from inferfleet.workers.backends.llm.model.runner import Runner
from inferfleet.workers.backends.llm.sequence import Layout, Sequence, TokenSpan

# Each window is read from its start, and its second half is scored, as llama.cpp's llama-perplexity does.
WINDOW, BLOCK = 512, 16
TOPICS = ("execmodel", "objects", "types")


def logprobs(loaded, tokens, step):
    """Predicts each token after the middle of a window. `step` tokens at a time go through the model."""
    blocks, half = list(range(WINDOW // BLOCK)), WINDOW // 2
    runner = Runner(loaded, Layout(BLOCK, loaded.windows, (len(blocks),) * len(loaded.windows)))
    sequence = Sequence(tokens, WINDOW, tables=[blocks] * len(loaded.windows), unscored=half)
    runner.forward([TokenSpan(sequence, 0, half)])
    rows = [runner.forward([TokenSpan(sequence, start, start + step)]) for start in range(half, WINDOW, step)]
    return torch.cat(rows)[:-1].log_softmax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its name on the hub")
    parser.add_argument("--text", type=Path, help="another text, in UTF-8")
    parser.add_argument("--windows", type=int, default=12, help=f"of {WINDOW} tokens")
    options = parser.parse_args()
    exact, rounded = (load_model(options.model, None, torch.device("cpu"), dtype) for dtype in ("float32", "int8"))
    text = options.text.read_text("utf-8") if options.text else " ".join(topics[topic] for topic in TOPICS)
    tokens = exact.tokenizer.encode(" ".join(text.split()))
    windows = [tokens[start : start + WINDOW] for start in range(0, len(tokens) - WINDOW + 1, WINDOW)]
    # int8 has one kernel for a few tokens at a time and another for many.
    sides = {"float32": (exact, WINDOW // 2), "int8, decoding": (rounded, 1), "int8, a prompt": (rounded, WINDOW // 2)}
    measures = {side: [] for side in sides}
    for window in windows[: options.windows]:
        predictions = {side: logprobs(loaded, window, step) for side, (loaded, step) in sides.items()}
        reference, following = predictions["float32"], torch.tensor(window[WINDOW // 2 + 1 :])
        for side, own in predictions.items():
            surprise = -own.gather(1, following[:, None])[:, 0]
            divergence = (reference.exp() * (reference - own)).sum(1)
            measures[side].append(torch.stack([surprise, divergence, own.argmax(1) == reference.argmax(1)], 1))
    for side, parts in measures.items():
        surprise, divergence, agreement = (table := torch.cat(parts)).mean(0).tolist()
        print(
            f"{side:15} perplexity {math.exp(surprise):.3f}, KL divergence {divergence:.4f}, "
            f"the same greedy token at {agreement:.1%} of {len(table)} places"
        )


if __name__ == "__main__":
    main()
