"""Runs a command beside an emulator of Cloud Storage: python -m scripts.tools.with_emulator pytest -m cloud

The emulator serves the bucket gs://bucket on 127.0.0.1. The command gets an empty home and variables that send every
lookup there, those for credentials too. Where the system allows it, both run in a network that has only loopback.

`POST /faults` with {"method", "path", "status", "times", "delay"} spoils the next requests whose URL fits the regex
`path`, and `GET /faults` says how many of each fault are left. `GET /requests/TEXT` counts the other requests
so far whose URL holds TEXT.
"""

import contextlib
import fcntl
import functools
import http.server
import io
import json
import logging
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from urllib.parse import unquote, urlparse

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import buckets
from gcp_storage_emulator.storage import Storage

BUCKET = "bucket"
ISOLATED = "LEARNERS_ISOLATED"


class MemoryStorage(Storage):
    def _write_config_to_file(self):
        """The emulator would serialise its whole index after every change."""


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 1024  # TensorStore opens many connections at once

    def __init__(self):
        storage = MemoryStorage(use_memory_fs=True)
        buckets.create_bucket(BUCKET, storage)
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, storage))
        self.faults, self.requests, self.lock = [], [], threading.Lock()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # tests kill their clients
            super().handle_error(request, client_address)


class Handler(server.RequestHandler):
    def route(self):
        if self.path == "/faults":
            if self.command == "POST":
                self.server.faults.append(json.loads(self.body()))
            return self.answer(200, self.server.faults)
        if self.path.startswith("/requests/"):
            text = self.path.removeprefix("/requests/")
            return self.answer(200, sum(text in url for url in self.server.requests))
        fault = self.next_fault()
        time.sleep(fault.get("delay", 0))
        # The emulator has no `moveTo`, and gcsfs would try again and again on the answer that it gives.
        status = 400 if "/moveTo/" in self.path else fault.get("status")
        if status:
            self.body()
            return self.answer(status, {"error": {"code": status, "message": "An injected fault."}})
        if "uploadType=multipart" in self.path:
            self.keep_the_last_byte()
        with self.server.lock:  # its storage is not made for threads
            return server.Router(self).handle(self.command)

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = route

    def next_fault(self):
        with self.server.lock:
            self.server.requests.append(self.path)
            for fault in self.server.faults:
                if fault["times"] and fault["method"] == self.command and re.search(fault["path"], unquote(self.path)):
                    fault["times"] -= 1
                    return fault
        return {}

    def keep_the_last_byte(self):
        """gcsfs puts a bare LF before its last boundary. The emulator would take a file's final CR for part of that."""
        data, boundary = self.body(), f"--{self.headers.get_boundary()}".encode()
        if data.startswith(boundary + b"\n"):
            data = (b"\r\n" + boundary).join(data.rsplit(b"\n" + boundary, 1))
        self.headers.replace_header("Content-Length", str(len(data)))
        self.rfile = io.BytesIO(data)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def answer(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        super().end_headers()
        self.wfile.write(data)

    def end_headers(self):
        """TensorStore needs a download to name its generation."""
        if self.command == "GET" and "alt=media" in self.path:
            with contextlib.suppress(NotFound):
                found = self.storage.get_file_obj(BUCKET, unquote(urlparse(self.path).path.partition("/o/")[2]))
                self.send_header("x-goog-generation", found["generation"])
        super().end_headers()


def environment(address, home):
    variables = dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{address}")
    variables |= dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address)
    variables |= dict.fromkeys(("FSSPEC_GCS", "FSSPEC_GS"), '{"token":"anon"}')
    variables |= {"TENSORSTORE_GCS_BACKEND": "gcs", "GOOGLE_AUTH_TOKEN_FOR_TESTING": "x", "NO_GCE_CHECK": "true"}
    variables |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "GCSFS_NO_TELEMETRY": "1"}
    inherited = {name: x for name, x in os.environ.items() if not re.search("(?i)^google_|^cloudsdk_|_proxy$", name)}
    return inherited | variables | {"HOME": home, "LEARNERS_BUCKET": f"gs://{BUCKET}"}


def isolate():
    """Starts this script again in a network of its own, if it may."""
    if ISOLATED in os.environ:
        with socket.socket() as probe:
            fcntl.ioctl(probe, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: loopback up
    elif shutil.which("unshare") and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0:
        os.execvpe("unshare", ["unshare", "-n", sys.executable, *sys.orig_argv[1:]], os.environ | {ISOLATED: "1"})


def main(command):
    isolate()
    logging.disable(logging.ERROR)  # the emulator logs each file that is not found
    with Server() as emulator, tempfile.TemporaryDirectory() as home:
        threading.Thread(target=emulator.serve_forever, daemon=True).start()
        return subprocess.run(command, env=environment(f"127.0.0.1:{emulator.server_port}", home)).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
