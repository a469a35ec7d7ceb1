import os
import subprocess
import sys

# Downloads from a loopback server that answers 404, after the Python API's first use.
DOWNLOAD_SCRIPT = """
import http.server, os, threading
class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        print("requested")
        self.send_error(404)
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
from rollforge import evaluate
from huggingface_hub import hf_hub_download
hf_hub_download("owner/model", "config.json")
"""


def test_hub_requests_are_sent_with_a_timeout_too_large_for_poll(tmp_path):
    variables = {"HF_HUB_ETAG_TIMEOUT": "9999999999", "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path), "no_proxy": "*"}
    command = [sys.executable, "-c", DOWNLOAD_SCRIPT]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert "requested" in result.stdout, result.stderr
