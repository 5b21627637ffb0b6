import contextlib
import os
import signal


@contextlib.contextmanager
def frozen(*servers):
    for server in servers:
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        for server in servers:
            server.process.send_signal(signal.SIGCONT)
