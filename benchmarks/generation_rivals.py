"""What generation.py compares with: transformers in this process, and llama.cpp's server with a Q8_0 file."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import servers

from inferfleet.cli.up.fleet import free_port

# For each of llama.cpp's sequences.
_CONTEXT = 512


def load(name, threads=None):
    from inferfleet.workers.backends.huggingface.libraries import torch, transformers

    if threads:
        torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def generate(model, asks):
    """One batch, padded on the left. It runs until the longest answer ends, and only what was asked for counts."""
    import torch

    width = max(len(ask.prompt) for ask in asks)
    ids = torch.tensor([[0] * (width - len(ask.prompt)) + ask.prompt for ask in asks])
    mask = torch.tensor([[0] * (width - len(ask.prompt)) + [1] * len(ask.prompt) for ask in asks])
    count = max(ask.count for ask in asks)
    with torch.inference_mode():
        rows = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=count, eos_token_id=None)
    return [row[width : width + ask.count] for row, ask in zip(rows.tolist(), asks, strict=True)]


@contextlib.contextmanager
def continuous_batching(name, page_size=32, max_batch_tokens=96):
    """It changes its model's attention, so it has a model of its own. Its default pool takes most of the memory."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    sizes = ContinuousBatchingConfig(
        page_size=page_size, num_blocks=16384 // page_size, max_batch_tokens=max_batch_tokens, allow_block_sharing=False
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    with load(name)[0].continuous_batching_context_manager(greedy, continuous_batching_config=sizes) as manager:

        def run(asks):
            ids = [manager.add_request(ask.prompt, max_new_tokens=ask.count) for ask in asks]
            results = {result.request_id: result for result in (manager.get_result(timeout=600) for _ in asks)}
            return [results[request_id].generated_tokens for request_id in ids]

        yield run


def find_llama_server():
    return shutil.which("llama-server") or shutil.which(servers.CACHE / "llama-cpp/bin/llama-server")


def llama_cpp(program, gguf, threads, slots):
    """Starts its server, with the default KV cache and attention."""
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} --offline -t {threads} -tb {threads} -np {slots} -c {slots * _CONTEXT}"
    return servers.running([program, "-m", gguf, *options.split(), "--cache-ram", 0], port, ready_path="/health")


def quantise(llama_server, gguf):
    """Writes a Q8_0 file beside an F32 one, with the llama-quantize that is beside the server."""
    program, path = Path(llama_server).with_name("llama-quantize"), gguf.with_suffix(".q8_0.gguf")
    subprocess.run([program, gguf, path, "Q8_0"], check=True, capture_output=True)
    return path


def write_gguf(model, tokenizer, path):
    """For a plain Llama with a byte-level tokenizer. It names no token as the end, so that no answer stops early."""
    import gguf

    config = model.config
    assert config.model_type == "llama" and config.rope_parameters["rope_type"] == "default", "this one needs --gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    # llama.cpp also knows the usual ends by their spelling.
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    writer.add_token_list(
        [f"<{i}>" if i in tokenizer.added_tokens_decoder else token for i, token in enumerate(tokens)]
    )
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_eos_token_id(config.vocab_size - 1)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours in a head, and transformers its two halves.
            values = (
                values.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2).reshape(values.shape)
            )
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
