"""Runs one command in a host that QEMU emulates, whose software CPU offers AMD-V and so the real KVM."""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import FrameType

import link

FAILED = 125
GRACE_SECONDS = 15
FIRST_RELAY_PORT = 61000  # Above the range that the kernel hands out.


def thaw_home() -> Path:
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    return Path(os.environ.get("THAW_HOME") or Path(data, "thaw")).resolve()


def links_and_target(path: Path) -> list[Path]:
    for step in [*reversed(path.parents), path]:
        if step.is_symlink():
            return [
                step,
                *links_and_target(Path(os.path.normpath(step.parent / step.readlink() / path.relative_to(step)))),
            ]
    return [path]


def programs_named(command: list[str], already_in_memory: list[str]) -> list[str]:
    files = []
    for word in command:
        name = word.split("=", 1)[-1] if word.startswith("-") else word
        if "/" in name and os.path.isfile(name) and os.access(name, os.X_OK):
            libraries = subprocess.run(["ldd", name], capture_output=True, text=True, check=False).stdout
            files += [os.path.abspath(name), *re.findall(r"(/.*) \(0x", libraries), "/etc/ld.so.cache"]
    paths = {path for file in files for path in links_and_target(Path(file))}
    return sorted(str(path) for path in paths if not any(map(path.is_relative_to, already_in_memory)))


def describe_job(options: argparse.Namespace) -> link.Job:
    home = thaw_home()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    job = link.Job(
        command=options.command,
        env=dict(os.environ, THAW_EMULATED_CLOCK="instruction" if options.instruction_clock else "emulated"),
        folder=os.getcwd(),
        uid=os.getuid(),
        gid=os.getgid(),
        groups=os.getgroups(),
        umask=os.umask(0o077),
        terminals=[os.isatty(stream) for stream in range(3)],
        writable=sorted({os.getcwd(), str(home)} - {"/"}),  # A parent is mounted before its child.
        copied_to_memory=[],
        empty_in_memory=[],
        programs_in_memory=[],
        forwards=list(enumerate(options.forward, FIRST_RELAY_PORT)),
    )
    os.umask(job.umask)
    if options.instruction_clock:
        # An idle CPU jumps to its next timer, so a wait for a shared file would take an arbitrary time.
        (home / "templates").mkdir(mode=0o700, exist_ok=True)
        job.copied_to_memory = [str(folder.resolve()) for folder in options.in_memory if folder.is_dir()]
        job.empty_in_memory = [str(home / "templates")]
        job.programs_in_memory = programs_named(options.command, job.copied_to_memory)
    return job


def share(path: str | Path, tag: str, *, writable: bool) -> list[str]:
    quoted = str(path).replace(",", ",,")
    access = "" if writable else ",readonly=on"
    return [
        *("-fsdev", f"local,id={tag},path={quoted},security_model=none,multidevs=remap{access}"),
        *("-device", f"virtio-9p-pci,fsdev={tag},mount_tag={tag}"),
    ]


def qemu_command(options: argparse.Namespace, job: link.Job, job_folder: Path, ports: dict[str, int]) -> list[str]:
    # One CPU: with two, the host's kernel panics while it patches its own code.
    command = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "1", "-m", "4G"]
    command += ["-nodefaults", "-no-user-config", "-display", "none", "-serial", "stdio", "-no-reboot"]
    command += ["-kernel", str(options.boot_files / "vmlinuz"), "-initrd", str(options.boot_files / "initramfs")]
    command += ["-append", "console=ttyS0 quiet panic=-1 nowatchdog"]
    if options.instruction_clock:
        command += ["-icount", "shift=0,sleep=off"]
    command += share("/", "root", writable=False) + share(job_folder, "job", writable=False)
    for index, folder in enumerate(job.writable):
        command += share(folder, f"share{index}", writable=True)
    command += ["-device", "virtio-serial-pci"]
    for name, fd in ports.items():
        command += ["-chardev", f"socket,id={name},fd={fd}", "-device", f"virtserialport,chardev={name},name={name}"]
    if job.forwards:
        rules = "".join(f",hostfwd=tcp:127.0.0.1:{port}-{link.GUEST_ADDRESS}:{relay}" for relay, port in job.forwards)
        command += ["-netdev", f"user,id=net,restrict=on{rules}", "-device", "virtio-net-pci,netdev=net,romfile="]
    return command


def write_job(job: link.Job, folder: Path) -> None:
    (folder / "job.json").write_text(json.dumps(dataclasses.asdict(job)))
    (folder / "python").write_text(os.path.realpath(sys.executable))
    if job.programs_in_memory:
        (folder / "overlay-root").touch()
    for name in ("agent.py", "link.py"):
        shutil.copy(Path(__file__).with_name(name), folder)


def send_input(port: int) -> None:
    with contextlib.suppress(OSError):
        while chunk := link.read_some(0):
            link.send(port, chunk)
        link.send(port, b"")


def print_output(port: int, stream: int, control: int) -> None:
    for chunk in link.receive(port):
        try:
            link.write_all(stream, chunk)
        except OSError:
            with contextlib.suppress(OSError):
                link.send(control, b"%d" % signal.SIGPIPE)


def converse(qemu: subprocess.Popen[bytes], ports: dict[str, int]) -> int | None:
    """Returns the command's exit code, or None if the host went down first."""
    signalled: list[int] = []

    def on_signal(number: int, _frame: FrameType | None) -> None:
        if signalled:  # A second signal, or the alarm.
            qemu.kill()
            return
        signalled.append(128 + number)
        signal.alarm(GRACE_SECONDS)
        with contextlib.suppress(OSError):
            link.send(ports["control"], b"%d" % number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM):
        signal.signal(number, on_signal)
    link.in_background(send_input, ports["stdin"])
    printers = [link.in_background(print_output, ports[link.PORTS[n]], n, ports["control"]) for n in (1, 2)]
    codes = [int(chunk) for chunk in link.receive(ports["control"])]
    for printer in printers:
        printer.join()
    return next(iter(codes + signalled), None)


def launch(options: argparse.Namespace) -> int:
    job = describe_job(options)
    pairs = {name: socket.socketpair() for name in link.PORTS}
    ours = {name: pair[0].detach() for name, pair in pairs.items()}
    theirs = {name: pair[1].detach() for name, pair in pairs.items()}
    with tempfile.TemporaryDirectory(prefix="thaw-host-") as folder, tempfile.TemporaryFile() as console:
        write_job(job, Path(folder))
        qemu = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *qemu_command(options, job, Path(folder), theirs)],
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            pass_fds=tuple(theirs.values()),
            start_new_session=True,  # Ctrl-C is for the command.
        )
        for fd in theirs.values():
            os.close(fd)
        try:
            code = converse(qemu, ours)
        finally:
            qemu.kill()
            qemu.wait()
        if code is not None:
            return code
        console.seek(0)
        print("with-kvm: the emulated host went down. Its last words:", file=sys.stderr, flush=True)
        sys.stderr.buffer.writelines(console.readlines()[-60:])
        return FAILED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boot-files", type=Path, required=True, help="the folder with vmlinuz and initramfs")
    parser.add_argument("--instruction-clock", action="store_true")
    parser.add_argument("--in-memory", type=Path, action="append", default=[], help="a folder that timed runs read")
    parser.add_argument("--forward", type=int, action="append", default=[])
    parser.add_argument("command", nargs="+")
    try:
        return launch(parser.parse_args())
    except OSError as error:
        print(f"with-kvm: {error}", file=sys.stderr)
        return FAILED


if __name__ == "__main__":
    sys.exit(main())
