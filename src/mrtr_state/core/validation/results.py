"""The shapes of a client's sampling and roots results. Unknown fields are dropped."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel


class Shape(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, alias_generator=to_camel, defer_build=True)

    meta: dict[str, Any] | None = Field(None, alias="_meta")


class Text(Shape):
    type: Literal["text"]
    text: str
    annotations: dict[str, Any] | None = None


class Media(Shape):
    type: Literal["image", "audio"]
    data: str
    mime_type: str
    annotations: dict[str, Any] | None = None


class Resource(Shape, extra="allow"):
    type: Literal["resource", "resource_link"]


class ToolUse(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[Text | Media | Resource, Field(discriminator="type")]], Field(fail_fast=True)]
    structured_content: Any = None
    is_error: bool | None = None


Block = Annotated[Text | Media | ToolUse | ToolResult, Field(discriminator="type")]


class Sample(Shape):
    role: Literal["user", "assistant"]
    content: Block | Annotated[list[Block], Field(fail_fast=True)]
    model: str
    stop_reason: str | None = None

    @property
    def text(self) -> str:
        """All the text blocks, joined."""
        blocks = self.content if isinstance(self.content, list) else [self.content]
        return "".join(block.text for block in blocks if isinstance(block, Text))


class Root(Shape):
    uri: Annotated[str, Field(pattern="^file://")]
    name: str | None = None


class Roots(Shape):
    roots: Annotated[list[Root], Field(fail_fast=True)]
