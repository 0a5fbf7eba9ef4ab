"""The quick ways to decode: attention in place, int8 weights, and what a CPU can show of the CUDA graphs."""

import dataclasses
import importlib

import pytest

from inferfleet.schemas.errors import LoadError
from llm.test_llm_exact import BLOCK, MODELS, Driver, device, load, text, tiny, torch  # noqa: F401
from support.llm.harness import SMALL_POOL, Bench
from support.llm.llm_models import tiny_model

# Fixtures are imported.
# ruff: noqa: F811


def module(name):
    return importlib.import_module(f"inferfleet.workers.backends.llm.{name}")


def test_a_decode_step_allocates_less_than_a_copy_of_one_layers_keys(torch, load, tmp_path):
    from inferfleet.workers.backends.llm.sequence import Sequence

    loaded = load(tiny_model(tmp_path, head_dim=128))
    driver, sequence = Driver(None, blocks=128, budget=512, loaded=loaded), Sequence(text(500, 0), 500)
    driver.scheduler.add(sequence)
    driver.runner.forward(spans := driver.scheduler.schedule(0))
    driver.scheduler.commit(spans)
    sequence.tokens.append(0)
    with torch.profiler.profile(profile_memory=True) as profile:
        driver.runner.forward(driver.scheduler.schedule(0))
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    assert 0 < allocated < 500 * loaded.kv_bytes_per_token / 4


@pytest.mark.parametrize("family", MODELS)
def test_int8_stays_close_in_prompts_and_decodes(tiny, load, family):
    pair = tiny(family)
    driver = Driver(pair, budget=40, loaded=load(pair.source, "int8"))
    for sequence, logits in driver.generate([text(50, 0), text(3, 1)], 4).items():
        assert 1e-4 < float((logits - pair.logits(sequence)).abs().mean()) < 0.05


@pytest.mark.parametrize("count", [0, 3, 40])
@pytest.mark.parametrize("inputs", [48, 50])
def test_int8_keeps_small_features_beside_a_large_one_and_keeps_rows_apart(torch, count, inputs):
    random = torch.Generator().manual_seed(0)
    weight, bias, rows = (torch.randn(shape, generator=random) for shape in ((7, inputs), 7, (count, inputs)))
    weight[0], weight[:, 0], rows[:, 0] = 0, 0, 300
    rows[:1], rows[1:2] = torch.nan, 0
    product = module("model.linear").make_linear(weight, bias, as_int8=True)(rows)
    assert product[:1].isnan().all()
    torch.testing.assert_close(product[1:], rows[1:] @ weight.T + bias, atol=0.25, rtol=0)


def test_precision_chooses_int8_and_only_on_a_cpu(torch, tmp_path):
    source = tiny_model(tmp_path / "1")
    exact, rounded = (
        Bench(tmp_path, "CPU", precision=precision, **SMALL_POOL).generate("Hi", 2, logprobs=0)
        for precision in ("float32", "int8")
    )
    assert exact.finish == rounded.finish and exact.logprobs != rounded.logprobs
    with pytest.raises(LoadError, match="int8 is for CPUs"):
        module("model.loading").load_model(source, None, torch.device("cuda"), "int8")


@pytest.fixture
def kernel(torch, monkeypatch):
    """Stands in for the paged kernel, as its documentation describes it. The real one is called for shapes only."""
    varlen = importlib.import_module("torch.nn.attention.varlen")
    real, seen = varlen.varlen_attn, set()

    def attend(query, key, value, **options):
        table, lengths, left = options["block_table"], options["seqused_k"], options["window_size"][0]
        assert {table.dtype, lengths.dtype, options["cu_seq_q"].dtype, options["cu_seq_k"].dtype} == {torch.int32}
        assert options["cu_seq_q"].tolist() == list(range(len(query) + 1)) and lengths.max() <= options["max_k"]
        if not seen:
            on_meta = {name: one.to("meta") if torch.is_tensor(one) else one for name, one in options.items()}
            seen.add(real(query.to("meta"), key.to("meta"), value.to("meta"), **on_meta).shape)
            assert seen == {query.shape}
        rows = []
        for own, blocks, length in zip(query, table, lengths.tolist(), strict=True):
            first = 0 if left < 0 else max(0, length - 1 - left)
            keys, values = (part[blocks].flatten(0, 1)[None, first:length].transpose(1, 2) for part in (key, value))
            attention = torch.nn.functional.scaled_dot_product_attention
            rows.append(attention(own[None, :, None], keys, values, scale=options["scale"], enable_gqa=True)[0, :, 0])
        return torch.stack(rows)

    monkeypatch.setattr(varlen, "varlen_attn", attend)
    return varlen


