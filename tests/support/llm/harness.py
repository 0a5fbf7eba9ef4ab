"""The llm backend in the test's own process, a step at a time, and the fixtures of the tests that use it."""

import asyncio
import collections

import pytest

from inferfleet.schemas.errors import InferenceError
from inferfleet.schemas.wire.chat import parse_chat_options
from inferfleet.schemas.wire.generation import Generation, Progress
from inferfleet.schemas.wire.sampling import Sampling
from inferfleet.workers.backends import load_backend
from inferfleet.workers.backends.base import Context
from inferfleet.workers.generation.generator import Run
from inferfleet.workers.placement import Slot
from support.llm.llm_models import byte_tokenizer, tiny_model

# Eight blocks of four tokens.
SMALL_POOL = {"block_size": 4, "kv_cache_tokens": 32}


class Bench:
    """Stands where the batcher and the model's thread do."""

    def __init__(self, folder, kind, may_use_cpu=True, **parameters):
        written = {name: {"string_value": str(value)} for name, value in parameters.items()}
        config = {"name": "m", "backend": "llm", "default_model_filename": "", "parameters": written}
        self.backend = load_backend(config, Context(folder, 1, Slot("test", kind, 0, may_use_cpu), 1, None))
        self.queued, self.emitted = collections.deque(), {}
        asyncio.run(self.backend.begin(self.queued.append))

    def prepare(self, prompt, max_tokens=8, tenant="", chat=None, **sampling):
        sampling, chat = Sampling(max_tokens, **{"temperature": 0} | sampling), parse_chat_options(chat or {})
        generation = Generation(prompt, sampling, tenant=tenant, chat=chat)
        emitted, tokens = [], self.backend.encode(generation)
        run = Run(generation, tokens, emitted.append, self.backend.plan(generation, tokens))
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
    from inferfleet.workers.backends.llm.model.runner import Runner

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
