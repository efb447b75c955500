import contextlib

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.integration.approvals.page.machine import Machine
from tests.integration.approvals.page.office import Office
from tests.programs import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PATIENCE = 60_000  # ms, for a very busy machine


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    chromium = program("chromium")
    expect.set_options(timeout=PATIENCE)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="session")
async def open_tab(browser):
    """Each tab has cookies of its own. A script's error, or anything that the policy blocks, fails the test."""
    contexts, errors = [], []

    async def open_tab(url, user="manager", **options):
        contexts.append(context := await browser.new_context(**options))
        context.set_default_timeout(PATIENCE)
        await context.add_cookies([{"name": "user", "value": user, "domain": "127.0.0.1", "path": "/"}])
        tab = await context.new_page()
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        await tab.goto(url)
        return tab

    yield open_tab
    for context in contexts:
        await context.close()
    assert errors == []


@pytest_asyncio.fixture(loop_scope="session")
async def office():
    async with Office() as office:
        yield office


@pytest_asyncio.fixture(loop_scope="session")
async def machine(tmp_path):
    yield (machine := Machine(tmp_path))
    for process in machine.processes:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.communicate()
