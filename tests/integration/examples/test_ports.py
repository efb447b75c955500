"""A server is slow to bind its port. If another is given that port meanwhile, tests talk to the wrong one."""

from examples.rig.processes import free_port


def test_no_two_servers_are_given_one_port():
    ports = [free_port() for _ in range(500)]
    assert len(set(ports)) == len(ports)
