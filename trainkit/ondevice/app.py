"""The review page's routes."""

from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Query
from pydantic import BaseModel, Field
from starlette.responses import Response

from trainkit.ondevice.review import Review, ReviewChanged
from trainkit.web.address import Address
from trainkit.web.app import new_app, page, reply
from trainkit.web.guard import Rules

STATIC = Path(__file__).parent / "static"


class ItemRequest(BaseModel):
    key: str


class ReviewRequest(ItemRequest):
    label: str | None  # null removes the review
    id: str | None = Field(None, max_length=64)
    replaces: str | None = None
    predicted: str | None = None


class SkipRequest(ItemRequest):
    is_skipped: bool = True


class RollbackRequest(BaseModel):
    generation: str


def review_app(review: Review, address: Address, token: str | None) -> FastAPI:
    rules = Rules(token)
    app = new_app("trainkit review", address, rules, STATIC)

    @app.get("/", include_in_schema=False)
    async def index() -> Response:
        return page(STATIC)

    @app.get("/api/state")
    def state(
        current: str | None = None,
        reviewer: Annotated[str, Query(max_length=64)] = "",
        upcoming: str | None = None,
        end: int | None = None,
        search: str = "",
    ) -> Response:
        return reply(review.state(current, reviewer, upcoming) | {"history": review.history(end, search)})

    @app.get("/api/image/{key}")
    def image(key: str) -> Response:
        if (content := review.image_bytes(key)) is None:
            return rules.refusal(404, "There is no such image in the inbox or among the reviews.")
        return Response(content, media_type="image/png", headers={"cache-control": "private, max-age=3600"})

    @app.post("/api/review")
    def record(request: ReviewRequest) -> Response:
        try:
            return reply(review.record(request.key, request.label, request.id, request.replaces, request.predicted))
        except ReviewChanged as error:
            return rules.refusal(409, str(error))

    @app.post("/api/skip")
    def skip(request: SkipRequest) -> Response:
        review.skip(request.key, request.is_skipped)
        return reply({"ok": True})

    @app.post("/api/learn")
    def learn() -> Response:
        return reply(review.learn())

    @app.post("/api/rollback")
    def roll_back(request: RollbackRequest) -> Response:
        return reply(review.roll_back(request.generation))

    return app
