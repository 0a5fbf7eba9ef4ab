"""Models with random weights whose chat templates write tools and reasoning as each family's do."""

from support.llm.llm_models import END, byte_tokenizer, tiny_model

_TOOLS = "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
_PROMPT = "{% if add_generation_prompt %}assistant: {% endif %}"


def _template(calls, prompt=_PROMPT):
    turn = "{{ m.role }}: {{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}" + END
    return _TOOLS + "{% for m in messages %}" + turn + "{% endfor %}" + prompt


def _each(call, separator=""):
    return (
        "{% for c in m.tool_calls %}{% if not loop.first %}{{ '" + separator + "' }}{% endif %}" + call + "{% endfor %}"
    )


_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_TAGGED = _each(f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}\n</tool_call>', "\\n")
_ONLY_ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at most') }}{% endif %}"
_SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
_LISTED = _each(f'{_SHORT_ID}{{"name": "{_NAME}", "arguments": {_ARGUMENTS}, "id": "{{{{ c.id }}}}"}}', ", ")
_MAY_THINK = _PROMPT + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
# The template, and the tokens that it adds: ordinary ones, and special ones.
FAMILIES = {
    "plain": (None, [], []),
    "qwen": (_template(_TAGGED, _MAY_THINK), ["<tool_call>", "</tool_call>", "<think>", "</think>"], []),
    "r1": (_template("", "{% if add_generation_prompt %}assistant: <think>\n{% endif %}"), [], []),
    "llama": (
        _template(_ONLY_ONE + _each(f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}')),
        [],
        ["<|python_tag|>"],
    ),
    "mistral": (_template(f"[TOOL_CALLS] [{_LISTED}]"), [], ["[TOOL_CALLS]"]),
    "magistral": (
        _template(_each(f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_ARGUMENTS}")) + "{# [THINK] #}",
        [],
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
    ),
}


def chat_model(folder, family):
    """Writes the model, and returns its tokenizer."""
    import copy

    template, ordinary, special = FAMILIES[family]
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.add_tokens(ordinary), tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template = template or tokenizer.chat_template
    # Real models too have more rows than tokens.
    tiny_model(folder, vocab_size=len(tokenizer) + 3, max_position_embeddings=4096)
    tokenizer.save_pretrained(folder)
    return tokenizer
