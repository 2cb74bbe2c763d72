"""An HTTP server on loopback that takes Apprise's json:// messages."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "s3cr3t-topic"


class Inbox:
    def __init__(self):
        self.messages = []
        self.status = 200
        self.may_answer = threading.Event()
        self.may_answer.set()
        inbox = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                inbox.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                inbox.may_answer.wait()
                self.send_response(inbox.status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # A test may end while a sender waits.
        self.url = f"json://127.0.0.1:{self._server.server_port}/{SECRET}"
        threading.Thread(target=self._server.serve_forever, kwargs={"poll_interval": 0.05}).start()

    @property
    def titles(self):
        return [message["title"].partition(": ")[2] for message in self.messages]

    def close(self):
        self.may_answer.set()
        self._server.shutdown()
        self._server.server_close()