@pytest.fixture
def with_graphs(kernel, monkeypatch):
    """Makes a driver whose graphs are plain calls, and notes the size of each replay and what is logged."""
    graphs, runner, replays, logged = module("model.graphs"), module("model.runner"), [], []

    def capture(run):
        return lambda: (replays.append(len(output := run())), output)[1]

    monkeypatch.setattr(graphs, "_Capturer", lambda: capture)
    monkeypatch.setattr(graphs, "_BATCH_SIZES", (1, 2, 4))
    monkeypatch.setattr(runner, "kernel_obstacle", lambda _: None)
    monkeypatch.setattr(runner, "KERNEL_BLOCK_SIZE", BLOCK)
    for level in ("info", "warning"):
        monkeypatch.setattr(runner.log, level, lambda _, reason: logged.append(reason))

    def make(pair, **options):
        driver = Driver(pair, **options)
        driver.runner.graphs = driver.runner._capture_graphs(pair.loaded)
        replays.clear()
        return driver, replays, logged

    return make


@pytest.mark.parametrize("family", [family for family in MODELS if family != "gemma2"])
def test_padded_steps_over_block_tables_give_the_same_tokens(tiny, with_graphs, family):
    driver, replays, logged = with_graphs(tiny(family))
    # Five are more than the largest graph takes.
    for lengths in ([6], [1, 14, 3], [2, 3, 4, 5, 7]):
        driver.check([text(length, length) for length in lengths], 8)
    assert (replays, logged) == ([1] * 7 + [4] * 7, [])


@pytest.mark.parametrize("fault", ["capture", "kernel", "blocks"])
def test_without_sound_graphs_it_says_why_and_decodes_eagerly(tiny, with_graphs, kernel, monkeypatch, fault):
    attend = kernel.varlen_attn

    def ignore_the_table(*tensors, block_table, **options):
        return attend(*tensors, block_table=block_table.sort().values, **options)

    if fault == "capture":
        monkeypatch.setattr(module("model.graphs"), "_Capturer", lambda: lambda _: 1 / 0)
    if fault == "kernel":
        monkeypatch.setattr(kernel, "varlen_attn", ignore_the_table)
    driver, replays, (reason,) = with_graphs(tiny("llama"), block_size=BLOCK + (fault == "blocks"))
    driver.check([text(5, 0)], 3)
    assert {"capture": "ZeroDivisionError", "kernel": "a trial step differs", "blocks": "block_size"}[fault] in reason
    assert not replays


@pytest.mark.parametrize(
    ("family", "dtype", "capability", "asked", "block_size"),
    [
        ("llama", "bfloat16", (8, 0), {}, 256),
        ("llama", "bfloat16", (8, 0), {"block_size": 32}, 32),
        ("llama", "bfloat16", (8, 0), {"kv_cache_tokens": 4096}, 16),
        ("llama", "bfloat16", (7, 5), {}, 16),
        ("llama", "float32", (8, 0), {}, 16),
        ("gemma2", "bfloat16", (8, 0), {}, 16),
    ],
)
def test_blocks_are_large_only_where_graphs_can_use_them(
    torch, tiny, load, monkeypatch, family, dtype, capability, asked, block_size
):
    sizing = module("sizing")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    loaded = dataclasses.replace(load(tiny(family).source, dtype), device=torch.device("cuda"))
    wanted = sizing.Wanted(0, 1 << 16, 0, 0, 0)._replace(**asked)
    assert sizing.choose_sizes(wanted, loaded, 1).layout.block_size == block_size


def test_the_pool_takes_half_of_what_the_weights_leave_of_a_budget(tiny, load, monkeypatch):
    sizing, loaded = module("sizing"), load(tiny("llama").source, "float32")
    monkeypatch.setattr(sizing, "memory_of", lambda _: (1 << 30, 0))
    budget = (1 << 30) + 3200 * loaded.kv_bytes_per_token
    layout = sizing.choose_sizes(sizing.Wanted(0, 0, 0, 0, 0), loaded, 1, budget).layout
    assert layout.block_size * layout.block_counts[0] == 1600
