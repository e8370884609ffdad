"""`plimsoll chat` in a terminal."""

import os
import pty
import select
import shlex
import signal

from conftest import MODEL, START_SECONDS

# The model goes on with the last message, and so repeats a line for ever. `show` shows what the user has said.
TEMPLATE = """
{%- if messages[-1].content == 'show' -%}
{{ raise_exception(messages | selectattr('role', 'eq', 'user') | map(attribute='content') | list | tojson) }}
{%- endif -%}
{% for message in messages %}{{ message.content }}{% endfor %}"""
PROMPT, SENT = b"\x1b[?2004h", b"\x1b[?2004l"  # The editor turns bracketed paste on for each line, and then off.
UP, CTRL_C = b"\x1b[A", b"\x03"


def test_a_paste_is_one_turn_that_can_be_stopped_and_recalled() -> None:
    command = [*shlex.split(os.environ["PLIMSOLL"]), "chat", MODEL, "--max-model-len", "2048", "--temperature", "0"]
    process, terminal = pty.fork()
    if process == 0:
        os.execvpe(command[0], [*command, "--chat-template", TEMPLATE], {**os.environ, "TERM": "xterm"})

    def type_until(keys: bytes, *awaited: bytes, seconds: int = 60) -> None:
        os.write(terminal, keys)
        shown = b""
        for text in awaited:
            while text not in shown:
                assert select.select([terminal], [], [], seconds)[0], shown
                shown += os.read(terminal, 4096)
            shown = shown.split(text, 1)[1]

    try:
        type_until(b"", PROMPT, seconds=START_SECONDS)
        type_until(b"dropped" + CTRL_C, b"/bye", PROMPT)
        for keys in [b"\x1b[200~%s\x1b[201~\r" % (b"row\r" * 20), UP + b"\r"]:
            type_until(keys, SENT, b"row\r\nrow\r\n")
            type_until(CTRL_C, b"(Stopped.)", PROMPT)
        paste = b'"%s"' % rb"\n".join([b"row"] * 20)
        type_until(b"show\r", b'[%s, %s, "show"]' % (paste, paste))
    finally:
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)
        os.close(terminal)
