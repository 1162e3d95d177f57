"""meeting.py PORT COMMAND...: runs COMMAND beside a server on loopback, which answers requests only in pairs."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

both = threading.Barrier(2)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        both.wait()
        self.send_response_only(204)
        self.end_headers()


server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.exit(subprocess.call(sys.argv[2:]))
