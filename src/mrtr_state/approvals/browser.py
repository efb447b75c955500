"""Opening a link in the user's browser, from a process whose stdin and stdout carry a protocol."""

import os
import subprocess
import sys
import threading

# With TERM, a browser for terminals could be chosen. It would use the link up where nobody sees it.
_WITHHELD = ("MRTR_STATE_KEYS", "MRTR_STATE_STORE", "TERM")


def open_in_browser(link: str) -> None:
    """It does not tell whether a browser came up. `-I` keeps a file in the current folder from being imported."""
    process = subprocess.Popen(
        [sys.executable, "-I", "-m", "webbrowser", "-t", link],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={name: value for name, value in os.environ.items() if name not in _WITHHELD},
        start_new_session=True,
    )
    threading.Thread(target=process.wait, daemon=True).start()  # It may live as long as the browser.
