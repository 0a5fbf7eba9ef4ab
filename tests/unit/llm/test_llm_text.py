"""Incremental text and stop strings, against the `tokenizers` library's own decoding."""

import json
import random

import pytest

from inferfleet.workers.backends.llm.text import Detokenizer, StopStrings, Vocabulary

COMMON = ["the", "cat", "sat", "on", "mat", "été", "日本", " ", " ", " ", "  ", "\n", ",", " ."]
# The tokenizers have never seen these, so each takes several tokens.
RARE = ["🙂", "👩‍👩‍👧", "語", "한", "ß", "\ufffd", "\x00", "\u00ad"]
END = "<|end|>"


def random_text(rng, words=COMMON + RARE):
    return "".join(rng.choices(words, k=rng.randint(1, 25)))


def build(style):
    tokenizers = pytest.importorskip("tokenizers")
    decoders, splitters = tokenizers.decoders, tokenizers.pre_tokenizers
    tokenizer, rng = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=style != "gpt2")), random.Random(0)
    tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False) if style == "gpt2" else splitters.Metaspace()
    alphabet = splitters.ByteLevel.alphabet() if style == "gpt2" else []
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + 60, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([random_text(rng, COMMON) for _ in range(200)], trainer)
    if style == "gpt2":
        tokenizer.decoder = decoders.ByteLevel()
    else:
        saved = json.loads(tokenizer.to_str())
        vocab = saved["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(saved))
        spaces = decoders.Metaspace() if style == "metaspace" else decoders.Replace("▁", " ")
        strip = [decoders.Strip(" ", 1, 0)] if style == "llama" else []
        tokenizer.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), *strip])
    tokenizer.add_special_tokens([END])
    tokenizer.add_tokens(["<think>"])
    return tokenizer


@pytest.fixture(scope="module", params=["gpt2", "llama", "gemma", "metaspace"])
def tokenizer(request):
    return build(request.param)


def pieces(tokenizer, tokens, begins_text=True):
    detokenizer = Detokenizer(Vocabulary(tokenizer), begins_text)
    return [detokenizer.add(token) for token in tokens]


def test_joined_pieces_are_the_tokenizers_own_text_without_special_tokens(tokenizer):
    rng = random.Random(1)
    for _ in range(300):
        tokens = tokenizer.encode(random_text(rng, [*COMMON, *RARE, END, "<think>"])).ids
        assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_an_answer_goes_on_from_its_prompt_with_its_leading_space(tokenizer):
    rng = random.Random(2)
    for _ in range(100):
        prompt, answer = (tokenizer.encode(text).ids for text in ("the cat", " " + random_text(rng)))
        text = "".join(pieces(tokenizer, answer, begins_text=False))
        assert text[0] == " " and tokenizer.decode(prompt) + text == tokenizer.decode(prompt + answer)


def test_a_character_comes_whole_with_its_last_byte_and_never_if_that_is_missing(tokenizer):
    tokens = tokenizer.encode("the🙂語").ids
    assert pieces(tokenizer, tokens)[-7:] == ["", "", "", "🙂", "", "", "語"]
    assert "".join(pieces(tokenizer, tokens[:-1])).endswith("the🙂")


def test_bytes_that_can_be_no_character_are_not_held_up(tokenizer):
    first, second = tokenizer.encode("🙂").ids[-4:-2]
    assert pieces(tokenizer, [first] * 100) == [""] + ["\ufffd"] * 99
    assert pieces(tokenizer, [second] * 100) == ["\ufffd"] * 100


def test_any_tokens_at_all_give_the_text_of_their_bytes(tokenizer):
    rng, vocabulary, full_stop = random.Random(3), Vocabulary(tokenizer), tokenizer.token_to_id(".")
    # Some are beyond the tokenizer, as a model's padded rows are.
    ids = [token for token in range(tokenizer.get_vocab_size() + 20) if token != tokenizer.token_to_id(END)]
    for _ in range(200):
        tokens = [*rng.choices(ids, k=30), full_stop]
        spelled = b"".join(map(vocabulary.bytes_of, tokens))
        assert "".join(pieces(tokenizer, tokens, begins_text=False)) == spelled.decode(errors="replace")


def test_logprobs_have_each_tokens_true_bytes(tokenizer):
    vocabulary, text = Vocabulary(tokenizer), f" the 🙂 été{END}"
    described = [vocabulary.describe(token, -1.5) for token in tokenizer.encode(text).ids]
    assert bytes(byte for entry in described for byte in entry["bytes"]) == text.encode()
    assert {"token": "\ufffd", "bytes": [0xF0], "logprob": -1.5} in described
    assert described[-1]["token"] == END


def streamed(stops, parts):
    cutter, chunks = StopStrings(stops), []
    for part in parts:
        chunks.append(cutter.add_special(part) if part == END else cutter.add(part))
        if cutter.is_found:
            return chunks
    return [*chunks, cutter.held]


def cut_plainly(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)]
    return text


@pytest.mark.parametrize(
    ("stops", "parts", "chunks"),
    [
        (["END"], ["a E", "N", "D b"], ["a ", "", ""]),
        (["END"], ["a E", "N", "E", "x"], ["a ", "", "EN", "Ex", ""]),
        (["END"], ["a EN"], ["a ", "EN"]),
        (["aab"], ["a", "a", "a", "b"], ["", "", "a", ""]),
        (["abcd", "bc"], ["abcd"], ["a"]),
        (["c", "abc"], ["xab", "c"], ["x", ""]),
        ([], ["a", "b"], ["a", "b", ""]),
        ([], ["a", END, "b"], ["a", "", "b", ""]),
        ([END], ["a", END], ["a", ""]),
        ([END], ["a<|e", "nd|>"], ["a", ""]),
        ([f"a{END}b"], ["xa", END, "b"], ["x", "", ""]),
        ([f"a{END}b"], ["xa", END, "c"], ["x", "", "ac", ""]),
        ([f"a{END}b"], ["xa", END], ["x", "", "a"]),
        (["end", "|"], ["a", END, "b"], ["a", "", "b", ""]),
        (["ac", f"{END}b"], ["xa", END, "c"], ["x", "", ""]),
    ],
)
def test_text_is_held_only_while_it_may_be_a_stop(stops, parts, chunks):
    assert streamed(stops, parts) == chunks


def test_overlapping_stops_cut_at_the_same_place_however_the_text_comes():
    rng = random.Random(4)

    def word(least, most):
        return "".join(rng.choices("ab語", k=rng.randint(least, most)))

    for _ in range(2000):
        stops, parts = [word(2, 6) for _ in range(rng.randint(1, 3))], [word(0, 4) for _ in range(10)]
        assert "".join(streamed(stops, parts)) == cut_plainly("".join(parts), stops)


def test_no_part_of_a_stop_that_spans_tokens_leaks(tokenizer):
    rng = random.Random(5)
    for _ in range(200):
        tokens = tokenizer.encode(f"the{random_text(rng)}").ids
        text = tokenizer.decode(tokens)
        stops = [text[start : start + rng.randint(2, 9)] for start in rng.choices(range(len(text)), k=2)]
        assert "".join(streamed(stops, pieces(tokenizer, tokens))) == cut_plainly(text, stops) != text
