"""Trains an agent that is written with the OpenAI Agents SDK (pip install openai-agents), which is used unchanged.

rollforge train --env examples/outside_agent.py:Shop --model Qwen/Qwen2.5-0.5B-Instruct
"""

import random
import re

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

set_tracing_disabled(True)  # or the library would send every episode to OpenAI

GOODS = ["pen", "cup", "map", "hat"]
MODELS = {"chat": OpenAIChatCompletionsModel, "responses": OpenAIResponsesModel}


class Shop:
    """An environment whose agent looks up a price and returns an order's total. A wrong answer gets one retry."""

    def __init__(self, task, api="responses"):
        self.task = task
        self.api = api
        self.attempt_count = 0

    @staticmethod
    def tasks(split):
        rng = random.Random(split)
        orders = [
            (rng.choice(GOODS), rng.randint(2, 9), rng.randint(2, 9)) for _ in range(200 if split == "train" else 20)
        ]
        return [
            {"prompt": f"What do {count} {good}s cost?", "good": good, "price": price, "answer": count * price}
            for good, count, price in orders
        ]

    async def agent(self, base_url, messages):
        @function_tool
        def price_of(good: str) -> str:
            """The price of one pen, cup, map or hat."""
            return str(self.task["price"]) if good == self.task["good"] else "Not in stock."

        async with AsyncOpenAI(base_url=base_url, api_key="none") as client:
            model = MODELS[self.api]("policy", client)
            clerk = Agent("clerk", instructions="End your answer with the total.", tools=[price_of], model=model)
            try:
                while self.attempt_count < 2:
                    self.attempt_count += 1
                    result = await Runner.run(clerk, messages, max_turns=4)
                    if self._is_correct(result.final_output):
                        break
                    messages = [*result.to_input_list(), {"role": "user", "content": "That is wrong. Try again."}]
            except (MaxTurnsExceeded, ModelBehaviorError):  # the model's fault, so it is scored and not a failure
                return ""
        return result.final_output

    def reward(self, reply):
        return self._is_correct(reply) / self.attempt_count

    def _is_correct(self, reply):
        return re.findall(r"\d+", reply)[-1:] == [str(self.task["answer"])]
