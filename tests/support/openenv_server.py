"""Serves two environments with the real `openenv` package, on the listening socket whose descriptor is argv[1]."""

import socket
import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class CounterAction(Action):
    """Add to the counter."""

    amount: int


class CounterObservation(Observation):
    text: str


class Counter(Environment):
    state = State()

    def list_splits(self):
        return ["train", "test"]

    def num_tasks(self, split):
        return 3 if split == "train" else 1

    def reset(self, seed=None, split=None, index=None):
        self.total = 0
        return CounterObservation(text=f"{split} {index} {seed}", metadata={"answer": 3})

    def step(self, action):
        if action.amount < 0:
            raise ValueError("amount is negative")
        self.total += action.amount
        return CounterObservation(text=f"total={self.total}", reward=action.amount / 4, done=self.total >= 3)


class Echo(MCPEnvironment):
    state = State()

    def __init__(self):
        server = FastMCP("echo")

        @server.tool
        def echo(text: str) -> str:
            """Return the text."""
            if not text:
                raise ValueError("text is empty")
            return text

        super().__init__(server)

    def reset(self, seed=None):
        return Observation()

    def _step_impl(self, action, timeout_s=None):
        return Observation()


application = FastAPI()
application.mount("/counter", create_fastapi_app(Counter, CounterAction, CounterObservation))
application.mount("/echo", create_fastapi_app(Echo, CallToolAction, CallToolObservation))
uvicorn.Server(uvicorn.Config(application, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
