"""PostgreSQL servers of our own, on free loopback ports. It refuses to run as root, so there it runs as nobody."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import psycopg

from examples.rig.processes import Process
from tests.programs import program

AS_USER = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if os.getuid() == 0 else []


def private_folder():
    folder = Path(tempfile.mkdtemp(prefix="mrtr-postgres-"))
    if AS_USER:
        os.chown(folder, 65534, 65534)
    return folder


class Postgres(Process):
    """With a `primary`, it is a standby of that one."""

    def __init__(self, *settings, primary=None):
        postgres, self.folder = Path(program("postgres")).resolve(), private_folder()
        make = [postgres.with_name("initdb"), "-U", "postgres", "-A", "trust", "--no-sync", "-E", "UTF8", "--locale=C"]
        if primary:
            make = [postgres.with_name("pg_basebackup"), "-d", primary.dsn, "-R", "-c", "fast", "--no-sync"]
        subprocess.run([*AS_USER, *make, "-D", self.folder / "data"], check=True, capture_output=True, cwd=self.folder)
        options = [f"--{each}" for each in ("listen_addresses=127.0.0.1", "unix_socket_directories=", *settings)]
        super().__init__(*AS_USER, postgres, "-D", self.folder / "data", "-p", "{port}", *options)
        self.dsn = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def ready(self):
        super().ready()
        for _ in range(600):
            try:
                self.sql("SELECT 1")
                return self
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise RuntimeError(self.output())

    def sql(self, statement):
        with psycopg.connect(self.dsn, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def signal_all(self, number):
        for each in [postmaster := psutil.Process(self.popen.pid), *postmaster.children()]:
            each.send_signal(number)

    def kill(self):
        """As a crash would: the next start recovers from the log."""
        self.popen.send_signal(signal.SIGQUIT)
        self.popen.wait()

    def __exit__(self, *_):
        super().__exit__()
        shutil.rmtree(self.folder)


class Bouncer(Process):
    """PgBouncer in transaction mode."""

    def __init__(self, postgres, port):
        executable, self.folder = program("pgbouncer"), private_folder()
        (self.folder / "ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={postgres.port} user=postgres\n[pgbouncer]\n"
            "auth_type = any\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "pool_mode = transaction\ndefault_pool_size = 3\n"
        )
        super().__init__(*AS_USER, executable, self.folder / "ini", port=port)
        self.dsn = f"postgresql://postgres@127.0.0.1:{port}/postgres"

    def __exit__(self, *_):
        super().__exit__()
        shutil.rmtree(self.folder)
