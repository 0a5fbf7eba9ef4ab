"""A real OpenAI-compatible engine: conda-forge's llama.cpp, installed into the user's cache on first use."""

import fcntl
import os
import shutil
import string
import subprocess
from pathlib import Path

import numpy as np
import pytest

CONTEXT, SLOTS = 32768, 4
SPECIAL = "<|turn|>"
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
# A call starts with one letter, so that a bias can make the model begin one.
CALL_START = "語"
TOOLS_TEMPLATE = """{% for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}{% for m in messages %}{{ m.role }}:
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}
{%- for call in m.tool_calls or [] -%}
語{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</call>
{%- endfor %}</s>
{% endfor %}{% if add_generation_prompt %}assistant:
{% if reasoning_effort == 'high' %}<think>{% endif %}{% endif %}"""


def find_llama_server():
    if path := shutil.which("llama-server"):
        return path
    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inferfleet", "llama-cpp")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "bin/llama-server").exists():
            installer = shutil.which("micromamba") or shutil.which("conda")
            if not installer:
                pytest.skip("needs llama-server on the PATH, or micromamba or conda to install it")
            options = ["-q", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge"]
            subprocess.run([installer, "create", *options, "llama.cpp=*=cpu*"], check=True)
    return str(prefix / "bin/llama-server")


def llama_server(model):
    """Its command, which still needs a port."""
    options = f"--host 127.0.0.1 --offline --metrics -t 1 -c {CONTEXT * SLOTS} -np {SLOTS} --cache-ram 0 --no-warmup"
    return [find_llama_server(), "-m", str(model), *options.split()]


def tiny_gguf(path, width=32, template=_TEMPLATE):
    """A Llama of one layer with random weights. It writes letters, spaces and SPECIAL, and never ends by itself."""
    import gguf

    kinds = gguf.TokenType
    vocabulary = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    vocabulary |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    letters = "▁é語" + string.ascii_lowercase
    vocabulary |= dict.fromkeys(letters, kinds.NORMAL)
    # In the place of a letter that it often writes.
    vocabulary = dict((SPECIAL, kinds.CONTROL) if token == "g" else (token, kind) for token, kind in vocabulary.items())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(vocabulary))
    writer.add_token_types(list(vocabulary.values()))
    writer.add_chat_template(template)

    random = np.random.default_rng(0)
    squares = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    tensors = {f"blk.0.{name}": random.normal(0, 0.3, (width, width)) for name in squares}
    tensors |= {name: np.ones(width) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    tensors |= {name: random.normal(0, 1, (len(vocabulary), width)) for name in ("token_embd", "output")}
    # One feature is always large, and counts against every token that is not a letter.
    tensors["token_embd"][:, 0], tensors["output"][:, 0] = 30, 0
    tensors["blk.0.attn_output"][0] = tensors["blk.0.ffn_down"][0] = 0
    tensors["blk.0.attn_norm"][1:] = tensors["blk.0.ffn_norm"][1:] = 5
    tensors["output"][: -len(letters), 0] = -100
    tensors["output"][:, 1:] *= 0.5
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
