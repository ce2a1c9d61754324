"""Runs the `drawbar` command on several ranks, on loopback, without the cost of starting torchrun."""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import safetensors.torch
import torch

from harness import LIMIT_IN_S, Command, drawbar

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    """It is left in TIME_WAIT, where a server may still bind it but the kernel hands it to no test beside this one."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return probe.getsockname()[1]


class Ranks:
    """`drawbar ARGUMENTS` as `count` processes, with the variables that torchrun sets. No launcher supervises them.

    `per_rank` maps a rank to more arguments, and `env_of(rank)` gives more variables.
    """

    def __init__(self, count, *arguments, env=None, per_rank=None, env_of=lambda rank: {}, **options):
        shared = {**LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": count, **(env or {})}
        self.commands = [
            Command(
                *arguments,
                *(per_rank or {}).get(rank, ()),
                env={**shared, "RANK": rank, "LOCAL_RANK": rank, **env_of(rank)},
                **options,
            )
            for rank in range(count)
        ]

    def __getitem__(self, rank):
        return self.commands[rank]

    @property
    def codes(self):
        return [command.poll() for command in self.commands]

    @property
    def out(self):
        return "".join(command.out for command in self.commands)

    @property
    def err(self):
        return "".join(command.err for command in self.commands)

    def wait(self, limit=LIMIT_IN_S):
        try:
            for command in self.commands:
                command.wait(limit)
        except TimeoutError:
            raise TimeoutError(f"the ranks did not end within {limit} s\n{self.out}\n{self.err}") from None
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self.commands:
            command.__exit__()


def on_ranks(count, *arguments, code=0, limit=LIMIT_IN_S, **options):
    """Run a command to its end on `count` ranks, and require the exit `code` of each."""
    with Ranks(count, *arguments, **options) as ranks:
        ranks.wait(limit)
    assert ranks.codes == [code] * count, f"exit codes {ranks.codes}\n{ranks.out}\n{ranks.err}"
    return ranks


def call_on_ranks(count, function, *arguments, env=None):
    """What `function(*arguments)` returns on each of `count` ranks. It must be defined in a module of this folder."""
    shared = {**LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": count, **(env or {})}
    forks, processes, pipes = multiprocessing.get_context("forkserver"), [], []
    try:
        for rank in range(count):
            pipe, child_end = forks.Pipe(duplex=False)
            own = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            (process := forks.Process(target=_call, args=(function, arguments, own, child_end))).start()
            child_end.close()
            processes.append(process)
            pipes.append(pipe)
        outcomes = [pipe.recv() if pipe.poll(LIMIT_IN_S) else (None, "timed out") for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
    assert not (errors := [error for _, error in outcomes if error]), "\n".join(errors)
    return [result for result, _ in outcomes]


def _call(function, arguments, env, pipe):
    os.environ.update(env)
    torch.set_num_threads(1)
    try:
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def exported(save_dir, *arguments):
    """The newest checkpoint's weights, however many ranks saved it."""
    with tempfile.TemporaryDirectory() as folder:
        drawbar("export", save_dir, path := Path(folder) / "weights.safetensors", *arguments)
        return safetensors.torch.load(path.read_bytes())


# torchrun itself, but listening on loopback only: it shares a store that it finds on its port.
_TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run
if port := int(sys.argv[1]):
    listener = socket.create_server(("127.0.0.1", port)).detach()
    store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener)
run.main(sys.argv[2:])
"""


def on_nodes(sizes, *arguments, limit=LIMIT_IN_S):
    """One torchrun agent for each entry of `sizes`, with that many ranks. Returns their exit codes and all output."""
    port, env = free_port(), {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("a+") as output:
        agents = []
        try:
            for node, size in enumerate(sizes):
                options = [f"--nnodes={len(sizes)}", f"--node-rank={node}", f"--nproc-per-node={size}"]
                options += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "drawbar", *arguments]
                command = [sys.executable, "-c", _TORCHRUN, str(0 if node else port), *options]
                agents.append(subprocess.Popen(command, env=env, stdout=output, stderr=output))
            codes = [agent.wait(limit) for agent in agents]
        finally:
            for agent in agents:
                agent.kill()  # its ranks leave once they miss it
        output.seek(0)
        return codes, output.read()
