"""An ADK agent on ADK's own Gemini client, which the tests point at a scripted server."""

import asyncio
import sys

from ax.adk import ADKAgentWrapper
from google.adk.tools import FunctionTool, ToolContext
from waiting import effect


async def look(what: str, tool_context: ToolContext) -> dict:
    """Looks something up."""
    tool_context.state[what] = "known"
    return {"found": await asyncio.to_thread(effect, what)}


async def pay(amount: int) -> str:
    """Pays."""
    return await asyncio.to_thread(effect, f"pay-{amount}")


def wrapper(**options):
    tools = [look, FunctionTool(pay, require_confirmation=True)]
    return ADKAgentWrapper(
        agent_id="shop-keeper", model="gemini-3.5-flash", tools=tools, instruction="Stock is {stock?}.", **options
    )


if __name__ == "__main__":
    wrapper(idempotent_tools=["look"]).serve(port=int(sys.argv[1]))
