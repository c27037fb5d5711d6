"""A pool member that answers with the port that it was asked on: HTTP on 8001 and 8002, UDP on 8003."""

import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = str(self.server.server_address[1]).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


for port in (8001, 8002):
    threading.Thread(target=socketserver.ThreadingTCPServer(("", port), Handler).serve_forever).start()

udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("", 8003))
while True:
    udp.sendto(b"8003", udp.recvfrom(1500)[1])
