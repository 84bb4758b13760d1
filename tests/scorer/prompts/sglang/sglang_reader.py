"""Gives SGLang's token ids for request bodies, from its own classes and with no model.

SGLang's Python runs this file. Each line of its input is a job, and each line of output has a job's ids.
"""

import asyncio
import copy
import json
import logging
import sys
import traceback
from functools import cache
from types import SimpleNamespace

from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, ResponsesRequest, TokenizeRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.entrypoints.openai.serving_tokenize import OpenAIServingTokenize
from sglang.srt.hf_transformers.tokenizer import get_tokenizer
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.server_args import ServerArgs


class Reader:
    def __init__(self, folder, flags):
        runtime_context.reset_context()
        args = ServerArgs(model_path=folder, device="cpu", attention_backend="torch_native", **flags)
        runtime_context.publish(args, role="tokenizer")
        self.tokenizer = get_tokenizer(folder)
        manager = SimpleNamespace(
            server_args=args,
            tokenizer=self.tokenizer,
            processor=None,
            mm_processor=None,
            model_path=folder,
            served_model_name="small",
            model_config=ModelConfig.from_server_args(args),
            config_value=runtime_context.get_context().config_leaf,
        )
        templates = TemplateManager()
        templates.initialize_templates(manager, folder, flags.get("chat_template"))
        self.chat = OpenAIServingChat(manager, templates)
        # For gpt-oss this downloads a vocabulary, so it is made only when it is needed.
        self.responses = cache(lambda: OpenAIServingResponses(manager, templates))
        self.tokenize = OpenAIServingTokenize(manager, templates)

    def ids(self, api, body):
        """Returns None if SGLang refuses the body."""
        try:
            prompt = self._prompt(api, {"model": "small"} | copy.deepcopy(body))
        except Exception:
            return None
        return self._encoded(prompt)

    def _encoded(self, prompt):
        if isinstance(prompt, list):
            return [self._encoded(each) for each in prompt]
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    def _prompt(self, api, body):
        if "prompt" in body:
            return body["prompt"]
        if api == "tokenize":
            return asyncio.run(self.tokenize._tokenize_chat_request(TokenizeRequest(**body)))
        if api == "responses":
            made = self.responses()._make_request(ResponsesRequest(**body), None, self.tokenizer)
            return asyncio.run(made)[2][0]
        if api == "messages":
            given = AnthropicMessagesRequest(**body)
            request = AnthropicServing(self.chat)._convert_to_chat_completion_request(given)
        else:
            request = ChatCompletionRequest(**body)
        if problem := self.chat._validate_request(request):
            raise ValueError(problem)
        generation, _ = self.chat._convert_to_internal_request(request)
        return generation.input_ids or generation.text


if __name__ == "__main__":
    logging.disable()
    output, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        job = json.loads(line)
        try:
            reader = Reader(job["folder"], job["flags"])
        except Exception:
            traceback.print_exc()
            print("null", file=output, flush=True)
            continue
        print(json.dumps([reader.ids(api, body) for api, body in job["cases"]]), file=output, flush=True)
