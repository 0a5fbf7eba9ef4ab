"""The llm backend in the test's own process, a step at a time. gpu/test_llm_engine.py runs the same on a GPU."""

import asyncio
import collections
import copy
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from inferfleet.schemas.errors import Code, InferenceError, LoadError
from inferfleet.schemas.generation import Finish, Generation, Progress, Sampling, Usage
from inferfleet.workers.backends import load_backend
from inferfleet.workers.backends.base import Context
from inferfleet.workers.llm.generator import Load, Run
from inferfleet.workers.llm.sequence import Sequence
from inferfleet.workers.placement import Slot
from support.llm_models import END_ID, VOCAB_SIZE, byte_tokenizer, tiny_model

# Eight blocks of four tokens.
SMALL_POOL = {"block_size": 4, "kv_cache_tokens": 32}
PROMPTS = [[1, 2, 3], [4, 5, 6, 7, 8, 9], [10, 11, 12, 13, 14], [15, 16]]
HELLO = [{"role": "user", "content": "Hello"}]


class Bench:
    """Stands where the batcher and the model's thread do."""

    def __init__(self, folder, kind, may_use_cpu=True, **parameters):
        written = {name: {"string_value": str(value)} for name, value in parameters.items()}
        config = {"name": "m", "backend": "llm", "default_model_filename": "", "parameters": written}
        self.backend = load_backend(config, Context(folder, 1, Slot("test", kind, 0, may_use_cpu), 1, None))
        self.queued, self.emitted = collections.deque(), {}
        asyncio.run(self.backend.begin(self.queued.append))

    def prepare(self, prompt, max_tokens=8, **sampling):
        generation, emitted = Generation(prompt, Sampling(max_tokens, **{"temperature": 0} | sampling)), []
        run = Run(generation, self.backend.encode(generation), emitted.append)
        self.emitted[run] = emitted
        return run

    def start(self, prompt, max_tokens=8, **sampling):
        self.backend.start(run := self.prepare(prompt, max_tokens, **sampling))
        return run

    def step(self):
        assert len(self.queued) == 1
        self.queued.pop()()

    def answer(self, run):
        """Joined, or its error, once the engine is idle."""
        while self.queued:
            self.step()
        assert self.backend.load()[:3] == (0, 0, 0) and not self.backend.runs()
        *earlier, last = self.emitted[run]
        assert all(piece.finish is None for piece in earlier)
        if isinstance(last, InferenceError):
            return last
        whole = Progress()
        for piece in self.emitted[run]:
            whole.add(piece)
        return whole

    def generate(self, prompt, max_tokens=8, **sampling):
        return self.answer(self.start(prompt, max_tokens, **sampling))


@pytest.fixture
def kind():
    return "CPU"


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def folder(transformers, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llm") / "1", max_position_embeddings=2048).parent


@pytest.fixture
def bench(folder, kind):
    return lambda **parameters: Bench(folder, kind, **{"kv_cache_tokens": 1024} | parameters)


@pytest.fixture(scope="module")
def reference(transformers, folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "1")


@pytest.fixture
def greedy(torch, reference):
    def generate(prompt, count=8, **options):
        tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)
        return tokens[0, len(prompt) :].tolist()

    return generate


@pytest.fixture
def intercept(monkeypatch, transformers):
    """From now on, steps go through `around(spans, forward)`."""
    from inferfleet.workers.llm.runner import Runner

    def install(around, forward=Runner.forward):
        monkeypatch.setattr(Runner, "forward", lambda runner, spans: around(spans, lambda: forward(runner, spans)))

    return install


@pytest.fixture
def dictate(intercept):
    """Makes the model say this."""

    def install(text):
        tokens = byte_tokenizer().encode(text)

        def around(spans, forward):
            logits = forward()
            for row, sequence in enumerate(span.sequence for span in spans if span.is_last):
                logits[row, tokens[len(sequence.tokens) - sequence.prompt_length]] = 1000
            return logits

        intercept(around)

    return install


@pytest.fixture
def sampling(transformers):
    from inferfleet.workers.llm import sampling

    return sampling


@pytest.fixture
def random_logits(torch, kind):
    def make(rows, size):
        logits = torch.randn(rows, size, generator=torch.Generator().manual_seed(0)) * 2
        return logits.to("cuda" if kind == "GPU" else "cpu")

    return make


