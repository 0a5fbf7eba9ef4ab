"""Input files for OpenAI's Batch API, and what comes of them."""

import json

from support.waiting import wait_until

EMBEDDINGS = "/v1/embeddings"


def line_for(custom_id, body, url=EMBEDDINGS):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def embedding_lines(texts, model="embedder"):
    return [line_for(text, {"model": model, "input": text}) for text in texts]


def start_batch(client, lines, endpoint=EMBEDDINGS, completion_window="24h", **options):
    content = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    file = client.files.create(file=("input.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **options
    )


def batch_when(client, batch, condition):
    return wait_until(lambda: condition(found := client.batches.retrieve(batch.id)) and found, 90)


def outcome_of(client, batch):
    """The batch once it has ended, and the lines of its output and error files."""
    batch = batch_when(client, batch, lambda found: found.status in ("completed", "failed", "expired", "cancelled"))
    contents = [
        client.files.content(name).content if name else b"" for name in (batch.output_file_id, batch.error_file_id)
    ]
    output, errors = ([json.loads(line) for line in content.splitlines()] for content in contents)
    counts = batch.request_counts
    assert (counts.completed, counts.failed, counts.total) == (len(output), len(errors), len(output) + len(errors))
    return batch, output, errors
