"""`plimsoll chat` in a terminal."""

import os
import pty
import select
import shlex
import signal

from conftest import MODEL, START_SECONDS

# The model goes on with the last message, until one asks to be shown all that the user has said.
TEMPLATE = """
{%- if messages[-1].content == 'show' -%}
{{ raise_exception(messages | selectattr('role', 'eq', 'user') | map(attribute='content') | list | tojson) }}
{%- endif -%}
{{ messages[-1].content }}"""
PROMPT = b"\x1b[?2004h"  # The editor turns on bracketed paste before each line.
UP, CTRL_C = b"\x1b[A", b"\x03"


def test_a_paste_is_one_turn_that_can_be_stopped_and_recalled() -> None:
    command = [*shlex.split(os.environ["PLIMSOLL"]), "chat", MODEL, "--max-model-len", "2048", "--temperature", "0"]
    process, terminal = pty.fork()
    if process == 0:
        os.execvpe(command[0], [*command, "--chat-template", TEMPLATE], {**os.environ, "TERM": "xterm"})

    def type_until(keys: bytes, *awaited: bytes) -> None:
        os.write(terminal, keys)
        shown = b""
        for text in awaited:
            while text not in shown:
                assert select.select([terminal], [], [], START_SECONDS)[0], shown
                shown += os.read(terminal, 4096)
            shown = shown.split(text, 1)[1]

    try:
        type_until(b"", PROMPT)
        type_until(b"dropped" + CTRL_C, b"/bye", PROMPT)
        for keys in [b"\x1b[200~1\r2\r3\r4\r5\r6\r7\x1b[201~\r", UP + b"\r"]:
            type_until(keys, b"\r\n11\r\n12\r\n")
            type_until(CTRL_C, b"(Stopped.)", PROMPT)
        paste = rb'"1\n2\n3\n4\n5\n6\n7"'
        type_until(b"show\r", b'[%s, %s, "show"]' % (paste, paste))
    finally:
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)
        os.close(terminal)
