"""An S3 server on loopback that can be told to fail."""

import contextlib
import logging
import os
import socket
import threading

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

_ERRORS = {400: "ExpiredToken", 403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


class Server:
    """Moto's S3, behind a switch.

    Attributes:
        fault: Given the method and the path of a request, it may answer with an HTTP status,
            "drop" to close the connection, "hang" to say nothing until `released` is set, or
            "lose" for a request that is carried out but reported as failed.
    """

    def __init__(self):
        self.fault = lambda method, path: None
        self.released = threading.Event()
        self._app, self._lock = DomainDispatcherApplication(create_backend_app), threading.Lock()

    def __call__(self, environ, respond):
        fault = self.fault(environ["REQUEST_METHOD"], environ["PATH_INFO"])
        is_conditional = "HTTP_IF_MATCH" in environ or "HTTP_IF_NONE_MATCH" in environ
        with self._lock if is_conditional else contextlib.nullcontext():  # S3 makes these atomic
            if fault is None:
                return self._app(environ, respond)
            if fault == "lose":
                self._app(environ, lambda *args: None)
        if fault == "hang":
            self.released.wait(60)
        if fault == "drop":
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        status = fault if fault in _ERRORS else 503
        body = f"<Error><Code>{_ERRORS[status]}</Code><Message>No.</Message></Error>".encode()
        respond(f"{status} No", [("Content-Length", str(len(body))), ("Connection", "close")])
        return [body]


@contextlib.contextmanager
def serving():
    if "STATEVAR_ISOLATED" not in os.environ:
        raise RuntimeError("Run this through tests/buckets/isolated.py.")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server()
    listener = make_server("127.0.0.1", 0, server, threaded=True)
    endpoint = os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.port}"
    server.client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
    threading.Thread(target=listener.serve_forever).start()
    try:
        yield server
    finally:
        listener.shutdown()
