"""A chat backend: a reply in a conversation, whole or streamed, and the trace behind it.

    sluiceway dev
    uvicorn examples.chat_backend:app

It has no login. In a real app, take `account` from the signed-in user and guard the trace.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

import sluiceway
from sluiceway import AsyncClient, AsyncJob, JobFailed, SluicewayError, StreamRestarted

STATUS = {sluiceway.InvalidRequest: 422, sluiceway.JobNotFound: 404, JobFailed: 502}

client = AsyncClient()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with client:
        yield


app = FastAPI(lifespan=lifespan)


class Message(BaseModel):
    text: str
    stream: bool = False


@app.post("/conversations/{conversation}/messages")
async def send(conversation: str, message: Message) -> Any:
    job = await client.submit(
        message.text,
        system="You are a helpful assistant.",
        entity=f"chat:{conversation}",
        history=10,
        priority="high",
        deadline=60,
        stream=message.stream,
    )
    if message.stream:
        return StreamingResponse(events(job), media_type="text/event-stream")
    reply = await job.result(timeout=65)
    return {"job_id": job.id, "text": reply.text, "degraded": reply.degraded}


@app.get("/jobs/{job_id}")
async def trace(job_id: str) -> Any:
    job = await client.job(job_id)
    return {"job": await job.info(), "attempts": await job.attempts()}


@app.exception_handler(SluicewayError)
async def refuse(request: Request, error: SluicewayError) -> JSONResponse:
    # A provider's own words are for the trace, not for the browser.
    is_failure = isinstance(error, JobFailed)
    body = {"error": error.kind, "job_id": error.job_id} if is_failure else {"error": str(error)}
    return JSONResponse(body, STATUS.get(type(error), 503))


async def events(job: AsyncJob) -> AsyncIterator[str]:
    """The status line has gone out by now, so a failure has to be an event too."""
    yield event("job", job.id)
    while True:
        try:
            async for text in job.stream(timeout=65):
                yield event("text", text)
            yield event("done", {"degraded": (await job.result()).degraded})
            return
        except StreamRestarted:
            yield event("restart", "Discard the text so far.")
        except (JobFailed, TimeoutError) as error:
            yield event("error", getattr(error, "kind", "timeout"))
            return


def event(name: str, data: object) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"
