"""Two agent libraries against lazyllm-serve: python samples/agent_clients.py http://127.0.0.1:8000/v1

It needs openai-agents and pydantic-ai-slim[openai]. Finding the key takes five turns: four calls, and the answer.
"""

import asyncio
import sys

import agents
import pydantic_ai
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

RULES = "You open boxes with your tool, one at a time, until you find the key. Then say where it was. /no_think"
NEXT_BOX = {"red": "green", "green": "blue", "blue": "white"}


class Finding(BaseModel):
    box: str


def open_box(colour: str) -> str:
    """Look inside the box of this colour."""
    print(f"  open_box({colour!r})")
    if colour in NEXT_BOX:
        return f"No key. Call open_box on the {NEXT_BOX[colour]} box next."
    return "The key is here." if colour == "white" else "There is no such box."


async def with_agents_sdk(client: AsyncOpenAI, model: str, stream: bool = False) -> tuple[str, int]:
    """The answer, and the number of turns."""
    agents.set_tracing_disabled(True)  # Or it sends each run to OpenAI.
    agent = agents.Agent(
        "Seeker",
        instructions=RULES,
        model=agents.OpenAIResponsesModel(model, client),
        tools=[agents.function_tool(open_box)],
    )
    task = "Find the key. Start with the red box."
    if stream:
        run = agents.Runner.run_streamed(agent, task)
        async for _ in run.stream_events():
            pass
        return run.final_output, len(run.raw_responses)
    result = await agents.Runner.run(agent, task)
    return result.final_output, len(result.raw_responses)


async def with_pydantic_ai(client: AsyncOpenAI, model: str) -> tuple[Finding, int]:
    pydantic_ai.BANNER_ENABLED = False  # With it goes a check for updates.
    served = OpenAIResponsesModel(model, provider=OpenAIProvider(openai_client=client))
    agent = pydantic_ai.Agent(served, instructions=RULES, tools=[open_box], output_type=Finding)
    result = await agent.run("Find the key. Start with the blue box.")
    return result.output, result.usage.requests


async def main(url: str) -> None:
    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        model = (await client.models.list()).data[0].id
        for run in with_agents_sdk, with_pydantic_ai:
            print(run.__name__)
            print("  {!r}, in {} turns".format(*await run(client, model)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
