"""What real hosts and servers get wrong. Through `wrap` no request waits for ever, and nothing comes unasked."""

import codecs

import pytest

from examples.rig.wire import request
from tests.integration.adapters.host import line, oddity
from tests.tellers import until


async def test_a_byte_order_mark_of_the_host_is_skipped(start):
    host = await start(first=codecs.BOM_UTF8)
    assert (host.greeting["id"], host.greeting.result) == (0, {"protocolVersion": "2025-11-25"})


@pytest.mark.parametrize(("quirk", "text"), [("bom", "café"), ("latin-1", "caf\ufffd")])
async def test_a_reply_that_is_not_plain_utf_8_arrives(start, tmp_path, quirk, text):
    host = await start(command=oddity(tmp_path, quirk))
    host.call(1, "look")
    assert (await host.next()).text == text
    host.send(id=2, method="resources/list")
    assert (await host.next()).result["text"] == text


@pytest.mark.parametrize(
    "raw",
    [
        'Working...{"jsonrpc":"2.0","id":ID,"result":{}}',
        '{"jsonrpc":"2.0","id":ID,"result":{"text":"a\tb"}}',
        '{"result":{"text":"a\nb"},"jsonrpc":"2.0","id":ID}',
        '{"jsonrpc":"2.0","method":"note"}{"jsonrpc":"2.0","id":ID,"result":{}}',
        '[{"jsonrpc":"2.0","id":ID,"result":{}}]',
    ],
)
async def test_a_passing_request_whose_reply_is_spoiled_gets_an_error(start, tmp_path, raw):
    host = await start(command=oddity(tmp_path))
    host.send(id=1, method="resources/list", params={"raw": raw})
    reply = await host.next()
    assert (reply["id"], reply["error"]["code"]) == (1, -32603)


@pytest.mark.parametrize("quirk", ["logs requests", "logs replies"])
async def test_a_message_in_a_log_line_is_not_taken_for_the_reply(start, tmp_path, quirk):
    host = await start(command=oddity(tmp_path, quirk))
    host.call(1, "look", seconds=1.2)
    assert (await host.next()).text == "café"


@pytest.mark.parametrize(
    ("raw", "ids"),
    [
        (b'{"params":{"name":"caf\xe9"},"id":7,"extra":1,"method":"tools/call","jsonrpc":"2.0"}', [7]),
        (b'{"params":{"name":"HUGE"},"id":7,"method":"tools/call","jsonrpc":"2.0"}', [7]),
        (b'[{"jsonrpc":"2.0","id":7,"method":"ping"},{"method":"note"},{"id":8,"method":"ping"}]', [7, 8]),
    ],
)
async def test_a_malformed_request_gets_an_error_under_its_id(start, raw, ids):
    host = await start()
    host.process.stdin.write(raw.replace(b"HUGE", b"x" * (17 << 20)) + b"\n")
    host.send(id=9, method="ping")
    assert [(await host.next())["id"] for _ in range(len(ids) + 1)] == [*ids, 9]


@pytest.mark.parametrize(
    "raw",
    [
        b'{"jsonrpc":"2.0","method":"tools/call","params":{"name":"shred"}}',
        b'{"method":"notifications/initialized"}',
        b'{"jsonrpc":"2.0","method":"notifications/progress","params":{"progress":NaN,"id":7}}',
        b'{"jsonrpc":"2.0","method":"notifications/message","params":{"data":"caf\xe9"}}',
        b'{"jsonrpc":"2.0","method":"notifications/message","params":{"data":',
        b'{"jsonrpc":"2.0","method":"notifications/message","params":{"data":"HUGE"}}',
    ],
)
async def test_a_malformed_notification_gets_no_response(start, raw):
    host = await start()
    host.process.stdin.write(raw.replace(b"HUGE", b"x" * (17 << 20)) + b"\n")
    host.send(id=1, method="ping")
    assert ((await host.next())["id"], host.effects) == (1, [])


@pytest.mark.parametrize(("cancelled", "reports"), [(True, 0), (False, 3)])
async def test_a_keyed_call_gets_progress_unless_it_is_cancelled(start, tmp_path, cancelled, reports):
    host = await start(command=oddity(tmp_path))
    arguments = {"idempotency_key": "k", "seconds": 1, "reports": 3}
    host.send(id=1, method="tools/call", params={"name": "pay", "arguments": arguments, "_meta": {"progressToken": 1}})
    await until(lambda: "pay" in host.effects)
    host.process.stdin.write(line(method="notifications/cancelled", params={"requestId": 1}) * cancelled)
    host.send(id=2, method="ping")
    heard = []
    while (message := await host.next()).get("id") != 2:
        heard.append(message.get("method"))
    assert heard.count("notifications/progress") == reports


@pytest.mark.parametrize(
    ("quirk", "pages"),
    [("ends with an empty cursor", 1), ("repeats its cursor", 2), ("goes on after an empty cursor", 3)],
)
async def test_a_read_only_tool_is_found_whatever_the_cursor(start, tmp_path, quirk, pages):
    host = await start("--confirm-destructive", command=oddity(tmp_path, quirk), capabilities={})
    for id in (1, 2):
        host.call(id, "look")
        assert (await host.next()).text == "café"
    assert host.effects.count("tools/list") == pages


async def test_a_subscription_to_tasks_without_the_extension_does_not_reach_the_server(start, tmp_path):
    host = await start(command=oddity(tmp_path))
    host.send(**request("subscriptions/listen", {"notifications": {"taskIds": ["T"]}}, None)[0])
    assert ((await host.next())["error"]["code"], host.effects) == (-32021, ["initialize"])
