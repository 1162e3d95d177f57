#!/usr/bin/env python3
"""man_page.py PROGRAM OUTPUT: writes thaw's manual page from the program's own help."""

import re
import subprocess
import sys
from pathlib import Path

ENDING = r"""
.SH ENVIRONMENT
.TP
.B THAW_HOME
Holds templates, images and saved sandboxes. By default, thaw in the XDG data folder.
.TP
.B THAW_PREFIX
The installation whose programs and guest files are used. By default, this program's own.
.SH EXIT STATUS
That of the command that was run; 128 plus the signal that ended it; 124 after a timeout; 125 if thaw itself fails.
.SH SEE ALSO
.B thaw\-with\-kvm \-\-help
and
.BR "thaw\-setup \-\-help" .
The manual is in share/doc/thaw under the installation's prefix.
"""


def escape(text: str) -> str:
    for plain, roff in (("\\", r"\e"), ("-", r"\-"), ("'", r"\(aq"), ("`", r"\(ga")):
        text = text.replace(plain, roff)
    return r"\&" + text


def paragraph(text: str) -> list[str]:
    """Usage, examples and tables are indented, and keep their lines."""
    lines = [escape(line) for line in text.splitlines()]
    is_laid_out = text.startswith("usage:") or re.search(r"^ ", text, re.MULTILINE)
    return [".PP", ".nf", *lines, ".fi"] if is_laid_out else [".PP", *lines]


def section(name: str, help_text: str) -> list[str]:
    prose, _, options = help_text.partition("\nOptions:\n")
    lines = [f".SS thaw {name}"]
    for text in prose.strip().split("\n\n"):
        lines += paragraph(text)
    for entry in re.split(r"^  (?=-)", options, flags=re.MULTILINE)[1:]:
        flags, meaning = re.split(r"\s{2,}|(?<=[A-Z\]]) (?=[a-z])", entry, maxsplit=1)
        flags = re.sub(r"^(-.) \[ (\S+) \]", r"\1, \2", flags)
        if "--help" not in flags:
            lines += [".TP", rf"\fB{escape(flags)}\fR", escape(" ".join(meaning.split()))]
    return lines


def main(program: str, output: str) -> None:
    def ask(*words: str) -> str:
        return subprocess.run([program, *words], capture_output=True, text=True, check=True).stdout

    overview = ask("--help")
    commands = re.findall(r"^  ([a-z]+)  +(.*)", overview, re.MULTILINE)
    lines = [f'.TH THAW 1 "" "{ask("--version").strip()}"', ".nh", ".ad l"]
    lines += [".SH NAME", r"thaw \- run untrusted code in microVMs restored from a snapshot"]
    lines += [".SH SYNOPSIS", ".B thaw", "COMMAND [ARG...]", ".SH DESCRIPTION"]
    for name, summary in commands:
        lines += [".TP 10", f".B {name}", escape(summary)]
    lines.append(".SH COMMANDS")
    for name, _ in commands:
        lines += section(name, ask(name, "--help"))
    Path(output).write_text("\n".join(lines) + ENDING)


if __name__ == "__main__":
    main(*sys.argv[1:])
