from .fault import Fault

AIO = "tests/bridge/test_aio.py"
BLOCKING = "tests/bridge/test_blocking.py"
BOTH = "tests/bridge/test_both_faces.py"
INTERCEPTOR = "tests/transports/grpc/test_aio_interceptor.py"

FAULTS = [
    Fault(
        "bridge: leave the call of a cancelled asyncio task running",
        "_bridge/jobs.py",
        "            self._request_cancel()\n            await self.ended.future()\n",
        "",
        f"{AIO} -k cancelling_a_task",
    ),
    Fault(
        "bridge: leave a call running after Ctrl-C",
        "_bridge/jobs.py",
        "            self.stop()\n",
        "",
        f"{BLOCKING} -k ctrl_c",
    ),
    Fault(
        "bridge: drop the batch that a cancelled receive left",
        "_bridge/mailboxes.py",
        "item = merge(self.held.pop(), item)",
        "self.held.pop()",
        f"{AIO} -k all_that_follows",
    ),
    Fault(
        "bridge: keep a left batch from another receiver",
        "_bridge/mailboxes.py",
        "wait.cancel()",
        "pass",
        f"{AIO} -k another_that_waits",
    ),
    Fault(
        "bridge: let a block's timeout run on in its body",
        "_bridge/blocks.py",
        "self.scope.deadline = math.inf",
        "pass",
        f"{BOTH} -k only_for_entering",
    ),
    Fault(
        "bridge: hide a reserve block's error from the router",
        "_bridge/blocks.py",
        "raise self._from_body",
        "pass",
        f"{BOTH} -k reserve_block",
    ),
    Fault(
        "bridge: read a frozen value after a fork",
        "_bridge/handles.py",
        "if self._portal.forked:",
        "if False:",
        f"{BLOCKING} -k fork",
    ),
    Fault(
        "bridge: wake trio once for each asyncio call",
        "_bridge/portal.py",
        "            soon(self._wake_trio)",
        "            self._token.run_sync_soon(self._run_inbox)",
        f"{AIO} -k made_together",
    ),
    Fault(
        "bridge: let a call inherit the deadline of its task's last call",
        "_bridge/workers.py",
        "scope.deadline = math.inf",
        "pass",
        f"{BOTH} -k share_a_task",
    ),
    Fault(
        "bridge: run a call in the context of its task's last call",
        "_bridge/workers.py",
        "task.context = job.context",
        "pass",
        f"{BLOCKING} -k its_own_context",
    ),
    Fault(
        "bridge: send a stream's timeout for entering as its gRPC deadline",
        "_bridge/blocks.py",
        "deadline_is_for_opening.set(self.timeout is not None)",
        "pass",
        f"{BOTH} -k not_its_grpc",
    ),
    Fault(
        "bridge: send a grpc.aio abort without the report",
        "transports/grpc/_aio_interceptor.py",
        "        self._finish()\n        return",
        "        return",
        INTERCEPTOR,
    ),
    Fault(
        "bridge: keep the slot of a grpc.aio call whose handler never ran",
        "transports/grpc/_aio_interceptor.py",
        "task.add_done_callback(context.note_task_ended)",
        "pass",
        f"{INTERCEPTOR} -k never_runs",
    ),
]
