"""Takes the README's picture of the approvals page: `make picture`."""

import asyncio
import shutil
from pathlib import Path

from playwright.async_api import async_playwright

from mrtr_state import Call, Guard, Policy
from mrtr_state.approvals import local

SERVER = "npx -y @modelcontextprotocol/server-filesystem notes"
ARGUMENTS = {"path": "notes/release.md", "content": "# Release 2.4\n\n- Drop the table of old orders on Friday"}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


async def link_to_a_request() -> str:
    links: list[str] = []
    local.open_in_browser = links.append
    guard = Guard(policy=Policy(approve=True), approvals=local.LocalApprovals(user="you@laptop", server=SERVER))
    await guard.handle(Call("tools/call", "write_file", ARGUMENTS, principal="you@laptop"), handler=None)
    return links[0]


async def main() -> None:
    if (chromium := shutil.which("chromium")) is None:
        raise SystemExit("The picture needs chromium on PATH.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        tab = await browser.new_page(viewport={"width": 700, "height": 900}, device_scale_factor=1.5, locale="en-GB")
        await tab.goto(await link_to_a_request())
        await tab.wait_for_selector('button[aria-disabled="false"]')
        card = await tab.locator("article").bounding_box()
        frame = {"x": 0, "y": 0, "width": 700, "height": card["y"] + card["height"] + 16}
        await tab.screenshot(path=Path(__file__).with_name("approvals.png"), clip=frame, animations="disabled")
        await browser.close()


if __name__ == "__main__":
    asyncio.run(main())
