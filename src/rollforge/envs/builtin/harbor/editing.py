"""The tools that read and edit files in the agent's sandbox."""

from collections.abc import Mapping

from rollforge.sandbox.api import Sandbox
from rollforge.types import ToolSchema

_MAX_FILE_BYTES = 8 << 20


def _build_schema(name: str, description: str, *parameter_names: str) -> ToolSchema:
    properties = {parameter_name: {"type": "string"} for parameter_name in parameter_names}
    parameters = {"type": "object", "properties": properties, "required": list(parameter_names)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


EDITING_TOOLS = [
    _build_schema("read_file", "Returns the text of a file.", "path"),
    _build_schema("write_file", "Creates or overwrites a file.", "path", "content"),
    _build_schema("edit_file", "Replaces the only occurrence of old_text in a file.", "path", "old_text", "new_text"),
]


async def run_editing_tool(sandbox: Sandbox, name: str, path: str, arguments: Mapping[str, str]) -> str:
    """Run the tool `name` of EDITING_TOOLS on the file `path`, and return its result."""
    if name == "write_file":
        await sandbox.write_file_async(path, arguments["content"])
        return f"Wrote {path}."
    content = await sandbox.read_file_async(path, max_bytes=_MAX_FILE_BYTES)
    if name == "read_file":
        return content.decode(errors="replace")
    old_text = arguments["old_text"].encode()
    if (occurrence_count := content.count(old_text)) != 1:
        return f"Error: old_text occurs {occurrence_count} times in {path}, but should occur once."
    await sandbox.write_file_async(path, content.replace(old_text, arguments["new_text"].encode()))
    return f"Edited {path}."
