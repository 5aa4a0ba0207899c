"""Check a running prefill and decode against each other, by handing over a few requests.

The engines do the work over their own connections, so this needs only their HTTP ports.
"""

import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
from rich.filesize import decimal

from altkv.doctor.client import EngineClient, ServedModel
from altkv.doctor.finding import Diagnosis, Finding, describe_error
from altkv.errors import AltKVError, Cause
from altkv.transfer.engine.tickets import SignedTicket
from altkv.transfer.engine.trials import TRIAL_KEY, RankFailure, TrialReport

TRIAL_TOKENS = 2048

_HTTP_REMEDIES: dict[Cause, str] = {
    "disconnected": "start the engine, and check its --host and --port",
    "denied": "set VLLM_API_KEY to the engine's key",
    "protocol": "give the URL of the engine itself, and see its log",
}
_OPEN_PORTS = (
    "let decode reach prefill's first_port and the ports after it, and each reach the other's "
    "UCX_TCP_PORT_RANGE; check VLLM_NIXL_SIDE_CHANNEL_HOST, and that prefill is not frozen"
)
_REMEDIES: dict[Cause, str] = {
    "refused": "change what is named, and restart that engine",
    "denied": (
        "give both engines the same secret, their own VLLM_NIXL_SIDE_CHANNEL_HOST, and a place in "
        "each other's allowed_peers"
    ),
    "ticket": "serve the same model on both, with the same settings for its prompts",
    "timeout": _OPEN_PORTS,
    "disconnected": _OPEN_PORTS,
    "checksum": "check the link, and the memory of both hosts",
    "protocol": "check that nothing but prefill listens on its ports",
}
_SGLANG_REMEDY = "send a request through the router: its error says what does not fit"
_OTHER_REMEDY = "run this again, and see both engines' logs"
_TCP_REMEDY = (
    "if the hosts have RDMA, give the engines its devices; on one host, unset UCX_TLS and let "
    "containers share an IPC namespace"
)


class _RunningEngine(NamedTuple):
    client: EngineClient
    model: ServedModel

    def complete(self, prompt: list[int], name: str, params: dict[str, Any]) -> dict[str, Any]:
        body = {"model": self.model.id, "prompt": prompt, "max_tokens": 1, "temperature": 0}
        # The salt keeps decode from finding the prompt in its prefix cache.
        return self.client.complete(body | {"cache_salt": name, "kv_transfer_params": params}, name)


class _Handover(NamedTuple):
    senders: list[str]
    directory: str | None  # in push mode
    report: TrialReport


class _CannotGoOn(Exception):
    def __init__(self, check: str, detail: str, remedy: str) -> None:
        self.finding = Finding(check, "problem", detail, remedy)


def examine_pair(prefill_url: str, decode_url: str, progress: Callable[[str], None]) -> Diagnosis:
    """Check two engines, and call `progress` with a line about each stage.

    Raises:
        AltKVError: A URL is malformed. Whatever is wrong with the engines is a finding.
    """
    clients = {"prefill": EngineClient(prefill_url), "decode": EngineClient(decode_url)}
    findings: dict[str, Finding] = {}
    engines = []
    for role, client in clients.items():
        progress(f"Checking: {role}")
        try:
            model = client.model()
        except AltKVError as error:
            findings[role] = _no_answer(role, client, error).finding
        else:
            engines.append(_RunningEngine(client, model))
            findings[role] = Finding(role, "ok", f"{client.url} serves {model.id}")
            if model.owned_by == "sglang":
                detail = f"{client.url} is SGLang, which --peer cannot try, so no cache was moved"
                findings[role] = Finding(role, "warning", detail, _SGLANG_REMEDY)
    if all(finding.status == "ok" for finding in findings.values()):
        try:
            for finding in _try_handovers(engines[0], engines[1], progress):
                findings[finding.check] = finding
        except _CannotGoOn as stop:
            findings[stop.finding.check] = stop.finding
    return Diagnosis.of(findings.values())


def _try_handovers(
    prefill: _RunningEngine, decode: _RunningEngine, progress: Callable[[str], None]
) -> Iterator[Finding]:
    progress("Handing over a first request, which connects the ranks")
    trial = _hand_over(prefill, decode)
    if not trial.report.failures:
        progress("Timing a second")
        trial = _hand_over(prefill, decode)
    report = trial.report
    yield _fit(trial)
    for rank, address in enumerate(trial.senders):
        yield _reach(f"prefill rank {rank}", address, report)
    if report.failures:
        return
    yield _speed(report)
    if trial.directory:
        progress("Handing over a third, as a router does in push mode")
        failures = _hand_over(prefill, decode, by_directory=True).report.failures
        reached = Finding("push mode", "ok", f"decode finds requests at {trial.directory}")
        yield _problem("push mode", failures[0]) if failures else reached


