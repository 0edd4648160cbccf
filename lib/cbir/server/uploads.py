"""Routes that take an image in a multipart form, and their options as query parameters."""

from collections.abc import Callable, Coroutine
from functools import lru_cache
from typing import Annotated, Any, get_origin, get_type_hints

from fastapi import File, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.datastructures import QueryParams
from starlette.formparsers import MultiPartParser

from cbir.errors import UsageError
from cbir.formatting import shorten_text

type Upload = Annotated[
    UploadFile, File(description="An image file, in any format that cbir indexes.")
]

_MAX_FIELD_COUNT = 16
_MAX_CACHED_QUERY_COUNT = 64

# A larger upload goes to a temporary file, with a switch of threads for each chunk.
MultiPartParser.spool_max_size = 8 << 20


class UploadRoute(APIRoute):
    """Has its own handler for an endpoint of the arguments `image` and `parameters`, a model.

    FastAPI's handler inspects each field of the model on every request, at a tenth of the cost
    of a search. It would also ignore an option that is sent in the form.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if "image" not in (argument_types := get_type_hints(self.endpoint)):
            return super().get_route_handler()
        model: type[BaseModel] = argument_types["parameters"]
        list_names = {
            name
            for name, field in model.model_fields.items()
            if get_origin(field.annotation) is list
        }

        @lru_cache(_MAX_CACHED_QUERY_COUNT)
        def parse_parameters(query_string: bytes) -> BaseModel:
            query = QueryParams(query_string)
            try:
                return model.model_validate(
                    {
                        name: query.getlist(name) if name in list_names else query[name]
                        for name in query
                    }
                )
            except ValidationError as error:
                details = [each | {"loc": ("query", *each["loc"])} for each in error.errors()]
                raise RequestValidationError(details) from None

        async def handle_request(request: Request) -> Response:
            parameters = parse_parameters(request.scope["query_string"])
            async with request.form(max_files=1, max_fields=_MAX_FIELD_COUNT) as form:
                if isinstance(image := form.get("image", ""), str):
                    raise UsageError(
                        "the request has no image; send multipart/form-data with a file in the "
                        "field `image`"
                    )
                if names := sorted(set(form) - {"image"}):
                    raise UsageError(
                        f"unknown form field {shorten_text(names[0])!r}; send options as query "
                        "parameters"
                    )
                response: Response = await self.endpoint(image=image, parameters=parameters)
                return response

        return handle_request
