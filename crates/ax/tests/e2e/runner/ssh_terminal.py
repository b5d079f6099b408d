"""Uses `ax ssh t` on a terminal, as a person would."""

import os
import pty
import sys
import termios

pid, terminal = pty.fork()
if pid == 0:
    termios.tcsetwinsize(0, (30, 100))
    os.execv(os.environ["AX"], ["ax", "--server", sys.argv[1], "ssh", "t"])


def ask(keys: str, expected: str) -> None:
    os.write(terminal, keys.encode())
    seen = b""
    while expected.encode() not in seen:
        seen += os.read(terminal, 4096)


ask("", "$ ")
ask("stty size\n", "30 100")
termios.tcsetwinsize(terminal, (40, 120))
ask("until stty size | grep ^40; do sleep 0.1; done\n", "40 120")
ask("sh -c 'echo $((6 * 7))!; exec sleep 1000'\n", "42!")
ask("\x03", "$ ")
ask("echo code=$?\n", "code=130")
os.write(terminal, b"exit 5\n")
assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 5
assert termios.tcgetattr(terminal)[3] & termios.ECHO
