"""Other projects' programs, which `make test-deploy` installs and puts on PATH."""

import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest


class Programs:
    """Runs them on loopback, with their files in one folder."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, *command, stdin=None):
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextmanager
    def daemon(self, *command, ready):
        log = self.folder / f"{Path(command[0]).name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output)

        def has_started():
            if process.poll() is not None:
                pytest.fail(log.read_text())
            return ready()

        try:
            self.eventually(has_started)
            yield
        finally:
            process.kill()
            process.wait()

    @staticmethod
    def eventually(attempt):
        """Returns what `attempt` does, once it stops failing."""
        deadline = time.monotonic() + 180
        while True:
            try:
                return attempt()
            except (AssertionError, OSError):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

    @staticmethod
    def free_ports(count):
        with ExitStack() as stack:
            sockets = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
            ]
            return [each.getsockname()[1] for each in sockets]

    @staticmethod
    def get(url):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url, timeout=60) as reply:
            return reply.read().decode()


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return Programs(tmp_path_factory.mktemp("programs"))