def test_penalties_and_limits_equal_transformers_processors_row_by_row(torch, transformers, sampling, random_logits):
    cases = [
        Sampling(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=penalty)
        for temperature, penalty in ((0.5, 1.3), (1, 1), (3, 0.7))
        for top_k in (0, 1, 40, 2**31 - 1)
        for top_p in (0, 0.5, 0.97, 1)
    ]
    logits, tokens = random_logits(len(cases), 6000), [*range(0, 6000, 3), 3, 3]
    scores = logits.clone()
    sampling.penalize(scores, [sampling.Draw(case, Sequence(tokens, 1000)) for case in cases])
    for case, raw, found in zip(cases, logits.cpu(), sampling.shape(scores, cases).cpu(), strict=True):
        processors = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(float(case.repetition_penalty)),
                transformers.TemperatureLogitsWarper(float(case.temperature)),
                transformers.TopKLogitsWarper(case.top_k or 6000),
                transformers.TopPLogitsWarper(case.top_p),
            ]
        )
        expected = processors(torch.tensor([tokens]), raw[None])[0]
        # Where thousands of tokens are summed, rounding may decide the last.
        assert (found.isinf() != expected.isinf()).sum() <= (expected.isfinite().sum() > 1000), case
        both = found.isfinite() & expected.isfinite()
        torch.testing.assert_close(found[both], expected[both])


def test_presence_and_frequency_count_the_answer_alone(sampling, random_logits):
    logits, sequence = random_logits(3, 4).zero_(), Sequence([0, 1, 1, 2, 2, 2], 2)
    cases = Sampling(presence_penalty=1), Sampling(), Sampling(presence_penalty=-2, frequency_penalty=0.5)
    sampling.penalize(logits, [sampling.Draw(case, sequence) for case in cases])
    assert logits.tolist() == [[0, -1, -1, 0], [0, 0, 0, 0], [0, 1.5, 0.5, 0]]


