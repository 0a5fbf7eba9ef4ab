"""Classifiers served by --model, against transformers' pipelines."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.batch import scored
from support.hub_models import save_bert, save_image_classifier
from support.waiting import wait_until

transformers = pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")

TEXTS = ["Ada Lovelace lives in London", "é 語", "", "http://127.0.0.1:1/"]
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    folder = shared_cluster.folder
    save_bert(folder / "text", "ForSequenceClassification", num_labels=3)
    save_bert(folder / "token", "ForTokenClassification", id2label={0: "O", 1: "B-PER", 2: "I-PER"})
    # In a repository, where it can have the rest of a configuration.
    save_image_classifier(shared_cluster.repository / "image/1")
    (shared_cluster.repository / "image/config.pbtxt").write_text('backend: "hub" max_batch_size: 4')
    assert "serving 3 of 3" in shared_cluster.up("--model", folder / "text", "--model", folder / "token").log
    return shared_cluster


def predict(fleet, model, **body):
    return fleet.request("POST", f"/v2/models/{model}/predict", body)


def near(results):
    return [result | {"score": pytest.approx(result["score"], abs=1e-5)} for result in results]


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_texts_get_the_labels_of_the_pipeline_whoever_shares_their_batch(fleet):
    pipeline = transformers.pipeline("text-classification", str(fleet.folder / "text"))
    calls = [(text, top_k) for text in TEXTS for top_k in (1, 2, 9, None)]
    with ThreadPoolExecutor(len(calls)) as threads:
        found = list(threads.map(lambda call: predict(fleet, "text", text=call[0], top_k=call[1]).json, calls))
    assert found == [near(pipeline([text], top_k=top_k)[0]) for text, top_k in calls]
    assert predict(fleet, "text", text="a", text_pair="b").json == near([pipeline({"text": "a", "text_pair": "b"})])


@pytest.mark.parametrize("strategy", [{}, {"aggregation_strategy": "simple"}, {"aggregation_strategy": "max"}])
def test_tokens_get_the_entities_of_the_pipeline(fleet, strategy):
    pipeline = transformers.pipeline("token-classification", str(fleet.folder / "token"))
    found = [predict(fleet, "token", text=text, **strategy).json for text in TEXTS]
    assert found == [near(pipeline([text], **strategy)[0]) for text in TEXTS] and any(found)


@pytest.mark.parametrize("model", ["text", "token"])
def test_a_long_text_is_refused_unless_it_may_be_cut(fleet, model):
    # The tokenizer allows more than the model has positions for.
    refusal = predict(fleet, model, text="word " * 31)
    assert refusal.status == 400 and "has 33 tokens, and the model's limit is 32 tokens" in refusal.json["error"]
    assert predict(fleet, model, text="word " * 50_000, truncate=True).json == near(
        predict(fleet, model, text="word " * 30).json
    )


def test_a_long_pair_is_cut_as_the_pipeline_cuts_it(fleet):
    pipeline = transformers.pipeline("text-classification", str(fleet.folder / "text"))
    wanted = pipeline({"text": "a cat " * 60, "text_pair": "rain falls " * 40}, truncation=True, max_length=32)
    found = predict(fleet, "text", text="a cat " * 15_000, text_pair="rain falls " * 9000, truncate=True)
    assert found.json == near([wanted])


def test_images_as_people_save_them_get_the_labels_of_the_pipeline(fleet):
    pipeline = transformers.pipeline("image-classification", str(fleet.repository / "image/1"))
    photo, grey, turned = Image.fromarray(PIXELS), Image.fromarray(PIXELS[..., 0]), Image.Exif()
    turned[0x0112] = 6
    files = [encoded(photo, kind) for kind in ("PNG", "JPEG", "WEBP", "GIF")]
    files += [encoded(photo.convert("RGBA"), "PNG"), encoded(photo.convert("CMYK"), "JPEG", exif=turned)]
    pairs = [(file, Image.open(io.BytesIO(file))) for file in files]
    pairs.append((encoded(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), "PNG"), grey))
    for file, image in pairs:
        assert predict(fleet, "image", image=base64.b64encode(file).decode()).json == near(pipeline(image))
    assert len(predict(fleet, "image", image=base64.b64encode(files[0]).decode(), top_k=99).json) == 7


def test_what_is_not_an_image_is_refused_with_the_cause(fleet):
    files = {
        b"http://127.0.0.1:1/a.png": "must be a file in one of the formats",
        encoded(Image.fromarray(PIXELS), "PNG")[:500]: "truncated",
        encoded(Image.new("1", (8001, 8000)), "PNG"): "the limit is 64000000 pixels",
        encoded(Image.new("1", (4000, 1)), "PNG"): "the limit is 100 to 1",
    }
    for file, cause in files.items():
        response = predict(fleet, "image", image=base64.b64encode(file).decode())
        assert response.status == 400 and cause in response.json["error"]
    wait_until(lambda: fleet.metric("nv_inference_request_failure", "image", reason="OTHER") == len(files))
    assert fleet.metric("nv_inference_request_failure", "image", reason="BACKEND") == 0


def test_batch_gives_the_answers_of_predict(fleet, tmp_path):
    texts = ["Ada lives in Ely", "a " * 100, "007"]
    results = scored(fleet, tmp_path, "text", [{"text": text} for text in texts], "--value=top_k=2")
    assert "limit" in results[1]["error"]
    for row in 0, 2:
        assert results[row]["output"] == near(predict(fleet, "text", text=texts[row], top_k=2).json)
