"""A private PostgreSQL server for tests, in a temporary directory and on a free loopback port."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

_HOST = "127.0.0.1"
_DATABASE_USER = "fastml"
# PostgreSQL refuses to run as root.
_UNPRIVILEGED_USER = "nobody"
# Another process can bind the free port before the server does.
_MAX_START_ATTEMPTS = 3


def find_binary_directory():
    """Return the directory of PostgreSQL's server programs, or None. Debian installs them outside PATH."""
    candidates = [*Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), shutil.which("pg_ctl")]
    return next((Path(path).resolve().parent for path in candidates if path), None)


def find_free_port():
    with socket.create_server((_HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def connect_to_private_server(binary_directory):
    """Start a server, and yield a connection to it. On exit, stop the server and delete its files."""
    user = _UNPRIVILEGED_USER if os.geteuid() == 0 else None
    password = secrets.token_hex()
    # pytest's own temporary directory is accessible only to the user who runs the tests.
    with tempfile.TemporaryDirectory(prefix="fastml-postgresql-") as directory:

        def run_program(name, *arguments, check=True):
            command = [binary_directory / name, "--pgdata=data", *arguments]
            return subprocess.run(command, cwd=directory, user=user, env={"LC_ALL": "C"}, check=check).returncode

        password_path = Path(directory, "password")
        password_path.write_text(password)
        if user:
            shutil.chown(directory, user)
            shutil.chown(password_path, user)
        authentication = f"--username={_DATABASE_USER}", "--auth=scram-sha-256", "--pwfile=password"
        run_program("initdb", *authentication, "--encoding=UTF8", "--no-sync")
        for _ in range(_MAX_START_ATTEMPTS):
            port = find_free_port()
            options = f"-h {_HOST} -p {port} -c unix_socket_directories='' -c fsync=off"
            if run_program("pg_ctl", "start", "--wait", "--log=log", f"--options={options}", check=False) == 0:
                break
        else:
            raise RuntimeError(f"PostgreSQL did not start:\n{Path(directory, 'log').read_text()}")
        try:
            with psycopg.connect(
                hostaddr=_HOST, port=port, user=_DATABASE_USER, password=password, dbname="postgres", autocommit=True
            ) as connection:
                yield connection
        finally:
            run_program("pg_ctl", "stop", "--wait", "--mode=immediate")
