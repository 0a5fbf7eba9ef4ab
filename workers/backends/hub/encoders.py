"""Embedders and rerankers. A batch's texts are tokenized here, and its engine runs them in groups of one length."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from ....schemas.config.hub import DOCUMENT, EMBEDDING, PROMPT_TOKENS, QUERY, SCORE, TEXT
from ....schemas.config.model_config import Config
from ....schemas.errors import InferenceError, invalid, quoted
from ....schemas.wire.arrays import Array, from_array, to_array
from ....schemas.wire.messages import Request
from ...model.outcomes import Outcome, Result
from ..base import Backend, Context
from ..joined import as_text
from .describing import choose_batch_size, describe
from .engine import Item, Row
from .export_cache import load_engine
from .texts import first_tokens, most_characters, shorten_pair, too_long

# For each request, its rows or why it is refused.
Batch = list[list[Row] | InferenceError]


class _Encoder(Backend):
    may_keep_state = False
    takes_any_rows = checks_requests = True
    # What a message calls one row.
    _row = ""
    _other_remedy = ""

    def __init__(self, config: Config, context: Context, *, takes_pairs: bool) -> None:
        self._engine = load_engine(config, context, takes_pairs=takes_pairs)
        self._facts, self.overlaps = self._engine.facts, self._engine.overlaps

    @abstractmethod
    def _items(self, request: Request, truncates: bool) -> list[Item]: ...

    @abstractmethod
    def _outputs(self, results: Array) -> dict[str, Array]: ...

    def gather(self, requests: list[Request]) -> Batch:
        batch: Batch = []
        for request in requests:
            try:
                batch.append(self._rows(request))
            except InferenceError as error:
                batch.append(error.with_traceback(None))
        return batch

    def _rows(self, request: Request) -> list[Row]:
        if type(truncates := request.parameters.get("truncate", False)) is not bool:
            raise invalid(f"'truncate' must be true or false, not {quoted(truncates)}")
        truncates |= "max_tokens_per_doc" in request.parameters
        prompt, rows = self._prompt(request), list[Row]()
        for item in self._items(request, truncates):
            rows.append(row := self._engine.prepare(item, prompt, truncates=truncates))
            if row.tokens > self._facts.limit and not truncates:
                what = self._row.format(quoted(item if isinstance(item, str) else item[1]))
                raise invalid(too_long(what, self._facts.limit, row.tokens) + self._other_remedy)
        return rows

    def _prompt(self, request: Request) -> str:
        if (name := request.parameters.get("prompt_name")) is None:
            return self._facts.default_prompt
        # sentence-transformers gives every model two empty ones.
        if not any(self._facts.prompts.values()):
            raise invalid("'prompt_name' cannot be used: the model's files have no prompts. Put any prefix in the text")
        if name not in self._facts.prompts:
            raise invalid(f"'prompt_name' must be one of {sorted(self._facts.prompts)}, not {quoted(name)}")
        return self._facts.prompts[name]

    def _texts(self, request: Request, name: str, truncates: bool) -> list[str]:
        tensor, most = next(t for t in request.inputs if t.name == name), most_characters(self._facts.limit)
        texts = as_text(name, to_array(tensor)).ravel().tolist()
        if not truncates and (text := next((text for text in texts if len(text) > most), None)):
            raise invalid(too_long(f"the {name} {quoted(text)}", self._facts.limit))
        return [text[:most] for text in texts]

    def run(self, batch: Batch) -> tuple[Batch, Callable[[], Array]]:
        return batch, self._engine.start([row for rows in batch if isinstance(rows, list) for row in rows])

    def wait(self, produced: tuple[Batch, Callable[[], Array]]) -> tuple[Batch, Array]:
        return produced[0], produced[1]()

    def scatter(self, produced: tuple[Batch, Array], requests: list[Request]) -> Sequence[Outcome]:
        (batch, results), outcomes, start = produced, list[Outcome](), 0
        for request, rows in zip(requests, batch, strict=True):
            if isinstance(rows, InferenceError):
                outcomes.append(rows)
                continue
            outputs = self._outputs(results[start : (start := start + len(rows))])
            outputs[PROMPT_TOKENS] = np.array([min(row.tokens, self._facts.limit) for row in rows], np.int32)[:, None]
            outcomes.append(Result([from_array(name, outputs[name]) for name in request.outputs]))
        return outcomes


class Embedder(_Encoder):
    _row = "the text {}"

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context, takes_pairs=False)
        outputs = {EMBEDDING: ("TYPE_FP32", self._facts.size), PROMPT_TOKENS: ("TYPE_INT32", 1)}
        describe(config, [TEXT], outputs, choose_batch_size(config, context))

    def _items(self, request: Request, truncates: bool) -> list[Item]:
        return [*self._texts(request, TEXT, truncates)]

    def _outputs(self, results: Array) -> dict[str, Array]:
        return {EMBEDDING: results}


class Reranker(_Encoder):
    _row = "the query with the document {}"
    # Cohere's client has only this.
    _other_remedy = ", or set 'max_tokens_per_doc'"

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context, takes_pairs=True)
        outputs = {SCORE: ("TYPE_FP64", 1), PROMPT_TOKENS: ("TYPE_INT32", 1)}
        describe(config, [QUERY, DOCUMENT], outputs, choose_batch_size(config, context))

    def _items(self, request: Request, truncates: bool) -> list[Item]:
        queries, documents = (self._texts(request, name, truncates) for name in (QUERY, DOCUMENT))
        if (most := request.parameters.get("max_tokens_per_doc")) is not None:
            if type(most) is not int or most < 1:
                raise invalid(f"'max_tokens_per_doc' must be a whole number above 0, not {quoted(most)}")
            documents = [first_tokens(document, self._engine.offsets(document), most) for document in documents]
        pairs = zip(queries, documents, strict=True)
        return [shorten_pair(*pair, self._engine.offsets, self._facts.limit) if truncates else pair for pair in pairs]

    def _outputs(self, results: Array) -> dict[str, Array]:
        # The sigmoid. In FP32 the best documents would all score 1, and lose their order.
        return {SCORE: np.exp(-np.logaddexp(0, -results.astype(np.float64)))}
