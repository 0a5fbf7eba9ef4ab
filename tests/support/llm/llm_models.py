"""Small language models with random weights, made without the hub."""

import functools

END = "<|end|>"
# Ids 0 to 255 are the bytes, in the tokenizer's own order.
END_ID, VOCAB_SIZE = 256, 257
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": END_ID,
    "pad_token_id": None,
    # With tied weights, a random model only repeats its last token.
    "tie_word_embeddings": False,
    # Ten times the usual, so that every token in view changes the answer.
    "initializer_range": 0.2,
}
_GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}


@functools.cache
def byte_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=CHAT_TEMPLATE)


def tiny_model(folder, family="llama", seed=0, **config):
    """`family` is a `model_type` of transformers, and `config` overrides that family's settings."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    settings = _COMMON | ({} if family == "gpt2" else _GROUPED) | config
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
        # Biases and norms start as constants, which would hide one that was left out.
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