@pytest.mark.parametrize("varied", ["nothing", "seed", "place"])
def test_draws_follow_the_distribution(torch, sampling, random_logits, varied):
    count, row = 2000, random_logits(1, 8)
    seeds = {"nothing": [None] * count, "seed": range(-count // 2, count // 2), "place": [7] * count}[varied]
    draws = [
        sampling.Draw(Sampling(temperature=2, top_k=5, seed=seed), Sequence([0] * (n if varied == "place" else 0), 0))
        for n, seed in enumerate(seeds)
    ]
    drawn = collections.Counter(choice.token for choice in sampling.sample(row.repeat(count, 1), draws))
    # The margin is over five standard deviations.
    top = row[0].topk(5)
    expected = dict(zip(top.indices.tolist(), (top.values / 2).softmax(0).tolist(), strict=True))
    assert {token: times / count for token, times in drawn.items()} == pytest.approx(expected, abs=0.06)


def test_tiny_temperatures_are_greedy_and_bad_rows_stay_apart(sampling, random_logits):
    logits = random_logits(8, 1000) * 1e4
    best = logits.argmax(-1).tolist()
    logits[0, 5], logits[1], logits[2, 9], logits[3] = math.nan, math.nan, math.inf, -math.inf
    logits[4, logits[4] < logits[4].max()] = -math.inf
    temperatures = [0, 1, 1, 1, 100, 5e-324, 1e-30, 1e-5]
    draws = [sampling.Draw(Sampling(temperature=t, top_p=0.9, logprobs=2), Sequence([0], 1)) for t in temperatures]
    choices = sampling.sample(logits, draws)
    assert choices[:4] == [None] * 4 and [choice.token for choice in choices[4:]] == best[4:]
    assert [logprob for _, logprob in choices[4].alternatives] == [0, -9999]


def test_a_batch_of_greedy_runs_equals_transformers(bench, greedy):
    engine = bench(max_batch_tokens=5)
    runs = [engine.start(prompt, 20, repetition_penalty=penalty) for prompt in PROMPTS[:2] for penalty in (1.0, 1.5)]
    for run in runs:
        expected = greedy(run.tokens, 20, repetition_penalty=run.generation.sampling.repetition_penalty)
        answer = engine.answer(run)
        assert answer.token_ids == expected
        assert byte_tokenizer().decode(expected, skip_special_tokens=True) in (answer.text, answer.text + "\ufffd")
    assert engine.backend.load().generated_tokens == sum(len(engine.emitted[run]) for run in runs)


def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_preempted(bench):
    options = {"temperature": 1.5, "top_p": 0.95, "frequency_penalty": 0.5, "ignore_eos": True}
    roomy, tight = bench(), bench(**SMALL_POOL)
    alone = [roomy.generate(prompt, 20, seed=1, **options).token_ids for prompt in PROMPTS]
    tight.start([20], 20, **options)
    answers = [tight.answer(run) for run in [tight.start(prompt, 20, seed=1, **options) for prompt in PROMPTS]]
    assert [answer.token_ids for answer in answers] == alone and tight.backend.load().preemptions
    # Finding its own blocks again after preemption is no hit.
    assert [answer.usage for answer in answers] == [Usage(len(prompt), 20, 0) for prompt in PROMPTS]
    others = {tuple(roomy.generate(PROMPTS[0], 20, seed=seed, **options).token_ids) for seed in (1, 2, None, None)}
    assert len(others) == 4


def test_logprobs_are_the_models_own_and_only_for_who_asks(torch, bench, reference):
    engine, prompt = bench(), PROMPTS[0]
    runs = [engine.start(prompt, 4, logprobs=n, temperature=2, repetition_penalty=2, seed=0) for n in (3, None, 0)]
    three, none, zero = map(engine.answer, runs)
    expected = reference(torch.tensor([prompt + three.token_ids[:-1]])).logits[0, -4:].detach().log_softmax(-1)
    for entry, token, row in zip(three.logprobs, three.token_ids, expected, strict=True):
        assert entry["logprob"] == pytest.approx(row[token].item(), abs=1e-4)
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
        assert entry["token"] == byte_tokenizer().decode([token])
    assert none.logprobs == [] and [entry["top_logprobs"] for entry in zero.logprobs] == [[]] * 4


@pytest.mark.parametrize(
    ("options", "text", "tokens", "finish"),
    [
        ({}, "a🙂bc", 8, Finish.STOP),
        ({"max_tokens": 8}, "a🙂bc", 8, Finish.STOP),
        ({"ignore_eos": True}, "a🙂bcde", 10, Finish.LENGTH),
        ({"max_tokens": 4}, "a", 4, Finish.LENGTH),
        ({"stop": ("🙂b", "c")}, "a", 6, Finish.STOP),
        ({"stop": ("bcx",)}, "a🙂bc", 8, Finish.STOP),
        ({"stop": ("bc",), "max_tokens": 6}, "a🙂b", 6, Finish.LENGTH),
    ],
)
def test_how_an_answer_ends(bench, dictate, options, text, tokens, finish):
    engine = bench()
    dictate("a🙂bc<|end|>defg")
    answer = engine.generate("Hi", **{"max_tokens": 10} | options)
    assert (answer.text, answer.finish, answer.usage) == (text, finish, Usage(2, tokens, 0))


def test_the_guard_is_off_unless_asked_for(bench, dictate, monkeypatch):
    monkeypatch.setattr("inferfleet.workers.llm.guard.LONGEST_BLANK", 32)
    plain, guarded = bench(), bench(guard="true")
    dictate(" " * 40)
    assert plain.generate("Hi", 40).finish is Finish.LENGTH
    answer = guarded.generate("Hi", 40)
    assert (answer.finish, answer.text) == (Finish.DEGENERATE, " " * 32)


@pytest.mark.parametrize(("prefix_cache", "cached"), [(True, 8), (False, 0)])
def test_usage_says_what_was_cached_under_the_same_salt(bench, prefix_cache, cached):
    engine, prompt = bench(prefix_cache=prefix_cache, block_size=4), list(range(10))
    assert [engine.generate(prompt, cache_salt=salt).usage.cached_tokens for salt in "aab"] == [0, cached, 0]
    assert [engine.backend.cached_length(prompt, salt) for salt in "ac"] == [cached, 0]


@pytest.mark.parametrize(
    ("parameters", "length"),
    [({"kv_cache_tokens": 0, "max_model_len": 9999}, 2048), ({"max_model_len": 20}, 20), (SMALL_POOL, 32)],
)
def test_the_length_is_the_least_of_the_context_the_parameter_and_the_pool(bench, parameters, length):
    engine = bench(**parameters)
    answer = engine.generate([1] * (length - 2), 100, ignore_eos=True)
    assert (engine.backend.max_length, answer.finish, len(answer.token_ids)) == (length, Finish.LENGTH, 2)


@pytest.mark.parametrize("is_alone", [True, False])
@pytest.mark.parametrize("state", ["not taken in", "waiting", "in prefill", "decoding", "preempted", "within a step"])
def test_an_abort_frees_every_block_within_one_step(bench, greedy, intercept, state, is_alone):
    engine = bench(**SMALL_POOL, max_batch_tokens=4, max_sequences=1 if state == "waiting" else 2)
    backend = engine.backend
    neighbour, victim = (engine.start(prompt, 20, ignore_eos=True) for prompt in (PROMPTS[0], list(range(30, 40))))
    is_reached = {
        "not taken in": lambda: True,
        "waiting": lambda: engine.emitted[neighbour],
        "in prefill": lambda: backend.load().prompt_tokens > 3,
        "preempted": lambda: backend.load().preemptions,
    }.get(state, lambda: engine.emitted[victim])
    while not is_reached():
        engine.step()
    assert backend.load().waiting == {"not taken in": 2, "waiting": 1, "preempted": 1}.get(state, 0)

    def abort():
        for run in (victim, victim, neighbour) if is_alone else (victim,):
            backend.abort(run)

    if state == "within a step":
        intercept(lambda _, forward: (abort(), forward())[1])
        engine.step()
    else:
        abort()
    heard = len(engine.emitted[victim])
    engine.step()
    assert backend.runs() == ([] if is_alone else [neighbour])
    if is_alone:
        assert backend.load()[:3] == (0, 0, 0) and not engine.queued
    else:
        assert backend.load()[:2] == (1, 0)
        assert engine.answer(neighbour).token_ids == greedy(PROMPTS[0], 20, eos_token_id=None)
    assert len(engine.emitted[victim]) == heard
    assert engine.generate([40] * 31).usage == Usage(31, 1, 0)


def test_runs_count_before_the_engine_has_taken_them_in(bench):
    engine, changes = bench(**SMALL_POOL, max_sequences=3), []
    backend, large = engine.backend, engine.prepare([1] * 30)
    backend.on_change = lambda: changes.append(backend.load())
    assert backend.has_room(large) and not engine.queued
    runs = [engine.start(PROMPTS[0], 2)]
    assert backend.has_room(None) and not backend.has_room(large)
    runs += [engine.start([2], 2), engine.start([3], 2)]
    assert not backend.has_room(None) and backend.runs() == runs and backend.load() == Load(0, 3, 0)
    engine.answer(runs[0])
    assert changes == [Load(3, 0, 3 / 8, 5, 3), Load(0, 0, 0, 5, 6)]
    backend.abort(runs[0])
    assert backend.has_room(large) and not engine.queued


def test_starts_and_aborts_race_with_a_real_model_thread(bench):
    engine, steps = bench(**SMALL_POOL), collections.deque()
    with ThreadPoolExecutor(1) as thread:
        asyncio.run(engine.backend.begin(lambda step: steps.append(thread.submit(step))))
        kept = []
        for number in range(60):
            doomed = engine.start([number, 1, 2], 20, ignore_eos=True)
            kept.append(engine.start([number], 2, ignore_eos=True))
            if number % 2 and steps:
                steps.popleft().result()
            engine.backend.abort(doomed)
        while steps:
            steps.popleft().result()
    assert [engine.answer(run).usage.completion_tokens for run in kept] == [2] * 60


@pytest.mark.parametrize(("fault", "words"), [("raises", "raised IndexError: no such row"), ("NaN", "NaN")])
def test_one_runs_fault_stays_its_own(bench, greedy, intercept, monkeypatch, fault, words):
    engine, checks = bench(block_size=2), []
    monkeypatch.setattr("inferfleet.workers.llm.engine.exit_if_gpu_is_lost", lambda: checks.append(True))

    def around(spans, forward):
        logits = forward()
        for row, span in enumerate(spans):
            if span.sequence.tokens == PROMPTS[2]:
                logits[row] = math.nan
                if fault == "raises":
                    raise IndexError("no such row")
        return logits

    intercept(around)
    answers = [engine.answer(run) for run in [engine.start(prompt) for prompt in PROMPTS]]
    failure = answers.pop(2)
    assert failure.code is Code.INTERNAL and words in failure.message and bool(checks) == (fault == "raises")
    assert [answer.token_ids for answer in answers] == [greedy(PROMPTS[n]) for n in (0, 1, 3)]
    assert engine.backend.cached_length(PROMPTS[2], "") == 0


def test_nan_in_a_failed_runs_blocks_does_not_reach_their_next_owners(reference, folder, tmp_path, kind, greedy):
    poisoned, expected = copy.deepcopy(reference), [greedy(prompt, 4) for prompt in PROMPTS]
    poison = max(set(range(END_ID)).difference(*expected))
    poisoned.get_input_embeddings().weight.data[poison] = math.nan
    poisoned.save_pretrained(shutil.copytree(folder / "1", tmp_path / "1"))
    engine = Bench(tmp_path, kind, **SMALL_POOL)
    assert "NaN" in engine.generate([poison] * 31).message
    failing, *runs = (engine.start(prompt, 4) for prompt in ([poison], *PROMPTS))
    assert [engine.answer(run).token_ids for run in runs] == expected and "NaN" in engine.answer(failing).message


def test_a_step_that_runs_out_of_memory_runs_in_parts(torch, bench, greedy, intercept):
    engine, most = bench(), 2

    def around(spans, forward):
        if sum(span.stop - span.start for span in spans) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward()

    intercept(around)
    runs = [engine.start(prompt) for prompt in PROMPTS]
    assert [engine.answer(run).token_ids for run in runs] == [greedy(prompt) for prompt in PROMPTS]
    most = 0
    assert engine.generate([50, 51, 52]).code is Code.RESOURCE_EXHAUSTED


@pytest.fixture
def with_tokenizer(folder, tmp_path, transformers, kind):
    def load(change):
        shutil.copytree(folder / "1", tmp_path / "1")
        (tmp_path / "1/chat_template.jinja").unlink()
        change(tokenizer := transformers.AutoTokenizer.from_pretrained(folder / "1"))
        tokenizer.save_pretrained(tmp_path / "1")
        return Bench(tmp_path, kind, kv_cache_tokens=64).backend

    return load


def refusal(backend, prompt):
    with pytest.raises(InferenceError) as raised:
        backend.encode(Generation(prompt))
    assert raised.value.code is Code.INVALID_ARGUMENT
    return raised.value.message


def test_text_gets_the_tokenizers_special_tokens_and_chat_only_its_templates(with_tokenizer):
    from tokenizers.processors import TemplateProcessing

    def change(tokenizer):
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("bos $A", special_tokens=[("bos", END_ID)])
        tokenizer.backend_tokenizer.enable_truncation(3)

    backend, plain = with_tokenizer(change), byte_tokenizer().encode
    expected = [[END_ID, *plain("Hello 🙂")], plain("user: Hello\nassistant: "), [0, END_ID]]
    with ThreadPoolExecutor(4) as threads:
        prompts = ["Hello 🙂", HELLO, [0, END_ID]] * 30
        assert list(threads.map(backend.encode, map(Generation, prompts))) == expected * 30


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "refused the messages: roles must alternate"),
        ("{# nothing #}", "has no tokens"),
    ],
)
def test_messages_need_a_template_that_takes_them(with_tokenizer, template, words):
    assert words in refusal(with_tokenizer(lambda tokenizer: setattr(tokenizer, "chat_template", template)), HELLO)


