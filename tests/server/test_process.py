"""`nbhelpers serve`, in a process of its own."""

import socket
import subprocess
import sys

import torch
from server_support import Client, write_folder

WAITS_WHILE_HELD = """
import time

def model(x):
    while (x == 7).all() and Path(__file__).with_name("hold").exists():
        time.sleep(0.01)
    return x
"""
REQUEST = b'POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: 12\r\n\r\n{"x": [[7]]}'


def test_it_drops_clients_that_have_gone_and_stops_despite_a_stalled_one(tmp_path):
    examples = [[torch.rand(1, 1)]]
    folder = write_folder(tmp_path, WAITS_WHILE_HELD, ["y"], examples, x=([1, 1], [1, 1]))
    (folder / "hold").touch()
    command = [sys.executable, "-m", "nbhelpers", "serve", folder, "--port=0", "--stop-with-parent"]

    def sent(content):
        connection = socket.create_connection(("127.0.0.1", port), 60)
        connection.sendall(content)
        return connection

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            ready = process.stdout.readline().decode()
            assert ready.startswith("Ready at http://127.0.0.1:")
            port = int(ready.split(":")[-1])
            client = Client(ready.split()[-1])
            with sent(REQUEST), sent(REQUEST[:-5]):
                client.get("/stats")  # each reply shows that the server has seen what came before
                with sent(REQUEST), sent(REQUEST):
                    client.get("/stats")
                client.get("/stats")
                (folder / "hold").unlink()
                assert client.get("/health").status == 200
                assert client.get("/stats").body["requests"] == 2  # the first, and the health check
                process.stdin.close()
                assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_folder_that_cannot_be_served_gets_a_message(run):
    status, text = run("serve missing --port 0")
    assert status == 1
    assert "Cannot serve missing: saved.json cannot be read" in text


def test_the_flags_need_neither_torch_nor_aiohttp():
    code = "import sys, trtkit.cli.serve; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" not in loaded
    assert "aiohttp" not in loaded
