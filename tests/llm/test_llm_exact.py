"""The scheduler and the runner give transformers' own greedy tokens, and loading refuses what would not."""

import dataclasses
import functools
import json
import random
import shutil

import pytest

from inferfleet.schemas.errors import LoadError
from inferfleet.workers.backends.llm.scheduling import StepScheduler
from inferfleet.workers.backends.llm.sequence import Layout, Sequence
from support.llm.llm_models import END_ID, VOCAB_SIZE, tiny_model

BLOCK = 4
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
BIASES = {"attention_bias": True, "mlp_bias": True}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The windows lie below a block, and before, on and after a block's edge. Each has the groups that it must come to.
MODELS = {
    "llama": ({"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 16}, **BIASES}, (None,)),
    "qwen2": ({"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}, (None, 7)),
    "qwen3": ({"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, (None,)),
    "mistral": ({"sliding_window": 8}, (8,)),
    "ministral": ({"sliding_window": 3, **MIXED}, (None, 3)),
    "gemma": ({"num_key_value_heads": 1}, (None,)),
    "gemma2": (
        {
            "sliding_window": 9,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
            "query_pre_attn_scalar": 4,
        },
        (None, 9),
    ),
    "gemma3_text": ({"sliding_window": 6, "query_pre_attn_scalar": 4, **MIXED}, (None, 6)),
    "gpt2": ({"scale_attn_by_inverse_layer_idx": True}, (None,)),
}
WINDOWED = [family for family, (_, windows) in MODELS.items() if windows[-1]]


@pytest.fixture(scope="module")
def torch():
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def device(torch):
    return torch.device("cpu")


@pytest.fixture(scope="module")
def load(device):
    from inferfleet.workers.backends.llm.model.loading import load_model

    return lambda source, dtype="float32": load_model(source, None, device, dtype)


class Pair:
    """One model, as we load it and as transformers runs it."""

    def __init__(self, torch, source, loaded):
        from transformers import AutoModelForCausalLM

        self.torch, self.source, self.loaded = torch, source, loaded
        self.theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
        self.theirs.requires_grad_(False)
        self._known = {}

    def logits(self, sequence):
        """For each token of the answer, in one pass. If ours is the best of each, it is their greedy answer."""
        if (key := (sequence.prompt_length, *sequence.tokens)) not in self._known:
            count = len(sequence.tokens) - sequence.prompt_length
            self._known[key] = self.theirs(self.torch.tensor([sequence.tokens[:-1]]), logits_to_keep=count).logits[0]
        return self._known[key]

    def generate(self, prompt, count):
        ids = self.torch.tensor([prompt])
        options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
        return self.theirs.generate(ids, attention_mask=self.torch.ones_like(ids), **options)[0].tolist()


@pytest.fixture(scope="module")
def tiny(torch, load, tmp_path_factory):
    @functools.cache
    def pair(family):
        folder = tiny_model(tmp_path_factory.mktemp(family), family, **MODELS[family][0])
        return Pair(torch, folder, load(folder))

    return pair


@pytest.fixture(scope="module")
def smol(torch, load):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Pair(torch, name, load(name))


class Driver:
    """Decodes greedily. Every free block is full of NaN, so that reading one shows."""

    def __init__(self, pair, blocks=64, budget=64, reuse=True, block_size=BLOCK, loaded=None):
        from inferfleet.workers.backends.llm.model.runner import Runner

        self.pair, self.loaded = pair, loaded or pair.loaded
        windows = self.loaded.windows
        self.layout = Layout(block_size, windows, blocks if isinstance(blocks, tuple) else (blocks,) * len(windows))
        self.scheduler, self.runner = StepScheduler(self.layout, budget, 16, reuse), Runner(self.loaded, self.layout)
        self.most_spans = 0

    def generate(self, prompts, count):
        """Each sequence, with its logits."""
        logits = {Sequence(list(prompt), len(prompt)): [] for prompt in prompts}
        for sequence in logits:
            self.scheduler.add(sequence)
        while self.scheduler.running or self.scheduler.waiting:
            self._spoil_free_blocks()
            spans = self.scheduler.schedule(0)
            self.most_spans = max(self.most_spans, len(spans))
            rows = self.runner.forward(spans).cpu()
            self.scheduler.commit(spans)
            for sequence, row in zip([span.sequence for span in spans if span.is_last], rows, strict=True):
                sequence.tokens.append(int(row.argmax()))
                logits[sequence].append(row)
                if len(logits[sequence]) == count:
                    self.scheduler.remove(sequence, 0)
        return {sequence: self.pair.torch.stack(rows) for sequence, rows in logits.items()}

    def check(self, prompts, count):
        """Returns how many tokens of each prompt were reused."""
        results = self.generate(prompts, count)
        for sequence, logits in results.items():
            expected = self.pair.logits(sequence)
            assert sequence.tokens[sequence.prompt_length :] == expected.argmax(-1).tolist()
            assert float((logits - expected).abs().max()) < 1e-3
        return [sequence.cached for sequence in results]

    def cached_length(self, prompt):
        return self.scheduler.cached_length(prompt, "")

    def _spoil_free_blocks(self):
        for pool, group in zip(self.runner.pools, self.loaded.layer_groups, strict=True):
            pool.view(self.layout.block_counts[group], -1)[self.scheduler.cache.groups[group].pool.free] = float("nan")


def text(length, seed):
    """Texts with different seeds differ in their first token."""
    return [seed, *random.Random(seed).choices(range(256), k=length - 1)]


@pytest.mark.parametrize("family", MODELS)
def test_one_sequence_gives_what_generate_gives(tiny, family):
    pair, prompt = tiny(family), text(5, 0)
    assert pair.loaded.windows == MODELS[family][1]
    (sequence,) = Driver(pair).generate([prompt], 24)
    assert sequence.tokens == pair.generate(prompt, 24)


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("family", MODELS)
def test_a_batch_of_every_length_with_prefills_in_chunks_beside_decodes(tiny, family, reuse):
    driver = Driver(tiny(family), blocks=160, budget=23, reuse=reuse)
    lengths = [30, *range(1, 15)]
    prompts = [text(length, length) for length in lengths]
    assert driver.check(prompts, 12) == [0] * len(prompts)
    assert driver.most_spans == len(prompts)
    assert driver.check(prompts, 12) == [(length - 1) // BLOCK * BLOCK * reuse for length in lengths]


@pytest.mark.parametrize("family", MODELS)
def test_a_shared_prefix_of_every_length_around_the_edges_of_blocks_and_windows(tiny, family):
    driver, first = Driver(tiny(family), blocks=128), text(24, 0)
    driver.check([first], 2)
    for shared in range(1, 22):
        prompt = [*first[:shared], first[shared] ^ 1, *first[: shared % 2]]
        assert driver.check([prompt], 2) == [shared // BLOCK * BLOCK]


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("family", MODELS)
def test_preempted_sequences(tiny, family, reuse):
    driver = Driver(tiny(family), blocks=8, budget=9, reuse=reuse)
    driver.check([text(length, length) for length in (2, 3, 4, 5)], 16)
    assert driver.scheduler.preemptions


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma2"])
def test_a_prefix_that_eviction_has_shortened(tiny, family):
    pair, first = tiny(family), text(21, 0)
    driver = Driver(pair, blocks=(8, 64)[: len(pair.loaded.windows)])
    driver.check([first], 2)
    assert driver.cached_length(first) == 20
    # Five blocks, of which three are free.
    driver.check([text(18, 1)], 2)
    assert driver.check([first], 2) == [12]


@pytest.mark.parametrize("family", WINDOWED)
def test_a_prefix_is_reused_whole_after_the_blocks_before_its_window_were_evicted(tiny, family):
    pair, first = tiny(family), text(25, 0)
    driver = Driver(pair, blocks=(64, 7)[-len(pair.loaded.windows) :])
    driver.check([first], 1)
    assert [driver.cached_length(first[: length + 1]) for length in (4, 24)] == [4, 24]
    driver.check([text(10, 1)], 2)
    assert driver.cached_length(first[:5]) == 0
    assert driver.check([first], 6) == [24]
    assert driver.check([first[:7]], 2) == [0]


def test_a_windowed_model_runs_far_past_the_size_of_its_pool(tiny):
    assert Driver(tiny("mistral"), blocks=3).check([text(30, 0)], 30) == [0]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_long_and_short_sequences_in_several_tiles(tiny, family):
    from inferfleet.workers.backends.llm.model.tiles import Limits

    driver = Driver(tiny(family), blocks=64, budget=300, block_size=16)
    driver.runner._limits = Limits(queries=50, slots=256, padding=8)
    assert driver.check([text(length, length) for length in (3, 200, 40, 101, 100, 99, 2)], 4) == [0] * 7


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_scored_prompt_has_logits_for_every_token_beside_a_decode(torch, tiny, family):
    pair, prompts = tiny(family), [text(19, 0), text(1, 1)]
    driver = Driver(pair)
    for prompt in prompts:
        driver.scheduler.add(Sequence(prompt, len(prompt), unscored=0))
    expected = torch.cat([pair.theirs(torch.tensor([prompt])).logits[0] for prompt in prompts])
    assert float((driver.runner.forward(driver.scheduler.schedule(0)).cpu() - expected).abs().max()) < 1e-3


@pytest.mark.parametrize("error", [-1, 1])
@pytest.mark.parametrize("family", WINDOWED)
def test_these_models_would_show_a_window_that_is_off_by_one(tiny, family, error):
    pair = tiny(family)
    wrong = dataclasses.replace(pair.loaded, windows=tuple(window and window + error for window in pair.loaded.windows))
    (sequence,) = Driver(pair, loaded=wrong).generate([text(12, 0)], 16)
    assert sequence.tokens[12:] != pair.logits(sequence).argmax(-1).tolist()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_half_precision_stays_close(torch, tiny, load, family, dtype):
    pair = tiny(family)
    loaded = load(pair.source, dtype)
    assert 2 * loaded.kv_bytes_per_token == pair.loaded.kv_bytes_per_token == 2 * 2 * 2 * 8 * 4
    for sequence, logits in Driver(pair, loaded=loaded).generate([text(13, 0), text(3, 1)], 4).items():
        assert logits.dtype == torch.float32
        assert float((logits - pair.logits(sequence)).abs().mean()) < 0.05


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_a_cpu_keeps_in_16_bits_only_the_weights_that_those_hold_exactly(torch, device, load, tmp_path, family):
    from safetensors.torch import load_file, save_file

    from inferfleet.workers.backends.llm.model.linear import Fp16Linear

    file = tiny_model(tmp_path, family, tie_word_embeddings=family == "gemma2") / "model.safetensors"
    weights = {name: weight.bfloat16().float() for name, weight in load_file(file).items()}
    # Too small for FP16 unless it is scaled, too small even then, and too precise.
    for name, value in {"self_attn.o": 129 * 2.0**-30, "mlp.up": 2.0**-60, "mlp.down": 1 + 2.0**-20}.items():
        weights[f"model.layers.0.{name}_proj.weight"][0, 0] = value
    save_file(weights, file, {"format": "pt"})
    pair = Pair(torch, tmp_path, load(tmp_path))
    assert Driver(pair, budget=9).check([text(20, 0), text(3, 1)], 4) == [0, 0]
    if device.type == "cpu" and torch.backends.quantized.engine == "x86":
        (attention, mlp), head = pair.loaded.model.layers[0], pair.loaded.model.head
        linears = attention.project, attention.output, mlp.expand, mlp.output, head
        assert [isinstance(linear, Fp16Linear) for linear in linears] == [True, True, False, False, True]


def chat(pair, question):
    messages = [
        {"role": "system", "content": "You answer in one short sentence."},
        {"role": "user", "content": question},
    ]
    return pair.loaded.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_smollm2_alone_and_with_prefixes_around_the_edges_of_blocks(smol):
    driver, first = Driver(smol, blocks=16, block_size=16), chat(smol, "What is the capital of France, and of Spain?")
    (sequence,) = driver.generate([first], 8)
    assert sequence.tokens == smol.generate(first, 8)
    assert "Paris" in smol.loaded.tokenizer.decode(sequence.tokens)
    prompts = [[*first[:shared], 1000 + shared] for shared in (15, 16, 17, 31, 32, 33)]
    assert driver.check(prompts, 3) == [0, 16, 16, 16, 32, 32]
    assert driver.most_spans == len(prompts)


@pytest.mark.parametrize("reuse", [True, False])
def test_smollm2_batched_preempted_and_under_eviction(smol, reuse):
    encode = smol.loaded.tokenizer.encode
    prompts = [encode("Once upon a time there was a small"), encode("def add(a, b):"), encode("The sea is")]
    driver = Driver(smol, blocks=9, budget=12, reuse=reuse)
    assert driver.check(prompts, 10) == [0, 0, 0]
    assert driver.scheduler.preemptions and driver.most_spans == 3
    first = [*prompts[0], 1000]
    assert driver.cached_length(first) == 8 * reuse
    # It takes all blocks but one.
    driver.check([text(31, 200)], 2)
    assert driver.cached_length(first) == 0
    assert driver.check([first], 2) == [0]


def edited(source, folder, file="config.json", **changes):
    shutil.copytree(source, folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 2.0}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "the model type 'mamba'; it serves gemma, "),
        ("llama", {"model_type": "t5", "is_encoder_decoder": True}, r"encoder-decoder model \('t5'\)"),
        ("gpt2", {"add_cross_attention": True}, "encoder-decoder"),
        ("llama", {"model_type": "gemma3", "vision_config": {"patch_size": 14}}, r"multimodal model \('gemma3'\)"),
        ("llama", {"rope_parameters": DYNAMIC_ROPE}, "RoPE type 'dynamic'"),
        ("llama", {"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type 'dynamic'"),
        ("llama", {"rope_parameters": LONGROPE}, "RoPE type 'longrope'"),
        ("gemma3_text", {"rope_parameters": {"full_attention": DYNAMIC_ROPE}}, "RoPE type 'dynamic'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional attention"),
        ("llama", {"is_causal": False}, "bidirectional attention"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, r"quantised checkpoint \(awq\)"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "remote code"),
        ("llama", {"file": "tokenizer_config.json", "auto_map": {"AutoTokenizer": ["own.Own", None]}}, "remote code"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"num_hidden_layers": 3}, "16 are missing or of another shape, such as model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "has no place for, such as model.layers.1"),
        ("llama", {"intermediate_size": 48}, "of another shape, such as model.layers.0.mlp"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tiny, load, tmp_path, family, changes, cause):
    with pytest.raises(LoadError, match=cause):
        load(edited(tiny(family).source, tmp_path / "m", **changes))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "config.json is not valid JSON"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("model.safetensors", None, "has no weights"),
        ("model.safetensors", "version https://git-lfs", "cannot load .*header"),
        ("adapter_config.json", "{}", "merge it into the weights"),
    ],
)
def test_a_missing_or_broken_file_is_named(tiny, load, tmp_path, file, content, cause):
    folder = edited(tiny("llama").source, tmp_path / "m")
    (folder / file).write_text(content) if content else (folder / file).unlink()
    with pytest.raises(LoadError, match=cause):
        load(folder)


def test_shards_and_pickled_weights_load_quietly_but_a_pickle_of_other_objects_does_not(
    torch, tiny, load, tmp_path, capfd
):
    pair = tiny("llama")
    shards, pickled = edited(pair.source, tmp_path / "shards"), edited(pair.source, tmp_path / "pickled")
    for folder in (shards, pickled):
        (folder / "model.safetensors").unlink()
    pair.theirs.save_pretrained(shards, max_shard_size="50KB")
    torch.save(pair.theirs.state_dict(), pickled / "pytorch_model.bin")
    capfd.readouterr()
    for folder in (shards, pickled):
        assert Driver(pair, loaded=load(folder)).check([text(5, 0)], 2) == [0]
    assert capfd.readouterr() == ("", "")
    torch.save({"lm_head.weight": random.Random()}, pickled / "pytorch_model.bin")
    with pytest.raises(LoadError, match="Weights only load failed"):
        load(pickled)


def test_what_is_read_from_the_config(torch, device, tiny, load, tmp_path):
    folder = edited(tiny("gemma2").source, tmp_path / "m", sliding_window=512, dtype="bfloat16")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    loaded = load(folder, "auto")
    assert (loaded.context_length, loaded.vocab_size, loaded.eos_ids) == (512, VOCAB_SIZE, {1, 2, END_ID})
    assert loaded.windows == (None,)
    assert loaded.model.dtype == (torch.float32 if device.type == "cpu" else torch.bfloat16)


def test_identity_is_equal_for_replicas_and_differs_for_one_weight_a_setting_or_the_tokenizer(load, tmp_path):
    # Its file is long enough to be summed, and not only hashed.
    source = tiny_model(tmp_path / "source", intermediate_size=2048)
    identity = load(source).identity
    assert load(edited(source, tmp_path / "replica", transformers_version="5.0.0"), "bfloat16").identity == identity
    others = [edited(source, tmp_path / name) for name in ("early", "late", "template", "vocabulary")]
    for folder, offset in zip(others, (500_000, -4), strict=False):
        weights = bytearray((folder / "model.safetensors").read_bytes())
        weights[offset] ^= 1
        (folder / "model.safetensors").write_bytes(weights)
    (others[2] / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (others[3] / "tokenizer.json").write_text((source / "tokenizer.json").read_text().replace('"a"', '"aa"'))
    others.append(edited(source, tmp_path / "setting", rms_norm_eps=0.1))
    assert len({identity, *(load(folder).identity for folder in others)}) == 6
