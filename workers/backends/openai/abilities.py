"""Refuses tools that llama.cpp's chat template would silently drop, and images for a model that cannot see.

It is asked each time, since it may have been restarted with another template.
"""

from typing import Any

from ....schemas.wire.generation import Generation
from .chat import function_by_schema
from .client import EngineClient
from .images import images_in
from .served import Dialect, unsupported


async def check_abilities(client: EngineClient, dialect: Dialect, generation: Generation) -> None:
    if dialect is not Dialect.LLAMA_CPP or not generation.is_chat:
        return
    messages: Any = generation.prompt
    may_call = generation.chat.callable_functions and not function_by_schema(generation.chat, dialect)
    has_called, has_images = any("tool_calls" in message for message in messages), any(images_in(generation))
    if not (may_call or has_called or has_images):
        return
    props = await client.ask_if_there("/props")
    if has_images and props.get("modalities", {}).get("vision") is False:
        raise unsupported(dialect, "'image_url' with this model")
    lacks_calls = props.get("chat_template_caps", {}).get("supports_tool_calls") is False
    if (may_call or has_called) and lacks_calls and not props.get("chat_template_tool_use"):
        what = "'tools', unless 'tool_choice' names one" if may_call else "'tool_calls' in 'messages'"
        raise unsupported(dialect, f"{what}: its chat template knows nothing of tools")