def _hand_over(
    prefill: _RunningEngine, decode: _RunningEngine, *, by_directory: bool = False
) -> _Handover:
    name = secrets.token_hex(16)
    lengths = [engine.model.max_model_len or TRIAL_TOKENS for engine in (prefill, decode)]
    prompt = [1 + number % 31 for number in range(min(TRIAL_TOKENS, min(lengths) // 2))]
    try:
        params = prefill.complete(prompt, name, {"do_remote_decode": True})
        signed = msgspec.convert(params.get("altkv"), SignedTicket)
    except AltKVError as error:
        raise _no_answer("prefill", prefill.client, error) from None
    except msgspec.ValidationError:
        detail = f"{prefill.client.url} answers with no ticket of altkv's"
        remedy = "give prefill's URL first, and start it with AltKVConnector as a kv_producer"
        raise _CannotGoOn("prefill", detail, remedy) from None
    pushes = params.get("transfer_mode") == "push"
    directory = f"{params.get('remote_host')} port {params.get('remote_port')}" if pushes else None
    if by_directory:
        del params["altkv"]  # as vllm-router does
    return _Handover(signed.senders, directory, _receive(decode, prompt, name, params))


def _receive(
    decode: _RunningEngine, prompt: list[int], name: str, params: dict[str, Any]
) -> TrialReport:
    failure: AltKVError | None = None
    try:
        decode.complete(prompt, name, params | {TRIAL_KEY: name})
    except AltKVError as error:  # as it does for a failed transfer, unless it recomputes
        failure = error
    try:
        answer = decode.complete(prompt[:1], f"{name}-report", {TRIAL_KEY: name})
        report = msgspec.convert(answer.get(TRIAL_KEY), TrialReport, strict=False)
    except AltKVError as error:
        raise _no_answer("decode", decode.client, error) from None
    except msgspec.ValidationError:
        detail = f"{decode.client.url} does not report on its transfers"
        detail += f", after {describe_error(failure)}" if failure else ""
        remedy = "start it with AltKVConnector as a kv_consumer, from an altkv later than 0.1.0"
        raise _CannotGoOn("decode", detail, remedy) from None
    if failure and not report.failures:
        raise _no_answer("decode", decode.client, failure)
    if not (report.nbytes or report.failures):
        detail = f"{decode.client.url} computed the prompt itself"
        raise _CannotGoOn("decode", detail, "resume it if it is paused, and see its log")
    return report


def _fit(trial: _Handover) -> Finding:
    report = trial.report
    if not report.failures:
        ranks = f"{len(trial.senders)} to {len(report.peers)} ranks"
        return Finding("fit", "ok", f"the models and caches agree, from {ranks}")
    for failure in report.failures:
        if not any(_is_unreached(address, failure) for address in trial.senders):
            return _problem("fit", failure)
    return Finding("fit", "absent", "not checked", "mend the problems with the ranks first")


def _reach(check: str, address: str, report: TrialReport) -> Finding:
    for failure in report.failures:
        if _is_unreached(address, failure):
            return _problem(check, failure)
    transports = [
        peer.transport
        for peers in report.peers.values()
        for peer in peers
        if peer.address == address and peer.state == "connected"
    ]
    if report.failures or not transports:
        return Finding(check, "absent", f"{address} was not checked", "mend the problems first")
    detail = f"decode reaches {address} over {' and '.join(sorted(set(transports)))}"
    if "tcp" in transports:
        return Finding(check, "warning", detail, _TCP_REMEDY)
    return Finding(check, "ok", detail)


def _speed(report: TrialReport) -> Finding:
    speed = decimal(round(report.nbytes / report.seconds))
    detail = f"{decimal(report.nbytes)} in {report.seconds * 1e3:.1f} ms, or {speed}/s"
    return Finding("speed", "ok", detail)


def _is_unreached(address: str, failure: RankFailure) -> bool:
    about_link = failure.cause in ("disconnected", "timeout", "denied", "protocol", "checksum")
    return about_link and failure.message.startswith(f"sender {address}:")


def _problem(check: str, failure: RankFailure) -> Finding:
    detail = f"decode rank {failure.rank}: {failure.message}"
    return Finding(check, "problem", detail, _REMEDIES.get(failure.cause, _OTHER_REMEDY))


def _no_answer(role: str, client: EngineClient, error: AltKVError) -> _CannotGoOn:
    return _CannotGoOn(role, f"{client.url}: {describe_error(error)}", _HTTP_REMEDIES[error.cause])
