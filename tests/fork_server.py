"""Start CPU engines by forking a process that has imported vLLM or SGLang: most of a start.

    python tests/fork_server.py serve SOCKET [sglang]          until standard input closes
    python tests/fork_server.py run SOCKET MODULE ARGUMENTS... as `python -m MODULE ARGUMENTS...`

A fork gets the client's variables, folder and output, and imports altkv anew from the client's
path, so one server outlives edits to altkv. It ends when the client does.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import sys
import threading
import time

GRACE_SECONDS = 5  # for an engine to tidy up after SIGTERM: less than its client is given
VLLM_MODULES = [
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.preload",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.transformers",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.v1.engine.async_llm",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu.model_runner",
    "vllm.v1.worker.cpu_worker",
]
SGLANG_MODULES = [
    "sglang.launch_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.entrypoints.openai.serving_responses",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.model_executor.model_runner",
    "sglang.srt.models.registry",
]


def serve(path, engine="vllm"):
    os.setpgid(0, 0)
    listener = socket.create_server(path, family=socket.AF_UNIX)
    if os.fork():  # this process only watches its input, so that the server needs no thread
        listener.close()
        sys.stdin.buffer.read()
        os.unlink(path)
        os.killpg(0, signal.SIGKILL)
    os.environ.update(ALTKV_CPU="1", OMP_NUM_THREADS="1", VLLM_LOGGING_COLOR="0")
    given = dict(os.environ)
    gc.disable()
    for module in {"vllm": VLLM_MODULES, "sglang": SGLANG_MODULES}[engine]:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    set_by_imports = dict(os.environ.items() - given.items())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        client, _ = listener.accept()
        if not os.fork():
            listener.close()
            return supervise(client, set_by_imports)
        client.close()


def supervise(client, variables):
    """Run what the client asks for in a session of its own, and end that when either ends."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, outputs, _, _ = socket.recv_fds(client, 1, 2)
    with client.makefile() as lines:
        request = json.loads(lines.readline())
    for number, output in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(output, number)
        os.close(output)
    child = os.fork()
    if not child:
        client.close()
        return become(**request | {"variables": request["variables"] | variables})

    def stop_with_client():
        with contextlib.suppress(OSError):
            client.recv(1)
        os.kill(child, signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os.kill(child, signal.SIGKILL)

    threading.Thread(target=stop_with_client, daemon=True).start()
    try:
        client.sendall(bytes([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256]))
    finally:
        os.killpg(0, signal.SIGKILL)


def become(command, variables, folder, path):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    if session_file := variables.get("FORK_SESSION_FILE"):
        os.symlink(str(os.getsid(0)), session_file)  # a link is written all at once
    sys.path[:] = path
    importlib.invalidate_caches()
    for name in [name for name in sys.modules if name.partition(".")[0] == "altkv"]:
        del sys.modules[name]
    if "vllm" in sys.modules:
        renew_vllm_platform()
    sys.modules.pop(command[0], None)
    sys.argv[:] = command
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)


def renew_vllm_platform():
    from vllm.platforms import current_platform  # vLLM's modules all hold this one object

    platform = pkgutil.resolve_name("altkv.vllm_plugin:cpu_platform")()
    current_platform.__class__ = pkgutil.resolve_name(platform)
    current_platform.import_kernels()


def run(path, *command):
    server = socket.socket(socket.AF_UNIX)
    server.connect(path)
    signal.signal(signal.SIGTERM, lambda *_: server.shutdown(socket.SHUT_WR))
    request = {"command": command, "variables": dict(os.environ), "folder": os.getcwd()}
    socket.send_fds(server, [b"."], [1, 2])
    server.sendall(json.dumps(request | {"path": sys.path}).encode() + b"\n")
    with server.makefile("rb") as replies:
        status = replies.read()  # to the end, which comes when the session has been killed
    sys.exit(status[0] if status else "Error: the fork server has gone")


if __name__ == "__main__":
    {"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:])
