"""vLLM's answer to a completion with several prompts.

Each prompt is a request of its own, perhaps on another replica, and only the API server sees them
all. It answers with the first one's `kv_transfer_params`, so it is made to add the others'.
"""

from typing import Any

from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion

from altkv.transfer.engine.tickets import join_params

_make_response = OpenAIServingCompletion.request_output_to_completion_response


def answer_for_every_prompt() -> None:
    """Call this in the API server's process, before it serves."""

    def make_response(server: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        response = _make_response(server, outputs, *args, **kwargs)
        if len(outputs) > 1:
            response.kv_transfer_params = join_params([one.kv_transfer_params for one in outputs])
        return response

    OpenAIServingCompletion.request_output_to_completion_response = make_response
