"""An LLM inside a service of your own: LAZYLLM_BUNDLE=engines/ uvicorn --app-dir samples service:app"""

import asyncio
import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException

from lazyllm_runtime import LLM, LazyLLMError

DEADLINE_S = 60


@asynccontextmanager
async def lifespan(app: FastAPI):
    with LLM(os.environ["LAZYLLM_BUNDLE"], prefix_cache_mb=512) as app.state.llm:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/ask")
async def ask(text: Annotated[str, Body()], question: Annotated[str, Body()]):
    # The text comes first, so that a second question about it finds it in the prefix cache.
    messages = [{"role": "user", "content": f"{text}\n\n{question}"}]
    try:
        async with asyncio.timeout(DEADLINE_S):  # Cancelling the task also stops the model.
            reply = await app.state.llm.agenerate(messages, max_new_tokens=64)
    except LazyLLMError as error:
        raise HTTPException(400, str(error)) from None
    except TimeoutError:
        raise HTTPException(504, f"no answer within {DEADLINE_S} s") from None
    return {"answer": reply.text, "reused_tokens": reply.stats.reused_tokens}