def test_foreign_ids_are_refused_and_so_is_a_huge_prompt_from_its_beginning(bench):
    backend = bench().backend
    for token in (-1, VOCAB_SIZE):
        assert f"token id {token}, and those of model 'm' are 0 to 256" in refusal(backend, [1, token])
    # The tokenizer would raise if it came to the last character.
    text = "word " * 10**6 + "\ud800"
    for prompt in (text, [{"role": "user", "content": text}], HELLO * 10**5, [1] * 10**6):
        assert "more than 1024 tokens" in refusal(backend, prompt)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"dtype": "int8"}, "parameters.dtype: must be one of auto"),
        ({"max_sequences": "many"}, "parameters.max_sequences: must be a whole number"),
        ({"max_model_len": 1}, "parameters.max_model_len: must be at least 2"),
        ({"kv_cache_tokens": 31}, "parameters.kv_cache_tokens: must be at least two blocks of 16"),
        ({"kv_cache_tokens": 10**15}, "lower kv_cache_tokens"),
    ],
)
def test_bad_parameters_are_named(bench, parameters, words):
    with pytest.raises(LoadError, match=words):
        bench(**parameters)


def test_the_model_is_the_version_folder_or_else_the_one_that_is_named(folder, tmp_path, kind, monkeypatch):
    asked = []

    def download(name, revision, **_):
        asked.append((name, revision))
        return folder / "1"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(LoadError, match=r"has no config\.json, and the parameter 'model' names no model"):
        Bench(tmp_path, kind)
    parameters = {"model": "some/model", "revision": "v2", **SMALL_POOL}
    own = Bench(folder, kind, **parameters).backend
    assert not asked
    assert Bench(tmp_path, kind, **parameters).backend.identity == own.identity and asked == [("some/model", "v2")]


def test_a_model_that_cannot_run_fails_to_load(bench, intercept):
    intercept(lambda _, forward: forward() * math.nan)
    with pytest.raises(LoadError, match="first step gave logits that are NaN"):
        bench()
    intercept(lambda *_: 1 / 0)
    with pytest.raises(LoadError, match="first step raised ZeroDivisionError"):
        bench()


def test_without_cuda_a_gpu_slot_falls_back_unless_the_model_insists(torch, folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Bench(folder, "GPU", **SMALL_POOL).generate("Hi", 1).finish
    with pytest.raises(LoadError, match="a PyTorch that can use CUDA"):
        Bench(folder, "GPU", may_use_cpu=False)
