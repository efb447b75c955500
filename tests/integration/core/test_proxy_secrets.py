"""What a real proxy prints when all around it fails."""

from examples.rig.processes import free_port
from tests.integration.adapters.upstream import Caller
from tests.tellers import proxy

MARK = "5ec2e7"
SECRET_KEY = (MARK * 11)[:64]


async def test_no_secret_gets_into_the_output_of_a_failing_proxy(wire, redis_url):
    env = {"MRTR_STATE_KEYS": SECRET_KEY, "MRTR_STATE_STORE": redis_url.replace("//", f"//nobody:{MARK}@")}
    with proxy(f"http://127.0.0.1:{free_port()}/mcp", "--principal-header", "x-user", env=env) as server:
        caller = Caller(wire, server.ready().url)
        replies = [
            await caller.answer(query=f"?key={MARK}", headers={"x-user": MARK}, **options)
            for options in [
                {"arguments": {MARK: MARK}},
                {"arguments": {"idempotency_key": MARK}},
                {"requestState": MARK},
                {"edit": lambda text: MARK},
            ]
        ]
        async with wire.http.get(server.url.replace("/mcp", "/healthz")) as health:
            assert [*(reply.status for reply in replies), health.status] == [502, 502, 200, 400, 503]
        assert "AuthenticationError" in server.output()
        assert MARK not in server.output() + str(replies)
