"""Classifiers of texts, tokens and images. Each is a plain function around transformers' pipeline."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta, Struct

from ....schemas.config.hub import Kind
from ....schemas.config.model_config import Config
from ..base import Context
from ..function.backend import FunctionBackend
from ..huggingface.libraries import transformers
from .describing import choose_batch_size
from .images import open_image
from .loading import NO_LIMIT, Source, offsets_by, position_limit
from .texts import most_characters, shorten_pair, too_long

_Count = Annotated[int, Meta(ge=1, description="How many labels to give, the likeliest first; null gives all")] | None
_Truncate = Annotated[bool, Meta(description="Cut a text that is over the model's limit, and do not refuse it")]


class TextRequest(Struct, forbid_unknown_fields=True):
    text: str
    text_pair: str | None = None
    top_k: _Count = 1
    truncate: _Truncate = False


class TokensRequest(Struct, forbid_unknown_fields=True):
    text: str
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = "none"
    truncate: _Truncate = False


class ImageRequest(Struct, forbid_unknown_fields=True):
    image: bytes
    top_k: _Count = 5


class Label(TypedDict):
    label: str
    score: float


class Entity(TypedDict, total=False):
    entity: str
    entity_group: str
    score: float
    index: int
    word: str
    start: int
    end: int


class _Classifier:
    def __init__(self, source: Source, kind: Kind, model: Any, batch_size: int, **preprocessors: Any) -> None:
        self._pipeline = transformers.pipeline(kind.value, model=model, device=source.device, **preprocessors)
        # On a CPU, padding costs more than joining saves.
        self._joins, self.max_batch_size = source.device.type == "cuda", batch_size

    def _run(self, inputs: Iterable[Any], **options: Any) -> list[Any]:
        return list(self._pipeline(inputs, batch_size=self.max_batch_size if self._joins else 1, **options))


class _OfTexts(_Classifier):
    def __init__(self, source: Source, kind: Kind, model: Any, batch_size: int) -> None:
        self._tokenizer = tokenizer = source.tokenizer()
        self._limit = tokenizer.model_max_length = position_limit(model, min(tokenizer.model_max_length, NO_LIMIT))
        super().__init__(source, kind, model, batch_size, tokenizer=tokenizer)
        self._joins &= tokenizer.pad_token is not None

    def _checked(self, texts: list[str], truncates: bool) -> list[str]:
        """Raises ValueError, which is a 400, for a text that the pipeline would cut unasked."""
        most = most_characters(self._limit)
        if not truncates:
            if max(map(len, texts)) > most:
                raise ValueError(too_long("the text", self._limit))
            if (tokens := len(self._tokenizer(*texts, verbose=False)["input_ids"])) > self._limit:
                raise ValueError(too_long("the text", self._limit, tokens))
        texts = [text[:most] for text in texts]
        if truncates and len(texts) == 2:
            return [*shorten_pair(texts[0], texts[1], partial(offsets_by, self._tokenizer), self._limit)]
        return texts


class _TextClassifier(_OfTexts):
    def __call__(self, requests: list[TextRequest]) -> list[list[Label]]:
        inputs = []
        for request in requests:
            texts = [request.text] if request.text_pair is None else [request.text, request.text_pair]
            inputs.append(dict(zip(("text", "text_pair"), self._checked(texts, request.truncate), strict=False)))
        results = self._run(inputs, top_k=None, truncation=True)
        return [labels[: request.top_k] for request, labels in zip(requests, results, strict=True)]


class _TokenClassifier(_OfTexts):
    def __call__(self, requests: list[TokensRequest]) -> list[list[Entity]]:
        texts, results = [self._checked([r.text], r.truncate)[0] for r in requests], dict[int, Any]()
        for strategy in {request.aggregation_strategy for request in requests}:
            chosen = [index for index, request in enumerate(requests) if request.aggregation_strategy == strategy]
            found = self._run([texts[index] for index in chosen], aggregation_strategy=strategy)
            results |= zip(chosen, found, strict=True)
        return [results[index] for index in range(len(requests))]


class _ImageClassifier(_Classifier):
    def __call__(self, requests: list[ImageRequest]) -> list[list[Label]]:
        # Decoded, since the pipeline would open a string as a URL or a path; and one by one, since each may be large.
        results = self._run((open_image(r.image) for r in requests), top_k=self._pipeline.model.config.num_labels)
        return [labels[: request.top_k] for request, labels in zip(requests, results, strict=True)]


class ClassifierBackend(FunctionBackend):
    def __init__(self, config: Config, context: Context, kind: Kind) -> None:
        self._kind = kind
        super().__init__(config, context)

    def _target(self, config: Config, context: Context) -> Any:
        source, kind, size = Source(config, context), self._kind, choose_batch_size(config, context)
        with source.loading():
            if kind is Kind.TEXT_CLASSIFICATION:
                model = source.model(transformers.AutoModelForSequenceClassification)
                return _TextClassifier(source, kind, model, size)
            if kind is Kind.TOKEN_CLASSIFICATION:
                return _TokenClassifier(source, kind, source.model(transformers.AutoModelForTokenClassification), size)
            model = source.model(transformers.AutoModelForImageClassification)
            processor = transformers.AutoImageProcessor.from_pretrained(source.folder, **source.options)
            return _ImageClassifier(source, kind, model, size, image_processor=processor)
