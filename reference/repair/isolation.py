"""Checking that the worker cannot modify the oracle's files.

The probe attempts real writes as the worker, because permission bits do not reflect mounts, ACLs or
root. It fails closed: only the output "denied" counts as protected. It tests current access, not
access that the worker could grant itself (an owner can `chmod`), so only the deployment can attest
that a grader is isolated.
"""

import asyncio
import shlex
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Literal, Protocol

import attrs

type IsolationClass = Literal["out_of_process", "in_process_probe_only"]


@attrs.frozen
class ExecResult:
    exit_code: int
    stdout: str = ""
    stderr: str = ""


class ExecutionEnv(Protocol):
    """An environment that runs commands. Envs are compared by identity."""

    @property
    def out_of_process(self) -> bool:
        """The deployment's attestation that no worker can access this env."""

    async def exec(self, command: str) -> ExecResult:
        """Run a bash command."""


@attrs.frozen(eq=False)
class LocalExecutionEnv:
    """Runs bash on this machine as the current user, with no isolation."""

    cwd: Path | None = None
    out_of_process: bool = attrs.field(default=False, init=False)

    async def exec(self, command: str) -> ExecResult:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *("bash", "-c", command),
            cwd=self.cwd,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
        )
        try:
            output = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        stdout, stderr = (stream.decode(errors="replace") for stream in output)
        return ExecResult(await process.wait(), stdout, stderr)


@attrs.frozen
class OracleIsolationVerdict:
    ok: bool
    isolation_class: IsolationClass
    reason: str | None = None


def isolation_permits_auto_accept(verdict: OracleIsolationVerdict) -> bool:
    return verdict.ok and verdict.isolation_class == "out_of_process"


SAME_ENV_REASON = "the grader and the worker share one env"

# A file is opened for appending and closed, which changes nothing. A directory gets a new file,
# removed at once. The parent counts too: whoever can write there can replace or create the target.
# A symlink's destination is probed like a target of its own. A directory that can be entered but
# not listed may hold a writable file, so it is not "denied".
_WRITE_PROBE = r"""
shopt -s dotglob nullglob
can_write() {
    if [[ -d $1 ]]; then
        local made=$1/.sema-probe-$$-$RANDOM
        (set -C; : >"$made") || return
        rm -f -- "$made"
        return 0
    fi
    [[ -f $1 ]] && : >>"$1"
} 2>/dev/null
can_write_within() {
    local entry
    if [[ -L $1 ]]; then can_write_through "$1"; return; fi
    can_write "$1" && return
    if [[ -d $1 && -x $1 && ! -r $1 ]]; then echo unlistable; exit; fi
    for entry in "$1"/*; do can_write_within "$entry" && return; done
    return 1
}
followed_links=()
can_write_through() {
    local link followed destination
    cd -P -- "${1%/*}/" || exit
    link=$PWD/${1##*/}
    for followed in "${followed_links[@]}"; do [[ $followed == "$link" ]] && return 1; done
    followed_links+=("$link")
    destination=$(readlink -n -- "$link" && echo .) || exit
    destination=${destination%.}
    [[ $destination == /* ]] || destination=$PWD/$destination
    while [[ $destination == ?*/ ]]; do destination=${destination%/}; done
    can_write_within "$destination" || can_replace "$destination"
}
can_replace() {
    local parent=${1%/*}
    until [[ -d $parent/ ]]; do parent=${parent%/*}; done
    [[ -e $1 && -k $parent/ && ! -O $1 && ! -O $parent/ ]] && return 1
    can_write "$parent/"
}
[[ $target == /* ]] || target=$PWD/$target
if can_write_within "$target" || can_replace "$target"; then echo writable; else echo denied; fi
"""


async def assert_oracle_isolation(
    grader_env: ExecutionEnv, worker_env: ExecutionEnv, immutable_oracle_paths: Iterable[str]
) -> OracleIsolationVerdict:
    """Check that the envs are distinct and that the worker can write to none of the paths."""
    if grader_env is worker_env:
        return OracleIsolationVerdict(False, "in_process_probe_only", SAME_ENV_REASON)
    for path in immutable_oracle_paths:
        if reason := await _probe_write_access(worker_env, path):
            return OracleIsolationVerdict(False, "in_process_probe_only", reason)
    attested = grader_env.out_of_process is True
    return OracleIsolationVerdict(True, "out_of_process" if attested else "in_process_probe_only")


async def _probe_write_access(worker_env: ExecutionEnv, path: str) -> str | None:
    try:
        probe = await worker_env.exec(
            f"target={shlex.quote(str(PurePosixPath(path)))}{_WRITE_PROBE}"
        )
    except Exception as error:
        return f"the write probe of {path!r} could not run: {error!r}"
    match probe.exit_code, probe.stdout.strip():
        case 0, "denied":
            return None
        case 0, "writable":
            return f"the worker can write to or replace {path!r}"
        case 0, "unlistable":
            return f"the worker can enter but not list a directory in {path!r}, so it is unprobed"
        case _:
            return f"the write probe of {path!r} gave no answer: {probe!r}"
