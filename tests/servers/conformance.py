"""The tools that the official conformance suite calls. They check nothing themselves: the guard does."""

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp_types import InputRequiredResult
from pydantic import BaseModel

from examples.rig.serving import serve
from mrtr_state import Declined, Flow, interactive, protect
from tests.desk import form

server = MCPServer("conformance")
protect(server)


class Name(BaseModel):
    name: str


class Color(BaseModel):
    color: str


class Ok(BaseModel):
    ok: bool


class Background(BaseModel):
    context: str


def named(register):
    return lambda fn: register(name=f"test_input_required_result_{fn.__name__}")(fn)


tool = named(server.tool)


@tool
@interactive
async def elicitation(flow: Flow) -> str:
    return f"Hello, {(await flow.ask('user_name', 'What is your name?', Name)).name}!"


@tool
@interactive
async def sampling(flow: Flow) -> str:
    return (await flow.sample("capital_question", "What is the capital of France?", max_tokens=100)).text


@tool
@interactive
async def list_roots(flow: Flow) -> str:
    return " ".join(root.uri for root in (await flow.roots("client_roots")).roots)


@tool
def request_state(ctx: Context) -> str | InputRequiredResult:
    requests = {"confirm": form(Ok.model_json_schema())}
    return ctx.request_state or InputRequiredResult(input_requests=requests, request_state="state-ok")


@tool
def multiple_inputs(ctx: Context) -> str | InputRequiredResult:
    message = {"role": "user", "content": {"type": "text", "text": "Greet me."}}
    requests = {
        "user_name": form(Name.model_json_schema()),
        "greeting": {"method": "sampling/createMessage", "params": {"messages": [message], "maxTokens": 50}},
        "client_roots": {"method": "roots/list", "params": {}},
    }
    return " ".join(ctx.input_responses or ()) or InputRequiredResult(input_requests=requests)


@tool
@interactive
async def multi_round(flow: Flow) -> str:
    return f"{await flow.ask('step1', 'Your name?', Name)} {await flow.ask('step2', 'Your colour?', Color)}"


@tool
@interactive
async def tampered_state(flow: Flow) -> str:
    return str(await flow.ask("confirm", "Sure?", Ok))


@tool
@interactive
async def capabilities(flow: Flow) -> str:
    try:
        return (await flow.ask("user_name", "What is your name?", Name)).name
    except Declined:
        return (await flow.sample("name", "Make up a name.", max_tokens=9)).text


@named(server.prompt)
@interactive
async def prompt(flow: Flow) -> str:
    return (await flow.ask("user_context", "What is it about?", Background)).context


if __name__ == "__main__":
    serve(server)
