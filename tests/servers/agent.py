"""An agent of someone else's framework, as it comes. Its arguments: the framework, a model's URL, and a server."""

import asyncio
import os
import sys
from datetime import timedelta

framework, model_url, command, *arguments = sys.argv[1:]
SERVER = {"command": command, "args": arguments, "env": {name: os.environ[name] for name in ("HOME", "BROWSER")}}
TASK, TURNS = "Do as you are scripted.", 200


async def openai_agents():
    from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
    from agents.mcp import MCPServerStdio
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("scripted", AsyncOpenAI(base_url=model_url, api_key="none"))
    server = MCPServerStdio(SERVER, cache_tools_list=True, client_session_timeout_seconds=60)  # to start
    async with server:
        await server.list_tools()
        server.session._session_read_timeout_seconds = timedelta(seconds=5)  # its default, from here on
        agent = Agent(name="writer", model=model, mcp_servers=[server])
        return (await Runner.run(agent, TASK, max_turns=TURNS)).final_output


async def langchain():
    from langchain.agents import create_agent
    from langchain_mcp_adapters.client import MultiServerMCPClient
    from langchain_openai import ChatOpenAI

    tools = await MultiServerMCPClient({"files": {"transport": "stdio", **SERVER}}).get_tools()
    agent = create_agent(ChatOpenAI(model="scripted", base_url=model_url, api_key="none"), tools)
    result = await agent.ainvoke({"messages": [("user", TASK)]}, {"recursion_limit": 2 * TURNS})
    return result["messages"][-1].content


print(asyncio.run({"openai-agents": openai_agents, "langchain": langchain}[framework]()))
