"""A real server for the official clients. $PLIMSOLL is the command that runs the binary."""

import contextlib
import os
import shlex
import socket
import subprocess
import time

import openai
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
START_SECONDS = 600  # The first start downloads the model.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_ready(client, server):
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            client.models.list(timeout=2)
        except openai.APIConnectionError:
            time.sleep(0.1)
        else:
            return
    pytest.fail(f"the server did not start (exit status {server.poll()})")


@contextlib.contextmanager
def serving(*flags, model=MODEL, context=2048):
    """An OpenAI client of a new server that has these flags. With no `context`, it is the model's own."""
    port = free_port()
    command = [*shlex.split(os.environ["PLIMSOLL"]), "serve", model]
    command += ["--max-model-len", str(context)] if context else []
    command += ["--port", str(port), *flags]
    with subprocess.Popen(command) as server:
        try:
            with openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1",
                api_key="unused",
                max_retries=0,
                http_client=openai.DefaultHttpxClient(trust_env=False),
            ) as client:
                wait_until_ready(client, server)
                yield client
        finally:
            server.terminate()


@pytest.fixture(scope="session")
def client():
    with serving() as client:
        yield client
