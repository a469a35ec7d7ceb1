"""An MCP server with a counter, written with the official SDK. As a script, it serves stdio."""

import os
import subprocess

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError


def make_counter_server():
    server = MCPServer("counter", log_level="CRITICAL")
    amounts = []

    @server.tool()
    def add(amount: int) -> str:
        """Add to the counter."""
        if amount < 0:
            raise ToolError("amount is negative")
        amounts.append(amount)
        return f"total={sum(amounts)}"

    @server.tool()
    def inspect_process() -> dict:
        """Start a background process, and return both process ids and the environment variables."""
        child = subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        return {"pids": [os.getpid(), child.pid], "variables": dict(os.environ)}

    @server.tool()
    def crash() -> str:
        """Exit without a response."""
        os.write(2, b"out of memory\n")
        os._exit(1)

    return server


if __name__ == "__main__":
    make_counter_server().run()
