"""A guard whose audit is required. Its hook fails while there is a file `no audit` in the folder `SCENE`."""

from mrtr_state import Guard
from tests.servers.faulty_rules import SCENE, SETTINGS


def audit(event):
    if (SCENE / "no audit").exists():
        raise OSError
    with open(SCENE / "heard", "a") as heard:
        heard.write(f"{event.kind}\n")


guard = Guard.from_env(**SETTINGS, audit=audit, audit_required=True)
